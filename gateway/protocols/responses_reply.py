"""Writes a reply of OpenAI's Responses API."""

import itertools

import orjson

from common.errors import ApiError
from gateway.exchange import Answer
from gateway.protocols.error_bodies import render_openai_error
from gateway.protocols.parsing import Json, dump_json
from gateway.protocols.responses_request import CUSTOM_TOOL_ARGUMENT, DeclaredTool, ResponsesBody
from gateway.protocols.writer import ReplyWriter, format_event
from runtime.catalogue.pricing import Usage
from runtime.messages import ToolCall

_ECHOED_FIELDS = {"tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens", "text"}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "refusal": "content_filter"}
# By the type of a call item: the field that is streamed, and the prefix of its events.
_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class ResponsesWriter(ReplyWriter):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__(body.model)
        self._declared_tools = body.declared_tools
        self._echoed_fields = body.model_dump(include=_ECHOED_FIELDS, by_alias=True) | {
            "tools": orjson.Fragment(dump_json(body.raw_tools)),
            "instructions": body.instructions or None,
            "metadata": body.metadata or {},
        }
        self._text_position = {"item_id": f"msg_{self._id}", "output_index": 0, "content_index": 0}
        self._sequence_numbers = itertools.count()
        self._has_text = False

    def render_reply(self, answer: Answer) -> Json:
        messages = [self._render_message(answer)] if answer.text else []
        return self._render_result(answer, [*self._render_state_items(answer), *messages, *self._render_calls(answer)])

    def start_stream(self) -> bytes:
        response = self._render_response("in_progress")
        return b"".join(
            self._format_event(f"response.{name}", response=response) for name in ("created", "in_progress")
        )

    def write_text(self, text: str) -> bytes:
        events = []
        if not self._has_text:
            self._has_text = True
            events = [
                self._format_event("response.output_item.added", output_index=0, item=self._render_message(None)),
                self._format_event("response.content_part.added", **self._text_position, part=_render_text_part("")),
            ]
        events.append(self._format_event("response.output_text.delta", **self._text_position, delta=text, logprobs=[]))
        return b"".join(events)

    def finish_stream(self, answer: Answer) -> bytes:
        items = [self._render_message(answer)] if self._has_text else []
        events = [self._finish_message(item) for item in items]
        # The state is known only now, so it follows the text.
        for item in [*self._render_state_items(answer), *self._render_calls(answer)]:
            events.append(self._format_whole_item(len(items), item))
            items.append(item)
        response = self._render_result(answer, items)
        return b"".join([*events, self._format_event(f"response.{response['status']}", response=response)])

    def fail_stream(self, error: ApiError) -> bytes:
        """Write both forms of failure. The SDK raises an exception only for an event with the key `error`."""
        details = render_openai_error(error)["error"]
        code = (
            "server_error"
            if error.status >= 500
            else "rate_limit_exceeded"
            if error.status == 429
            else "invalid_prompt"
        )
        response = self._render_response("failed") | {"error": {"code": code, "message": error.message}}
        return self._format_event(
            "error", code=error.code, message=error.message, param=details["param"], error=details
        ) + self._format_event("response.failed", response=response)

    def _render_response(self, status: str) -> Json:
        return self._echoed_fields | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _render_result(self, answer: Answer, items: list[Json]) -> Json:
        response = self._render_response(_get_status(answer)) | {"output": items, "usage": _render_usage(answer.usage)}
        reason = _INCOMPLETE_REASONS.get(answer.finish)
        return response | {"incomplete_details": reason and {"reason": reason}}

    def _render_message(self, answer: Answer | None) -> Json:
        return {
            "id": self._text_position["item_id"],
            "type": "message",
            "role": "assistant",
            "status": _get_status(answer) if answer else "in_progress",
            "content": [_render_text_part(answer.text)] if answer else [],
        }

    def _render_state_items(self, answer: Answer) -> list[Json]:
        item = {"id": f"rs_{self._id}", "type": "reasoning", "summary": [], "encrypted_content": answer.reasoning_state}
        return [item] if answer.reasoning_state else []

    def _render_calls(self, answer: Answer) -> list[Json]:
        return [self._render_call(call, f"{self._id}{index}") for index, call in enumerate(answer.calls)]

    def _render_call(self, call: ToolCall, item_id: str) -> Json:
        tool = self._declared_tools.get(call.name) or DeclaredTool(call.name)
        item = {"call_id": call.id, "name": tool.name, "status": "completed"}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if not tool.is_custom:
            return item | {"id": f"fc_{item_id}", "type": "function_call", "arguments": call.arguments}
        # A model that ignores the schema gets its arguments back as the input, for the client's tool to reject.
        text = call.parsed_arguments().get(CUSTOM_TOOL_ARGUMENT)
        text = text if isinstance(text, str) else call.arguments
        return item | {"id": f"ctc_{item_id}", "type": "custom_tool_call", "input": text}

    def _finish_message(self, item: Json) -> bytes:
        [part] = item["content"]
        return (
            self._format_event("response.output_text.done", **self._text_position, text=part["text"], logprobs=[])
            + self._format_event("response.content_part.done", **self._text_position, part=part)
            + self._format_event("response.output_item.done", output_index=0, item=item)
        )

    def _format_whole_item(self, index: int, item: Json) -> bytes:
        if item["type"] not in _STREAMED_FIELDS:
            events = [self._format_event("response.output_item.added", output_index=index, item=item)]
        else:
            field, prefix = _STREAMED_FIELDS[item["type"]]
            position, empty_item = (
                {"item_id": item["id"], "output_index": index},
                item | {field: "", "status": "in_progress"},
            )
            events = [
                self._format_event("response.output_item.added", output_index=index, item=empty_item),
                self._format_event(f"{prefix}.delta", **position, delta=item[field]),
                self._format_event(f"{prefix}.done", **position, name=item["name"], **{field: item[field]}),
            ]
        return b"".join([*events, self._format_event("response.output_item.done", output_index=index, item=item)])

    def _format_event(self, event_type: str, **fields: object) -> bytes:
        return format_event({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields})


def _get_status(answer: Answer) -> str:
    return "incomplete" if answer.finish in _INCOMPLETE_REASONS else "completed"


def _render_text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _render_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write + usage.cache_write_long,
        },
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
