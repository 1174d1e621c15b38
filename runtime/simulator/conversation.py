"""A request as the model would see it, the same on every protocol."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import orjson

from runtime.simulator.steps import Call


@dataclass
class Turn:
    """One message. The role is user, assistant or tool; a tool turn holds all the results of a round."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    images: int = 0
    # The text of each page of its PDFs, and their total size.
    pdf_pages: list[str] = field(default_factory=list)
    pdf_bytes: int = 0


@dataclass
class Conversation:
    provider: str
    model: str
    system: str = ""
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    tool_descriptions: dict[str, str] = field(default_factory=dict)
    # The schema of the request's output format.
    output_schema: dict[str, Any] | None = None

    @property
    def last_user_text(self) -> str:
        return next((turn.text for turn in reversed(self.turns) if _is_user_text(turn)), "")

    @property
    def results(self) -> list[str]:
        """Tool results since the last user text, oldest first."""
        return [result for turn in self._get_turns_since_user_text() for result in turn.results]

    @property
    def calls(self) -> list[Call]:
        """Tool calls since the last user text, oldest first."""
        return [call for turn in self._get_turns_since_user_text() for call in turn.calls]

    @property
    def text(self) -> str:
        """Everything visible but the tool definitions: system text, messages, calls and results."""
        parts = [self.system]
        for turn in self.turns:
            parts += [*turn.pdf_pages, turn.text]
            parts += [*(f"{call.name} {serialize_arguments(call)}" for call in turn.calls), *turn.results]
        return "\n".join(filter(None, parts))

    def _get_turns_since_user_text(self) -> list[Turn]:
        return list(takewhile(lambda turn: not _is_user_text(turn), reversed(self.turns)))[::-1]


def _is_user_text(turn: Turn) -> bool:
    return turn.role == "user" and bool(turn.text)


def serialize_arguments(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else orjson.dumps(call.arguments).decode()


def parse_arguments(text: str) -> dict[str, Any] | str:
    """Return the JSON object that `text` encodes, or else `text`."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return text
    return value if isinstance(value, dict) else text
