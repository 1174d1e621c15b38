"""The second and third prompt layers, rendered from a tenant's business records."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from runtime.text.strings import compute_digest, wrap_untrusted
from runtime.text.tokens import count_tokens, truncate_tokens

LAYER_TOKENS = 8_000
MAX_ENTRIES = 128
MAX_BYTES = 8_000_000
TTL_SECONDS = 600

_HEADING_TOKENS = 60
_TRUNCATION_NOTICE = "(More exist than are shown here. Search for the rest.)"


@dataclass(frozen=True)
class RecordTexts:
    """Records of one kind, one text each. `has_more` means that further records were not loaded."""

    entries: tuple[str, ...] = ()
    has_more: bool = False


@dataclass(frozen=True)
class BusinessData:
    brands: RecordTexts = RecordTexts()
    playbooks: RecordTexts = RecordTexts()
    # A strategy's text states whether it is stale, so the cache key changes on the day that it becomes stale.
    strategies: RecordTexts = RecordTexts()
    products: RecordTexts = RecordTexts()

    def render(self) -> tuple[str, str]:
        guidance = _render_sections([("Brand and writing guidance", self.brands, False)])
        reference = _render_sections(
            [
                ("Playbooks", self.playbooks, False),
                ("Published strategies", self.strategies, False),
                ("Product catalogue", self.products, True),
            ]
        )
        return guidance, reference


def _render_sections(sections: Sequence[tuple[str, RecordTexts, bool]]) -> str:
    """Render `sections` within `LAYER_TOKENS`. Small ones stay whole, and large ones share the remainder equally."""
    nonempty_sections = [section for section in sections if section[1].entries]
    remaining_tokens = LAYER_TOKENS - _HEADING_TOKENS * len(nonempty_sections)
    rendered = {}
    by_size = sorted(nonempty_sections, key=lambda section: sum(map(len, section[1].entries)))
    for index, (title, records, is_untrusted) in enumerate(by_size):
        full_text = "\n".join(records.entries)
        body = truncate_tokens(full_text, remaining_tokens // (len(nonempty_sections) - index))
        if is_truncated := body != full_text:
            # Drop the partial last line, which could show a truncated price.
            body = body.rpartition("\n")[0] or body
        remaining_tokens -= count_tokens(body)
        note = f"\n{_TRUNCATION_NOTICE}" if is_truncated or records.has_more else ""
        rendered[title] = f"## {title}\n{wrap_untrusted(body) if is_untrusted else body}{note}"
    return "\n\n".join(rendered[title] for title, _, _ in nonempty_sections)


class BusinessLayerCache:
    """Caches rendered layers. It saves no database reads, because the key is a hash of the loaded data."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._layers: TTLCache[tuple[str, str, str], tuple[str, str]] = TTLCache(
            MAX_BYTES, TTL_SECONDS, clock, _compute_entry_size
        )
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._layers)

    def render(self, tenant_id: str, agent_id: str, data: BusinessData) -> tuple[str, str]:
        key = (tenant_id, agent_id, compute_digest(repr(data), length=32))
        with self._lock:
            layers = self._layers.get(key)
        if layers is None:
            layers = data.render()
            with self._lock:
                self._layers[key] = layers
        return layers


def _compute_entry_size(layers: tuple[str, str]) -> int:
    """Return the size in bytes, but at least `MAX_BYTES // MAX_ENTRIES`, so that one limit bounds both."""
    return max(sum(len(layer.encode()) for layer in layers), MAX_BYTES // MAX_ENTRIES)
