"""The simulator's streams, read by the official SDKs' accumulators."""

import time

import anthropic
import httpx2
import openai
import orjson
import pytest

from runtime.simulator import BrokenStream, Call, Say
from tests.runtime.simulator.clients import MODEL_BY_PROVIDER, build_user_message
from tests.waiting import wait_until

TEXT = "Two mugs cost 24 € in total."
CALLS = [Call("lookup", {"id": 7, "note": "a blue mug"}), Call("lookup", {})]
MESSAGES = [build_user_message("Hi")]


def open_chat_stream(api, provider="openai"):
    return api.sdk[provider].chat.completions.stream(
        model=MODEL_BY_PROVIDER[provider], messages=MESSAGES, stream_options={"include_usage": True}
    )


def open_messages_stream(api):
    return api.sdk["anthropic"].messages.stream(model="claude-sonnet-5", max_tokens=1000, messages=MESSAGES)


def open_responses_stream(api):
    return api.sdk["openai"].responses.stream(model="gpt-6-astra", input="Hi", store=False)


def open_raw_stream(api, provider="openai", **body):
    body |= {"model": MODEL_BY_PROVIDER[provider], "messages": MESSAGES, "stream": True}
    client = api.sdk[provider]
    return api.http.stream("POST", f"{client.base_url}chat/completions", json=body, headers=client.auth_headers)


def read_raw_chunks(api, provider, **body):
    with open_raw_stream(api, provider, **body) as response:
        *events, last_event = httpx2.EventSource(response)
    assert last_event.data == "[DONE]"
    return [event.json() for event in events]


@pytest.mark.parametrize("provider", ["openai", "xai", "moonshot", "ollama"])
@pytest.mark.parametrize("options", [{}, {"keep_alives": True, "usage_events": "running", "chunk_characters": 1}])
def test_chat_stream_accumulates_to_the_reply(simulator, api, provider, options):
    simulator.script(Say(TEXT, CALLS, **options))
    with open_chat_stream(api, provider) as stream:
        chunks = [event.delta for event in stream if event.type == "content.delta" and event.delta]
        completion = stream.get_final_completion()
    message = completion.choices[0].message
    assert len(chunks) > 5
    assert "".join(chunks) == message.content == TEXT
    assert [orjson.loads(call.function.arguments) for call in message.tool_calls] == [call.arguments for call in CALLS]
    if provider != "moonshot":
        usage = simulator.requests[-1].usage
        assert completion.usage.total_tokens == usage.input + usage.output


@pytest.mark.parametrize("usage_events", [None, "running", "final"])
def test_messages_stream_accumulates_to_the_unstreamed_reply(simulator, api, usage_events):
    simulator.script(*[Say(TEXT, CALLS, keep_alives=True, usage_events=usage_events)] * 2)
    expected = api.send_messages()
    with open_messages_stream(api) as stream:
        assert "".join(stream.text_stream) == TEXT
        message = stream.get_final_message()
    assert [block.to_dict() for block in message.content] == [block.to_dict() for block in expected.content]
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert message.stop_reason == "tool_use"
    assert message.usage.input_tokens == expected.usage.input_tokens
    assert message.usage.output_tokens == expected.usage.output_tokens


def test_responses_stream_accumulates_to_the_reply(simulator, api):
    simulator.script(Say(TEXT, CALLS, keep_alives=True))
    with open_responses_stream(api) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1] == TEXT
    arguments = {event.output_index: event.snapshot for event in events if event.type.endswith("arguments.delta")}
    assert [orjson.loads(text) for text in arguments.values()] == [call.arguments for call in CALLS]
    assert response.output_text == TEXT
    assert response.usage.output_tokens == simulator.requests[-1].usage.output


def test_chat_dialects(simulator, api):
    simulator.script(*[Say(calls=CALLS)] * 4)
    gemini, xai, kimi = (
        read_raw_chunks(api, provider, stream_options={"include_usage": True})
        for provider in ("gemini", "xai", "moonshot")
    )
    assert gemini[1]["choices"][0]["delta"]["tool_calls"][0].keys() == {"id", "type", "function", "extra_content"}
    assert sum("usage" in chunk for chunk in gemini) > 1
    assert [chunks[-2]["choices"][0]["finish_reason"] for chunks in (gemini, xai)] == ["stop", ""]
    assert kimi[-1]["choices"][0]["usage"]["prompt_tokens"]
    assert not any("usage" in chunk for chunk in read_raw_chunks(api, "openai"))


def test_error_event_follows_status_200(simulator, api):
    simulator.script(*[BrokenStream("overloaded")] * 3)
    with open_chat_stream(api) as chat_stream, pytest.raises(openai.APIError, match="overloaded"):
        chat_stream.until_done()
    with open_messages_stream(api) as messages_stream, pytest.raises(anthropic.APIError, match="Overloaded"):
        messages_stream.until_done()
    with open_responses_stream(api) as responses_stream:
        assert list(responses_stream)[-1].code == "server_is_overloaded"
    assert [(exchange.status, exchange.cost > 0) for exchange in simulator.requests] == [(200, True)] * 3


def test_stream_ends_after_the_scripted_event_count(simulator, api):
    simulator.script(BrokenStream("close", 3), BrokenStream("disconnect", 3))
    with open_raw_stream(api) as response:
        assert len(list(httpx2.EventSource(response))) == 3
    with open_raw_stream(api) as response, pytest.raises(httpx2.RemoteProtocolError):
        response.read()


@pytest.mark.parametrize("fault", ["stall", "keep_alive", "drip"])
def test_endless_stream_records_the_client_disconnect(simulator, api, fault):
    simulator.script(BrokenStream(fault))
    with open_raw_stream(api) as response:
        chunks = response.iter_raw()
        for _ in range(2 if fault == "stall" else 15):
            next(chunks)
        assert not simulator.requests[-1].client_disconnected
    wait_until(lambda: simulator.requests[-1].client_disconnected)


def test_chunk_delay_follows_each_chunk(simulator, api):
    simulator.script(Say("one two three", chunk_delay=0.05))
    started_at = time.monotonic()
    read_raw_chunks(api, "openai")
    assert time.monotonic() - started_at >= 0.15


def test_server_may_ignore_stream(simulator, api):
    simulator.script(Say(TEXT, ignores_stream=True))
    with open_raw_stream(api) as response:
        assert orjson.loads(response.read())["choices"][0]["message"]["content"] == TEXT
