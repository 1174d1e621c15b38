"""OpenAI's cache parameters, which Responses and Chat Completions share."""

from runtime.simulator import checks
from runtime.simulator.cache import TTL_SECONDS
from runtime.simulator.checks import Json
from runtime.simulator.errors import require
from runtime.simulator.prompt import ParsedPrompt

BREAKPOINT_FIELD = "prompt_cache_breakpoint"


class CacheOptions:
    def __init__(self, prompt: ParsedPrompt, body: Json, allowed_ttls: tuple[str, ...]) -> None:
        self._prompt, self._allowed_ttls = prompt, allowed_ttls
        if body.get("prompt_cache_key") is not None:
            prompt.cache_key = checks.require_string(body["prompt_cache_key"], 64, "prompt_cache_key")
        path = "prompt_cache_options"
        options = checks.require_type(body.get(path) or {}, dict, path)
        if options:
            self._require_support(path)
        checks.reject_unknown_fields(options, ("mode", "ttl", "prewarm", "comparison_response_id"), path)
        self._ttl = checks.require_one_of(options.get("ttl", "30m"), allowed_ttls, f"{path}.ttl")
        if (
            checks.require_one_of(options.get("mode", "implicit"), ("implicit", "explicit"), f"{path}.mode")
            == "implicit"
        ):
            prompt.implicit_ttl = TTL_SECONDS[self._ttl]

    def apply_breakpoint(self, part: Json, path: str) -> None:
        """Apply the breakpoint of `part`, if it has one, to the prompt's last block."""
        if part.get(BREAKPOINT_FIELD) is None:
            return
        path = f"{path}.{BREAKPOINT_FIELD}"
        self._require_support(path)
        marker = checks.require_type(part[BREAKPOINT_FIELD], dict, path)
        checks.reject_unknown_fields(marker, ("mode", "ttl"), path)
        checks.require_one_of(marker.get("mode"), ("explicit",), f"{path}.mode")
        require(part.get("text") != "", f"Invalid '{path}': an empty block cannot be a breakpoint.", param=path)
        self._prompt.blocks[-1].ttl = TTL_SECONDS[
            checks.require_one_of(marker.get("ttl", self._ttl), self._allowed_ttls, f"{path}.ttl")
        ]

    def _require_support(self, path: str) -> None:
        supported = self._prompt.model.caching == "breakpoints"
        require(supported, f"'{path}' is not supported with this model.", "unsupported_parameter", path)
