"""Normalises the finish reasons of Chat Completions and the stop reasons of Messages."""

from enum import Enum, auto
from typing import Any


class FinishReason(Enum):
    COMPLETE = auto()
    TRUNCATED = auto()
    FILTERED = auto()
    MALFORMED_CALL = auto()
    FAILED = auto()


_ALIASES = {
    FinishReason.TRUNCATED: "length max_tokens max_output_tokens model_length model_context_window_exceeded pause_turn "
    "continuation repetition",
    FinishReason.FILTERED: "content_filter content_filtered refusal sensitive safety recitation language blocklist "
    "spii prohibited_content image_safety image_prohibited_content model_armor escalation error_toxic "
    "guardrail_intervened",
    FinishReason.MALFORMED_CALL: "function_call_filter malformed_function_call malformed_response malformed_tool_use "
    "malformed_model_output unexpected_tool_call too_many_tool_calls schema_enforcement_failed",
    FinishReason.FAILED: "error abort cancelled timeout network_error insufficient_system_resource",
}
_FINISH_BY_ALIAS = {spelling: finish for finish, spellings in _ALIASES.items() for spelling in spellings.split()}


def parse_finish_reason(*reasons: Any) -> FinishReason:
    """Parse the first known of `reasons`. Servers have many names for success, so the default is `COMPLETE`."""
    # Gemini appends a detail, as in `content_filter: PROHIBITED_CONTENT`.
    spellings = (str(reason).partition(":")[0].strip().lower() for reason in reasons)
    return next(filter(None, map(_FINISH_BY_ALIAS.get, spellings)), FinishReason.COMPLETE)
