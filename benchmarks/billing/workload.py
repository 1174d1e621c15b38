"""A workload: the agent, its tools and conversations, the scripted model, and the expected outcome."""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from benchmarks.peers.job import Answers
from runtime.simulator import Responder

# OpenAI rejects a request with more tools, so on Responses a workload's tools are truncated to this count.
MAX_OPENAI_TOOLS = 128


class ToolBackend(Protocol):
    """The tools' implementation and state during one run."""

    def call_tool(self, conversation_index: int, name: str, arguments: dict[str, Any]) -> str: ...

    def get_changed_records(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Workload:
    name: str
    # `audit`, `retail` or `chat`. It selects the peers' configurations.
    kind: str
    instructions: str
    # As in `Job`.
    tools: list[dict[str, Any]]
    conversations: list[list[str]]
    create_backend: Callable[[], ToolBackend]
    model: Responder
    expected_answers: Answers
    expected_records: dict[str, Any] = field(default_factory=dict)
    write_tools: list[str] = field(default_factory=list)


class RecordedTools:
    """Returns a call's recorded results in order, then repeats the last one."""

    def __init__(self, results: list[list[tuple[str, dict[str, Any], str]]]) -> None:
        """`results` has each conversation's calls as (tool, arguments, result text)."""
        self._results: dict[str, deque[str]] = defaultdict(deque)
        for conversation_index, calls in enumerate(results):
            for name, arguments, text in calls:
                self._results[_build_call_key(conversation_index, name, arguments)].append(text)

    def call_tool(self, conversation_index: int, name: str, arguments: dict[str, Any]) -> str:
        texts = self._results[_build_call_key(conversation_index, name, arguments)]
        return texts.popleft() if len(texts) > 1 else texts[0]

    def get_changed_records(self) -> dict[str, Any]:
        return {}


def _build_call_key(conversation_index: int, name: str, arguments: dict[str, Any]) -> str:
    return json.dumps([conversation_index, name, arguments], sort_keys=True)
