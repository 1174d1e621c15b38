"""Cache misses and the choice of cache lifetime for prompts that clients write."""

import json
from dataclasses import replace
from uuid import uuid4

import pytest

from analytics.misses.job import diagnose_calls
from analytics.misses.lifetimes import load_long_cache_choices
from analytics.models import CacheLifetimeCosts, CacheMiss
from gateway.cache_metrics import build_cache_metrics
from routing.models import ProviderCredential
from runtime.catalogue import load_catalogue
from runtime.messages import AssistantMessage, UserMessage
from runtime.requests import ModelRequest
from runtime.simulator import Fail
from tenants import audit
from tests.service.factories import ACTOR
from tests.service.gateway_ledger.client_app import SONNET, ClientApp, advance_time, build_tools
from tests.service.misses.workload import PROVIDERS, generate_text


@pytest.fixture
def app(simulator, use_providers, agent):
    use_providers(*PROVIDERS.values())
    return ClientApp(agent)


@pytest.fixture
def short_lookback(monkeypatch):
    """Two calls of another app then displace a call from the recent ones, as hundreds do in production."""
    for module in ("forecast", "gateway_calls", "job"):
        monkeypatch.setattr(f"analytics.misses.{module}.LOOKBACK_REQUESTS", 2)


def diagnose_causes(*calls):
    diagnose_calls(load_catalogue())
    return ["+".join(call.misses.order_by("pk").values_list("cause", flat=True)) for call in calls]


@pytest.mark.parametrize("model", [SONNET, "gpt-5.6-terra", "kimi-k3"])
def test_interleaved_apps_miss_only_on_their_first_use(app, agent, model):
    apps = [app, ClientApp(agent, 3_000)]
    apps[1].tools = build_tools("search")
    for client_app in apps:
        client_app.models = (model,)

    calls = [client_app.send_turn() for _ in range(3) for client_app in apps]

    assert diagnose_causes(*calls) == ["first_use"] * 2 + [""] * 4


@pytest.mark.parametrize("in_conversation", [True, False])
def test_a_changed_system_prompt_or_tool_set_is_linked_to_no_staff_edit(app, agent, in_conversation):
    app.send_turn()
    for cause, changes in [
        ("client_prompt_changed", {"layers": (f"It is 10:42. {app.layers[0]}",)}),
        ("client_tools_changed", {"tools": build_tools("search")}),
    ]:
        audit.update_instance(ACTOR, agent, {"instructions": cause, "tool_policy": {"deny": [f"{cause}.*"]}})
        vars(app).update(changes, messages=app.messages if in_conversation else [])

        assert diagnose_causes(app.send_turn()) == [cause]
    assert not CacheMiss.objects.exclude(edit=None).exists()


@pytest.mark.parametrize(
    ("first_messages", "expected_evidence"),
    [([], "dropped 2 of"), ([UserMessage("A"), AssistantMessage("B")], "edited")],
)
def test_an_edited_or_shortened_history_is_named(app, first_messages, expected_evidence):
    for _ in range(3):
        app.send_turn()
    app.messages[:2] = first_messages

    call = app.send_turn()

    assert diagnose_causes(call, app.send_turn()) == ["client_history_changed", ""]
    assert expected_evidence in call.misses.get().evidence


def test_conversations_with_equal_replies_are_told_apart(app, agent, simulator):
    apps = [app, ClientApp(agent)]
    for _ in range(2):
        for client_app in apps:
            client_app.send_turn()
            client_app.messages[-1] = AssistantMessage("Anything else?")
    simulator.drop_cache()

    assert diagnose_causes(app.send_turn()) == ["unexplained"]


@pytest.mark.parametrize("in_conversation", [True, False])
def test_an_expiry_is_found_behind_a_busier_app(app, agent, simulator, short_lookback, in_conversation):
    app.send_turn()
    advance_time(simulator, 400)
    busy_app = ClientApp(agent, 3_000)
    diagnose_causes(*[busy_app.send_turn() for _ in range(3)])
    app.messages = app.messages if in_conversation else []

    assert diagnose_causes(app.send_turn()) == ["expired"]


