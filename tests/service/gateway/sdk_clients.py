"""Drives the gateway with the official SDKs. Each reply is validated against the SDK's own types."""

import json
from dataclasses import dataclass
from typing import Any

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


@dataclass
class Result:
    text: str
    # The id, name and parsed arguments of each.
    calls: list
    finish: str
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    # What the client appends to its history.
    items: list
    reply: Any


class SdkClient:
    """`send` takes a history and the protocol's own options, and streams through the SDK's accumulator if asked."""

    def __init__(self, url, token):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, timeout=60)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=token, max_retries=0, timeout=60)

    def close(self):
        self.openai.close()
        self.anthropic.close()

    def ask(self, text="Hello.", *, stream=False, **options):
        return self.send([{"role": "user", "content": text}], stream=stream, **options)

    def send(self, history, *, stream=False, model="default", **options):
        return self.parse_reply((self.stream_reply if stream else self.create_reply)(history, model=model, **options))


class ChatClient(SdkClient):
    path, history_field = "/v1/chat/completions", "messages"
    weather_tool = {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER_SCHEMA}}
    forced_tool = {"type": "function", "function": {"name": "get_weather"}}
    schema_options = {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "place", "schema": WEATHER_SCHEMA, "strict": True},
        }
    }
    output_limit_field = "max_completion_tokens"

    def create_reply(self, history, **options):
        return self.openai.chat.completions.create(messages=history, **options)

    def stream_reply(self, history, **options):
        options["stream_options"] = {"include_usage": True}
        with self.openai.chat.completions.stream(messages=history, **options) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            return stream.current_completion_snapshot

    def parse_reply(self, reply):
        ChatCompletion.model_validate(reply.to_dict(warnings=False))
        [choice], usage = reply.choices, reply.usage
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in choice.message.tool_calls or ()
        ]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        return Result(choice.message.content or "", calls, choice.finish_reason, *counts, [choice.message], reply)

    def render_results(self, results):
        return [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in results]

    def render_parts(self, text, image_url, pdf_url):
        return [
            {"type": "image_url", "image_url": {"url": image_url}},
            {"type": "file", "file": {"filename": "contract.pdf", "file_data": pdf_url}},
            {"type": "text", "text": text},
        ]


class ResponsesClient(SdkClient):
    path, history_field = "/v1/responses", "input"
    weather_tool = {"type": "function", "name": "get_weather", "parameters": WEATHER_SCHEMA, "strict": False}
    forced_tool = {"type": "function", "name": "get_weather"}
    schema_options = {
        "text": {"format": {"type": "json_schema", "name": "place", "schema": WEATHER_SCHEMA, "strict": True}}
    }
    output_limit_field = "max_output_tokens"
    event_adapter = TypeAdapter(ResponseStreamEvent)

    def create_reply(self, history, **options):
        return self.openai.responses.create(input=history, **options)

    def stream_reply(self, history, **options):
        with self.openai.responses.stream(input=history, **options) as stream:
            events = list(stream)
        for event in events:
            self.event_adapter.validate_python(event.to_dict(warnings=False))
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
            item.id for item in reply.output
        ]
        assert "".join(event.delta for event in events if event.type.endswith("text.delta")) == reply.output_text
        return reply

    def parse_reply(self, reply):
        Response.model_validate(reply.to_dict(warnings=False))
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in reply.output
            if item.type == "function_call"
        ]
        finish = reply.incomplete_details.reason if reply.incomplete_details else reply.status
        counts = reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens
        return Result(reply.output_text, calls, finish, *counts, reply.output, reply)

    def render_results(self, results):
        return [{"type": "function_call_output", "call_id": call_id, "output": text} for call_id, text in results]

    def render_parts(self, text, image_url, pdf_url):
        return [
            {"type": "input_image", "image_url": image_url, "detail": "auto"},
            {"type": "input_file", "filename": "contract.pdf", "file_data": pdf_url},
            {"type": "input_text", "text": text},
        ]


class MessagesClient(SdkClient):
    path, history_field = "/v1/messages", "messages"
    weather_tool = {"name": "get_weather", "input_schema": WEATHER_SCHEMA}
    forced_tool = {"type": "tool", "name": "get_weather"}
    schema_options = {"output_config": {"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}}}
    output_limit_field = "max_tokens"
    event_adapter = TypeAdapter(RawMessageStreamEvent)

    def create_reply(self, history, max_tokens=1_000, **options):
        return self.anthropic.messages.create(messages=history, max_tokens=max_tokens, **options)

    def stream_reply(self, history, max_tokens=1_000, **options):
        with self.anthropic.messages.stream(messages=history, max_tokens=max_tokens, **options) as stream:
            for event in stream:
                if event.type.startswith(("message_", "content_block_")):
                    self.event_adapter.validate_python(event.to_dict(warnings=False))
            return stream.get_final_message()

    def parse_reply(self, reply):
        Message.model_validate(reply.to_dict(warnings=False))
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        usage = reply.usage
        input_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        counts = input_tokens, usage.cache_read_input_tokens, usage.output_tokens
        return Result(text, calls, reply.stop_reason, *counts, [{"role": "assistant", "content": reply.content}], reply)

    def render_results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in results]
        return [{"role": "user", "content": blocks}]

    def render_parts(self, text, image_url, pdf_url):
        def render_source(url):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            return {"type": "base64", "media_type": media_type, "data": data}

        return [
            {"type": "image", "source": render_source(image_url)},
            {"type": "document", "source": render_source(pdf_url), "title": "contract.pdf"},
            {"type": "text", "text": text},
        ]


CLIENT_CLASSES = {"chat": ChatClient, "responses": ResponsesClient, "messages": MessagesClient}
API_ERRORS = (openai.APIError, anthropic.APIError)
