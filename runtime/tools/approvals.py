"""The interface through which a run requests human approval of a tool call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class ApprovalRequest:
    # Unique within the task for each execution of a call, which makes an approval single-use.
    key: str
    tool: str
    # JSON text.
    arguments: str
    reason: str
    # The outcome of an earlier, identical write is unknown: it may already have happened.
    in_doubt: bool = False
    # The tool's JSON Schema, against which edited arguments can be validated early.
    parameters: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Verdict:
    """The state of an approval request."""

    state: Literal["pending", "approved", "denied"]
    # Shown to the model after a denial.
    note: str = ""
    # Replaces the arguments of an approved call. They are validated again, and the model is told.
    arguments: Mapping[str, Any] | None = None


class Approver(Protocol):
    def __call__(self, request: ApprovalRequest) -> Verdict:
        """Store `request` if it is new, and return its current state without blocking."""


def deny_all(request: ApprovalRequest) -> Verdict:
    return Verdict("denied", "Nobody is there to approve it.")
