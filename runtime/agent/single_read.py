"""Detects a look-up that one read answered, after which `adaptive` synthesis returns the draft."""

import re
from itertools import islice

from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.journal import ToolCallStatus
from runtime.tools.kernel import FIND_TOOLS

MAX_DRAFT_TOKENS = 150

# Matches a goal that asks for a change or for composed text, and so for more than a look-up.
_COMPLEX_GOAL = re.compile(
    r"\b(?:create|update|rename|archive|delete|remove|send|publish"
    r"|reports?|drafts?|write|rewrite|compose|translate|summar(?:y|ies|i[sz]e)|analy(?:sis|[sz]e)|compar(?:e|ison)"
    r"|explain|describe|recommend|suggest|propose|outline|overview)\b",
    re.IGNORECASE,
)


def is_single_read(history: History, context: Context) -> bool:
    """Whether the goal is a look-up and the only call, tool searches apart, is a read that the model saw whole."""
    calls = list(islice((call for call in history.calls if not call.result or call.result.tool != FIND_TOOLS), 2))
    if len(calls) != 1 or not (result := calls[0].result):
        return False
    return (
        result.status is ToolCallStatus.OK
        and not (result.is_write or calls[0].is_approval_requested or history.started.attachment)
        # A script can do any amount of work, and a page of evidence is only a part of it.
        and not result.tool.startswith("kernel.")
        and context.is_result_shown_whole(calls[0])
        and not _COMPLEX_GOAL.search(history.started.goal)
    )
