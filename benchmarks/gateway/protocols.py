"""How a client of each protocol writes a request and reads the reply's text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

type Json = dict[str, Any]

_MAX_OUTPUT_TOKENS = 1_024


@dataclass(frozen=True)
class ToolRound:
    call_id: str
    tool_name: str
    arguments: Json
    result: str


@dataclass(frozen=True)
class Prompt:
    instructions: str
    question: str
    tools: Sequence[Json] = ()
    rounds: Sequence[ToolRound] = ()


@dataclass(frozen=True)
class Protocol:
    name: str
    # Relative to `/v1`.
    path: str
    # The upstream model, which has this same protocol. Each gateway serves it under its own id.
    provider: str
    model: str
    render_prompt: Callable[[Prompt], Json]
    read_text: Callable[[Json], str]
    read_delta: Callable[[Json], str]
    # A complete stream contains it.
    end_marker: str

    def build_body(self, prompt: Prompt, *, stream: bool) -> bytes:
        body = {"model": self.model, "stream": stream} | self.render_prompt(prompt)
        if stream and self.name == "chat":
            body["stream_options"] = {"include_usage": True}
        return json.dumps({name: value for name, value in body.items() if value != []}).encode()


def _render_chat(prompt: Prompt) -> Json:
    messages = [{"role": "system", "content": prompt.instructions}, {"role": "user", "content": prompt.question}]
    for step in prompt.rounds:
        function = {"name": step.tool_name, "arguments": json.dumps(step.arguments)}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": step.call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": step.call_id, "content": step.result},
        ]
    tools = [{"type": "function", "function": tool} for tool in prompt.tools]
    return {"messages": messages, "tools": tools, "max_tokens": _MAX_OUTPUT_TOKENS}


def _render_responses(prompt: Prompt) -> Json:
    items = [{"role": "user", "content": prompt.question}]
    for step in prompt.rounds:
        call = {"call_id": step.call_id, "name": step.tool_name, "arguments": json.dumps(step.arguments)}
        items += [
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
        ]
    return {
        "instructions": prompt.instructions,
        "input": items,
        "tools": [{"type": "function", "strict": False, **tool} for tool in prompt.tools],
        "max_output_tokens": _MAX_OUTPUT_TOKENS,
        "store": False,
    }


def _render_messages(prompt: Prompt) -> Json:
    messages = [{"role": "user", "content": prompt.question}]
    for step in prompt.rounds:
        call = {"type": "tool_use", "id": step.call_id, "name": step.tool_name, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in prompt.tools
    ]
    return {"system": prompt.instructions, "messages": messages, "tools": tools, "max_tokens": _MAX_OUTPUT_TOKENS}


def _join_text(blocks: list[Json]) -> str:
    return "".join(block.get("text", "") for block in blocks)


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol(
            "chat",
            "/chat/completions",
            "xai",
            "grok-4.6",
            _render_chat,
            read_text=lambda reply: reply["choices"][0]["message"]["content"],
            read_delta=lambda event: "".join(choice["delta"].get("content") or "" for choice in event["choices"]),
            end_marker="[DONE]",
        ),
        Protocol(
            "responses",
            "/responses",
            "openai",
            "gpt-5.6-terra",
            _render_responses,
            read_text=lambda reply: _join_text(reply["output"][-1]["content"]),
            read_delta=lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
            end_marker="response.completed",
        ),
        Protocol(
            "messages",
            "/messages",
            "anthropic",
            "claude-sonnet-5",
            _render_messages,
            read_text=lambda reply: _join_text(reply["content"]),
            read_delta=lambda event: event.get("delta", {}).get("text", ""),
            end_marker="message_stop",
        ),
    )
}
