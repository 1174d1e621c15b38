"""Each client protocol against a model of each protocol, streamed and not."""

import base64
import io
import json

import pytest
from PIL import Image

from runtime.simulator import Call, Say
from tests.pdfs import build_data_url, build_pdf
from tests.service.gateway.conftest import MODELS, list_settled_calls
from tests.service.gateway.sdk_clients import WEATHER_SCHEMA

STREAM_MODES = (False, True)
LONG_SYSTEM_PROMPT = " ".join(f"Rule {number} concerns order {number * 7}." for number in range(400))


@pytest.fixture(params=MODELS, autouse=True)
def upstream(request, gateway_url, route_to):
    route_to(MODELS[request.param])
    return request.param


def build_image_url():
    Image.new("RGB", (64, 64), "red").save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def test_a_tool_loop_completes_with_its_reasoning_and_is_billed_exactly(sdk, simulator, upstream):
    calls = [Call("get_weather", {"city": "Oslo"}), Call("get_weather", {"city": "Tromsø"})]
    for stream in STREAM_MODES:
        simulator.script(Say("Checking.", calls, reasoning_tokens=50), "Both are cold. ❄")
        history = [{"role": "user", "content": "Weather?"}]

        first = sdk.send(history, stream=stream, tools=[sdk.weather_tool])
        results = [(call_id, f"Snow in {arguments['city']}") for call_id, _, arguments in first.calls]
        history += [*first.items, *sdk.render_results(results[::-1])]
        second = sdk.send(history, stream=stream, tools=[sdk.weather_tool])

        exchange = simulator.requests[-1]
        assert (first.text, [call[1:] for call in first.calls]) == ("Checking.", [(c.name, c.arguments) for c in calls])
        assert first.finish in ("tool_calls", "completed", "tool_use")
        assert (second.text, second.calls) == ("Both are cold. ❄", [])
        assert second.finish in ("stop", "completed", "end_turn")
        assert (second.input_tokens, second.output_tokens) == (exchange.usage.input, exchange.usage.output)
        assert (exchange.protocol, exchange.body.get("stream", False)) == (upstream, stream)
        assert exchange.conversation.calls == calls
        assert exchange.conversation.results == ["Snow in Oslo", "Snow in Tromsø"]
        assert {"responses": b'"encrypted_content":', "messages": b'"signature":', "chat": b""}[
            upstream
        ] in exchange.raw
    ledger = list_settled_calls()
    assert [(call.phase, call.task_id, call.status) for call in ledger] == [("gateway", None, "succeeded")] * 4
    assert sum(call.cost_usd for call in ledger) == simulator.bill


def test_images_documents_formats_and_forced_tools_reach_the_model(sdk, simulator):
    parts = sdk.render_parts("Where?", build_image_url(), build_data_url(build_pdf("Signed in Bergen")))
    for stream in STREAM_MODES:
        simulator.script('{"city": "Bergen"}', Call("get_weather", {"city": "Bergen"}))

        structured = sdk.send([{"role": "user", "content": parts}], stream=stream, **sdk.schema_options)
        forced = sdk.ask(stream=stream, tools=[sdk.weather_tool], tool_choice=sdk.forced_tool)

        conversation = simulator.requests[-2].conversation
        assert json.loads(structured.text) == {"city": "Bergen"}
        assert conversation.output_schema == WEATHER_SCHEMA
        assert [turn.images for turn in conversation.turns] == [1]
        assert "Signed in Bergen" in conversation.text
        assert "get_weather" in json.dumps(simulator.requests[-1].body["tool_choice"])
        assert forced.calls[0][1:] == ("get_weather", {"city": "Bergen"})


def test_truncation_and_refusal_are_ordinary_replies(sdk, simulator):
    for stream in STREAM_MODES:
        simulator.script(Say("It begins", stop="length", reasoning_tokens=0), Say(stop="content_filter"))

        truncated, refused = sdk.ask(stream=stream, **{sdk.output_limit_field: 64}), sdk.ask(stream=stream)

        assert truncated.text == "It begins"
        assert truncated.finish in ("length", "max_output_tokens", "max_tokens")
        assert refused.finish in ("content_filter", "refusal")
        assert 64 in simulator.requests[-2].body.values()


def test_a_client_without_breakpoints_gets_its_prompt_cached(sdk):
    history = [{"role": "system", "content": LONG_SYSTEM_PROMPT}, {"role": "user", "content": "First."}]
    first = sdk.send(history)

    second = sdk.send([*history, *first.items, {"role": "user", "content": "Second."}], stream=True)

    assert first.cached_tokens == 0
    assert second.cached_tokens > 0.9 * first.input_tokens