def test_a_conversation_that_moves_to_another_model_is_a_fallback(app, simulator):
    app.models = (SONNET, "gpt-5.6-terra")
    app.send_turn()
    simulator.script(Fail("overloaded"))

    assert diagnose_causes(app.send_turn()) == ["fallback"]


def test_a_short_prompt_has_no_miss_and_a_missing_system_prompt_hides_none(app, simulator):
    app.layers = ()
    assert diagnose_causes(app.send_turn(10), app.send_turn(2_000)) == ["", ""]
    advance_time(simulator, 400)

    assert diagnose_causes(app.send_turn()) == ["expired"]


def test_a_history_without_a_breakpoint_is_attributed_to_the_client(app):
    calls = [app.send_turn(layer_breakpoints=("short",), cache="prefix_only") for _ in range(2)]

    assert diagnose_causes(*calls) == ["first_use", "caching_off"]
    assert calls[1].misses.get().evidence.startswith("The client's breakpoints")
    assert not CacheLifetimeCosts.objects.exists()


@pytest.mark.parametrize(
    ("pause_seconds", "in_conversation", "expected_choices"),
    [(900, True, {SONNET: "all"}), (900, False, {SONNET: "prefix"}), (10, True, {})],
)
def test_auto_lengthens_what_the_pauses_would_expire(
    app, agent, simulator, pause_seconds, in_conversation, expected_choices
):
    for _ in range(7):
        app.messages = app.messages if in_conversation else []
        call = app.send_turn()
        causes = diagnose_causes(call)
        advance_time(simulator, pause_seconds)

    assert load_long_cache_choices(agent.pk).get("gateway", {}) == expected_choices
    assert (causes, call.cache_read_tokens > 0) == ([""], True)


def test_the_metrics_hold_no_text_and_share_no_hash_between_tenants():
    messages = (UserMessage("kettle"), AssistantMessage("kettle"), UserMessage("kettle"))
    request = ModelRequest(messages, ("kettle",) * 500, build_tools("kettle"), conversation_key="kettle")

    first, second = (build_cache_metrics(request, uuid4()) for _ in range(2))

    assert "kettle" not in json.dumps(first)
    assert len(json.dumps(first)) < 1_000
    assert first["tools"] != second["tools"]
    assert first["layers"][0] != second["layers"][0]
    equal_names = {name for name, value in first["client"].items() if second["client"][name] == value}
    assert equal_names == {"has_breakpoints", "history_count", "message_count"}


def test_moving_a_breakpoint_changes_no_hash():
    tenant_id, question = uuid4(), UserMessage(generate_text(20))
    first = ModelRequest((replace(question, cache_breakpoint="long"),), layer_breakpoints=())
    second = replace(
        first, messages=(question, AssistantMessage("Yes."), UserMessage("Why?", cache_breakpoint="short"))
    )

    before, after = build_cache_metrics(first, tenant_id), build_cache_metrics(second, tenant_id)

    assert after["client"]["history_hash"] == before["client"]["messages_hash"]
    assert after["client"]["previous_turn_key"] == before["client"]["turn_key"]
    assert before["mode"] == after["mode"] == "full"


@pytest.mark.parametrize("in_conversation", [True, False])
def test_a_miss_after_a_change_of_provider_key_is_explained(app, tenant, in_conversation):
    app.send_turn()
    ProviderCredential.objects.create(tenant=tenant, provider="anthropic", api_key="sim-anthropic-key-own")
    app.messages = app.messages if in_conversation else []

    first_call, second_call = app.send_turn(), app.send_turn()

    assert diagnose_causes(first_call, second_call) == ["key_changed", ""]
    assert "provider key" in first_call.misses.get().evidence
