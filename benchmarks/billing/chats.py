"""Short chats: a replay of tau-bench's recorded airline conversations."""

import json
import random
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.billing.dialects import KernovaDialect
from benchmarks.billing.model import repeat_draft, stop_repeated_calls
from benchmarks.billing.request_view import RequestView, decode_result
from benchmarks.billing.workload import RecordedTools, Workload
from benchmarks.peers.job import parse_result
from runtime.simulator import Call, Conversation, Say
from runtime.text.strings import dump_compact_json

Recording = list[dict[str, Any]]

_WRITE_PREFIXES = ("book_", "cancel_", "send_", "transfer_", "update_")
# Some recordings end with a tool result, and every framework needs a last reply to stop.
_FINAL_REPLY = {"role": "assistant", "content": "That is all I can do here."}


@dataclass(frozen=True)
class Replayer:
    """Returns the next recorded reply, once the request shows the input that it answers and the tools that it calls."""

    recordings: list[Recording]

    def __call__(self, conversation: Conversation) -> Say:
        if not conversation.tools:
            return repeat_draft(conversation)
        view, turns = RequestView(conversation), conversation.turns
        recording = self.recordings[int(re.findall(r"\[Chat (\d+)\]", view.dialect.text)[0])]
        reply_indexes = [
            index
            for index, turn in enumerate(turns)
            if turn.role == "assistant" and not any(call.name in view.dialect.auxiliary_tools for call in turn.calls)
        ]
        # A recording alternates between the model's input and its reply.
        recorded_input, reply = recording[2 * len(reply_indexes) : 2 * len(reply_indexes) + 2]
        latest = turns[reply_indexes[-1] + 1 if reply_indexes else 0 :]
        latest_text = "\n".join(text for turn in latest for text in (turn.text, *turn.results))
        omitted_ranges = re.findall(r"evidence (e\d+): tokens (\d+) to (\d+) omitted", latest_text)
        if omitted_ranges and len(latest) == 1:
            pages = [
                {"id": id, "offset": int(first), "limit": int(end) - int(first)} for id, first, end in omitted_ranges
            ]
            return Say(calls=[Call(KernovaDialect.READ_EVIDENCE, page) for page in pages])
        if not omitted_ranges and not _is_shown(view, recorded_input["content"].strip()):
            return Say(f"I was not shown the recorded {recorded_input['role']} message, but: {latest_text}")
        calls = _parse_calls(reply)
        if search_calls := view.build_search_calls(tool for tool, _ in calls):
            return stop_repeated_calls(view, Say(calls=search_calls))
        return Say(reply["content"] or "", [view.build_call(tool, arguments) for tool, arguments in calls])


def _is_shown(view: RequestView, content: str) -> bool:
    """Search the whole request, because a call that is rejected as a repeat has its result earlier in it."""
    value = parse_result(content)
    # pydantic-ai sends each item of a list that a script returns as its own text part.
    parts = "\n\n".join(map(dump_compact_json, value)) if isinstance(value, list) else None
    results = (text for _, text in reversed(view.dialect.exchanges))
    return content in view.dialect.text or any(text == parts or decode_result(text) == value for text in results)


def _parse_calls(message: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def _build_recording(number: int, trajectory: Recording) -> Recording:
    """Drop the system message and the user's last message, and add `number` to distinguish similar chats."""
    _, first, *later_messages = trajectory
    # Anthropic rejects the empty text block that a peer makes of an empty result.
    later_messages = [
        message | {"content": message["content"] or "OK"} if message["role"] == "tool" else message
        for message in later_messages
    ]
    ending = later_messages[:-1] if later_messages[-1]["role"] == "user" else [*later_messages, _FINAL_REPLY]
    return [first | {"content": f"[Chat {number}] {first['content']}"}, *ending]


def _list_results(recording: Recording) -> list[tuple[str, dict[str, Any], str]]:
    return [
        (tool, arguments, recording[index + 1]["content"])
        for index, message in enumerate(recording)
        for tool, arguments in _parse_calls(message)
    ]


def build_workload(trajectories: list[Recording], tools: list[dict[str, Any]], task_count: int, seed: int) -> Workload:
    chosen = random.Random(seed).sample(trajectories, min(task_count, len(trajectories)))
    recordings = [_build_recording(number, trajectory) for number, trajectory in enumerate(chosen)]
    return Workload(
        name="chats",
        kind="chat",
        instructions=trajectories[0][0]["content"],
        tools=tools,
        conversations=[
            [message["content"] for message in recording if message["role"] == "user"] for recording in recordings
        ],
        create_backend=partial(RecordedTools, list(map(_list_results, recordings))),
        model=Replayer(recordings),
        expected_answers=[
            [reply["content"] for reply in recording[1::2] if not _parse_calls(reply)] for recording in recordings
        ],
        write_tools=[tool["name"] for tool in tools if tool["name"].startswith(_WRITE_PREFIXES)],
    )
