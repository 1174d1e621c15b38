"""Places a request's cache breakpoints on the blocks that an adapter renders."""

from collections.abc import Sequence
from typing import Any

from runtime.catalogue import Model
from runtime.catalogue.pricing import LongCache
from runtime.messages import Breakpoint
from runtime.requests import MAX_LAYER_BREAKPOINTS, ModelRequest

type Block = dict[str, Any]

_MAX_ANTHROPIC_BREAKPOINTS = 4


class BreakpointPlan:
    """Collects breakpoints in prompt order. It changes no block until a `write_…_markers` method is called.

    `long_cache` is what the reservation covers. With `none`, every lifetime is short.
    """

    def __init__(self, request: ModelRequest, model: Model, long_cache: LongCache) -> None:
        self._request, self._long_cache = request, long_cache
        self._is_enabled = model.cache == "explicit" and request.cache != "off"
        self.is_caller_placed = self._is_enabled and request.layer_breakpoints is not None
        # Whether the automatic breakpoint at the end of the prompt has the long lifetime.
        self.is_automatic_long = long_cache == "all" and request.long_cache.get(model.id) == "all"
        self._last_block: Block | None = None
        # Each block that ends at a breakpoint, and whether its lifetime is long.
        self._entries: list[tuple[Block, bool]] = []

    def add_blocks(self, blocks: Sequence[Block], lifetime: Breakpoint) -> None:
        """Add `blocks` that can carry a marker. If there are none, the caller's `lifetime` goes to an earlier block."""
        if self.is_caller_placed:
            self._last_block = blocks[-1] if blocks else self._last_block
            if lifetime and self._last_block:
                self._add_entry(self._last_block, is_long=lifetime == "long" and self._long_cache != "none")

    def render_layers(self, block_type: str, tools_lifetime: Breakpoint = None) -> list[Block]:
        """Return a block for each layer that is not blank. The first also takes `tools_lifetime`."""
        layers, lifetimes = self._request.layers, self._request.layer_breakpoints
        if lifetimes is None:
            blocks = [{"type": block_type, "text": layer} for layer in layers if layer.strip()]
            if self._is_enabled:
                self._entries += [(block, self._long_cache != "none") for block in blocks[-MAX_LAYER_BREAKPOINTS:]]
            return blocks
        blocks = []
        for layer, lifetime in zip(layers, lifetimes, strict=True):
            if layer.strip():
                blocks.append({"type": block_type, "text": layer})
                self.add_blocks(blocks[-1:], tools_lifetime if len(blocks) == 1 else None)
            self.add_blocks((), lifetime)
        return blocks

    def write_openai_markers(self) -> None:
        """Mark every block. The provider writes the last four, and reads from earlier ones too."""
        for block, is_long in self._entries:
            ttl = {} if is_long == self.is_automatic_long else {"ttl": "12h" if is_long else "30m"}
            block["prompt_cache_breakpoint"] = {"mode": "explicit", **ttl}

    def write_anthropic_markers(self, final_block: Block) -> None:
        """Mark the last four blocks, which include `final_block` if the whole prompt is to be cached."""
        if self._is_enabled and self._request.cache == "full":
            self._add_entry(final_block, is_long=self.is_automatic_long)
        has_later_long = False
        for block, is_long in reversed(self._entries[-_MAX_ANTHROPIC_BREAKPOINTS:]):
            # A short lifetime must not precede a long one, whose write is billed for the earlier blocks anyway.
            has_later_long |= is_long
            block["cache_control"] = {"type": "ephemeral", "ttl": "1h"} if has_later_long else {"type": "ephemeral"}

    def _add_entry(self, block: Block, *, is_long: bool) -> None:
        if self._entries and self._entries[-1][0] is block:
            is_long |= self._entries.pop()[1]
        self._entries.append((block, is_long))
