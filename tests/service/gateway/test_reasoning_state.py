"""Reasoning state goes back only to the tenant, model and key that it belongs to."""

from contextlib import closing

import pytest

from routing.catalogue import reset_router
from routing.policies import save_policy
from runtime.simulator import NO_USAGE, Call, Say
from tenants.audit import Actor
from tests.service.gateway.conftest import MODELS, list_settled_calls, use_protocols
from tests.service.gateway.sdk_clients import MessagesClient

pytestmark = use_protocols("messages")


@pytest.fixture
def history(sdk, simulator, route_to):
    """A tool loop whose first turn has thinking, as JSON values."""
    route_to(MODELS["messages"])
    simulator.script(Say("Checking.", [Call("get_weather", {"city": "Oslo"})], reasoning_tokens=50))
    question = {"role": "user", "content": "Weather?"}
    first = sdk.send([question], tools=[sdk.weather_tool])
    reply = {"role": "assistant", "content": [block.to_dict() for block in first.reply.content]}
    return [question, reply, *sdk.render_results([(first.calls[0][0], "Snow")])]


def is_thinking_replayed(sdk, simulator, history):
    sdk.send(history, tools=[sdk.weather_tool])
    assert simulator.requests[-1].conversation.results == ["Snow"]
    return b'"signature"' in simulator.requests[-1].raw


def test_another_model_gets_no_state_and_the_first_still_does(sdk, simulator, history, route_to):
    route_to("claude-opus-5")
    assert not is_thinking_replayed(sdk, simulator, history)

    route_to("claude-opus-5", MODELS["messages"])
    assert is_thinking_replayed(sdk, simulator, history)
    assert simulator.requests[-1].model == MODELS["messages"]


def test_another_key_gets_no_state(sdk, simulator, history, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", simulator.get_base_url("anthropic") + "/")
    reset_router()
    assert not is_thinking_replayed(sdk, simulator, history)


def test_another_tenant_cannot_use_the_state(sdk, simulator, history, gateway_url, other_api, other_tenant):
    save_policy(Actor.from_system("test"), other_tenant.agents.get(), {"loop": {"model": MODELS["messages"]}})
    with closing(MessagesClient(gateway_url, other_api.token)) as other_sdk:
        assert not is_thinking_replayed(other_sdk, simulator, history)
    assert is_thinking_replayed(sdk, simulator, history)


def test_edited_text_is_not_undone_by_the_state(sdk, simulator, history):
    history[1]["content"][1]["text"] = "Edited."
    assert not is_thinking_replayed(sdk, simulator, history)
    assert "Edited." in simulator.requests[-1].conversation.text


def test_a_damaged_or_foreign_state_is_left_out(sdk, simulator, history):
    block = history[1]["content"][0]
    for data in (block["data"][:-8], "knv1:é", "from another server"):
        block["data"] = data
        assert not is_thinking_replayed(sdk, simulator, history)


def test_a_plain_answer_starts_with_its_text_unless_thinking_was_asked_for(sdk, simulator, route_to):
    route_to(MODELS["messages"])
    simulator.script(*[Say("Yes.", reasoning_tokens=50)] * 2)

    plain, thinking = sdk.ask(), sdk.ask(thinking={"type": "adaptive"})

    assert [block.type for block in plain.reply.content] == ["text"]
    assert [block.type for block in thinking.reply.content] == ["redacted_thinking", "text"]


@pytest.mark.parametrize("usage", [None, NO_USAGE])
def test_the_reservation_covers_the_state_after_the_client_trims_the_text(sdk, simulator, route_to, usage):
    route_to(MODELS["messages"], efficiency={"prompt_cache": "off"})
    padding = " \t\n" * 3_000
    simulator.script(Say(f"Checking.{padding}", [Call("get_weather")], reasoning_tokens=50, usage=usage))
    question = {"role": "user", "content": "Weather?"}
    first = sdk.send([question], tools=[sdk.weather_tool], max_tokens=20_000)
    reply = {"role": "assistant", "content": [block.to_dict() for block in first.reply.content]}
    reply["content"][1]["text"] = "Checking."

    sdk.send(
        [question, reply, *sdk.render_results([(first.calls[0][0], "Snow")])],
        tools=[sdk.weather_tool],
        max_tokens=1,
        thinking={"type": "adaptive"},
    )

    call = list_settled_calls()[-1]
    assert padding in simulator.requests[-1].conversation.text
    assert call.cost_usd <= call.reserved_usd


def test_a_reply_that_kernova_cuts_at_a_stop_sequence_has_no_state(sdk, simulator, route_to):
    route_to(MODELS["responses"])
    simulator.script(Say("One END two", reasoning_tokens=50))

    result = sdk.ask(stop_sequences=["END"], thinking={"type": "adaptive"})

    assert ([block.type for block in result.reply.content], result.text) == (["text"], "One ")
