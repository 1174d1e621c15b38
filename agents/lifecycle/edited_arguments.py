"""An approver's edit of a call's arguments. The approver sees stored secrets masked, and the tool must not."""

from typing import Any

from agents.models import Approval
from common.errors import InvalidField
from runtime.security.redaction import MASK, Redactor
from runtime.text.strings import dump_compact_json
from runtime.tools.schema import get_cached_schema


def validate_edit(approval: Approval, arguments: dict[str, Any], redactor: Redactor) -> None:
    """Raise `InvalidField` unless `arguments` can replace those of `approval`. The worker validates them again."""
    if redactor.redact_known_secrets(arguments) != arguments:
        raise InvalidField("arguments", "Edited arguments cannot contain a stored secret.")
    if MASK in dump_compact_json(restore_unchanged_values(arguments, approval.arguments, None)):
        message = f"A value that contains {MASK} must be left as it is, in a list of the same length, or be replaced."
        raise InvalidField("arguments", message)
    if approval.parameters and (error := get_cached_schema(approval.parameters).find_argument_error(arguments)):
        raise InvalidField("arguments", error)


def restore_unchanged_values(edited: Any, displayed: Any, original: Any) -> Any:
    """Return `edited`, with the part of `original` in place of each masked part that is still as `displayed`."""
    if edited == displayed and MASK in dump_compact_json(displayed):
        return original
    if isinstance(edited, list) and isinstance(displayed, list) and len(edited) == len(displayed):
        return list(map(restore_unchanged_values, edited, displayed, original or [None] * len(edited), strict=True))
    if not (isinstance(edited, dict) and isinstance(displayed, dict)):
        return edited
    return {
        name: restore_unchanged_values(value, displayed.get(name), (original or {}).get(name))
        for name, value in edited.items()
    }
