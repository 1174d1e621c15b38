"""Builds a fixed-format answer when one write fulfilled a simple request. All other cases go to synthesis."""

import json
import re

from runtime.agent.history import History
from runtime.agent.journal import ToolCallStatus

_STATUSES_BY_VERB = {
    "create": ("created",),
    "update": ("updated",),
    "rename": ("renamed", "updated"),
    "archive": ("archived",),
    "delete": ("deleted", "removed"),
    "remove": ("removed", "deleted"),
}
_VERBS = "|".join(_STATUSES_BY_VERB)
# One clause: no punctuation that could begin another.
_REQUEST = re.compile(rf"""(?:please )?({_VERBS}) ((?:[\w '"‘’“”$€£%#@-]|\.(?=\d)){{1,200}})[.!]?""", re.I)
_CONJUNCTIONS = "and|or|then|also|plus|but|so|if|unless|after|before|once|when|while|too|well|along|except|because"
_ACTION_VERBS = f"{_VERBS}|add|set|send|give|get|find|check|confirm|verify|notify|let|return|make|translate|publish"
_QUANTIFIERS = "all|any|both|each|every|everything|several|some|many|few|couple|pair|two|three|four|five|six|ten|dozen"
_QUESTION_WORDS = "me|us|why|how|what|which|who|where|whether"
_PROSE_REQUEST_WORDS = (
    r"(?:report|summar|draft|explain|explan|descri|list|tell|show|writ|analy|compar|suggest|recommend|repl|answer"
    r"|overview|review|plan|propos|brief|outline|article|post|blog|email|letter|copy|essay|poem|stor[yi]|slogan|idea)\w*"
)
_COMPLEX_REQUEST = re.compile(
    rf"\b(?:{_CONJUNCTIONS}|{_ACTION_VERBS}|{_QUANTIFIERS}|{_QUESTION_WORDS}|{_PROSE_REQUEST_WORDS})\b| -+ ", re.I
)
# The text after one of these words is a value, in which a plural does not imply several records.
_VALUE_SEPARATOR = re.compile(r" (?:to|called|named) ", re.I)
_PLURAL = re.compile(r"\b[a-z]{2,}[a-hj-rtv-z]s\b|\d \d", re.I)
_NUMBERED_RECORD = re.compile(r"(?:the )?\w+ #?(\d+)(?![\w.-])", re.I)
# Matches a draft that has more than a confirmation for the user: a question or a caveat.
_CAVEAT = re.compile(r"\?|n['’]t\b|\b(?:not|cannot|but|however|note|only|unable|instead|warning|fail\w*)\b", re.I)
_MAX_CONFIRMATION_LENGTH = 300
_MAX_WRITE_RESULT_LENGTH = 300


def build_acknowledgement(history: History) -> str | None:
    """Return the answer if one write fulfilled a simple request and returned only a status and an id, or else None."""
    request = _REQUEST.fullmatch(history.started.goal.strip())
    calls, draft = list(history.calls), history.rounds[-1].reply.text
    if (
        not request
        or len(calls) != 1
        or calls[0].is_approval_requested
        or len(draft) > _MAX_CONFIRMATION_LENGTH
        or _CAVEAT.search(draft)
    ):
        return None
    result = calls[0].result
    if not (
        result
        and result.is_write
        and result.status is ToolCallStatus.OK
        and (write_result := _parse_write_result(result.text))
    ):
        return None
    status, record_id = write_result
    if not _is_request_fulfilled(request[1].lower(), request[2], status, record_id):
        return None
    record_type = re.search(rf"(\w+)\.(?:{_VERBS})$", result.tool)
    return f"{status.capitalize()} {record_type[1] if record_type else 'record'} {record_id}."


def _is_request_fulfilled(verb: str, request_object: str, status: str, record_id: str) -> bool:
    if status not in _STATUSES_BY_VERB.get(verb, ()) or _COMPLEX_REQUEST.search(request_object):
        return False
    numbered_record = _NUMBERED_RECORD.match(request_object)
    return not _PLURAL.search(_VALUE_SEPARATOR.split(request_object)[0]) and (
        not numbered_record or numbered_record[1] == record_id
    )


def _parse_write_result(text: str) -> tuple[str, str] | None:
    """Return the status and the record id, or None if `text` has any other field but `"success": true`."""
    try:
        fields = json.loads(text) if len(text) < _MAX_WRITE_RESULT_LENGTH else None
    except ValueError:
        return None
    if not isinstance(fields, dict) or fields.pop("success", True) is not True:
        return None
    status = str(fields.pop("status", ""))
    ids = [value for name, value in fields.items() if re.fullmatch(r"(\w+_)?id", name) and type(value) in (int, str)]
    return (status, str(ids[0])) if len(fields) == len(ids) == 1 and re.fullmatch(r"[\w-]+", str(ids[0])) else None
