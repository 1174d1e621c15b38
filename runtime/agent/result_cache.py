from typing import Any

from runtime.fallback.clock import Clock
from runtime.text.strings import dump_compact_json

TTL_SECONDS = 60


class ToolResultCache:
    """One task's recent results of `reusable` tools. They are stored as text, so no caller can mutate them."""

    def __init__(self, clock: Clock, *, enabled: bool) -> None:
        self._clock = clock
        self._enabled = enabled
        self._results: dict[tuple[str, str], tuple[float, str | None]] = {}

    def get(self, tool: str, arguments: dict[str, Any]) -> str | None:
        expires_at, text = self._results.get(_build_key(tool, arguments), (0, None))
        return text if self._clock.now() < expires_at else None

    def put(self, tool: str, arguments: dict[str, Any], text: str | None) -> None:
        """Cache `text`. None, for a failed read, evicts the previous result."""
        if self._enabled:
            self._results[_build_key(tool, arguments)] = (self._clock.now() + TTL_SECONDS, text)

    def clear(self) -> None:
        self._results.clear()


def _build_key(tool: str, arguments: dict[str, Any]) -> tuple[str, str]:
    return tool, dump_compact_json(arguments, sort_keys=True)
