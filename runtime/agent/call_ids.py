"""Hierarchical ids of tool calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallId:
    """A path that is unique within a task: the round's number, then the call's index under each parent.

    Its string form, such as "3.0", is stored in approval keys and idempotency keys, and must not change.
    """

    path: tuple[int, ...]

    def build_child(self, index: int) -> CallId:
        return CallId((*self.path, index))

    @property
    def round_number(self) -> int:
        return self.path[0]

    @property
    def index(self) -> int:
        """The index among the calls of the same parent."""
        return self.path[-1]

    @property
    def script_index(self) -> int | None:
        """The index in its round of the script that made this call, or None for a call that the model made."""
        return self.path[1] if len(self.path) > 2 else None

    def __str__(self) -> str:
        return ".".join(map(str, self.path))
