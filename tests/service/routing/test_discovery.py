import io
import json
from datetime import date, timedelta
from decimal import Decimal

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone

from agents.configuration import delete_agent
from kernova_site import tasks
from kernova_site.celery import app
from routing import catalogue
from routing.catalogue import get_router, reset_router
from routing.discovery import discover_models
from routing.flags import list_flags_in_use
from routing.models import AgentRouting, ListedModel
from routing.policies import load_policy, save_policy
from runtime.catalogue import load_catalogue
from runtime.policy import Chain
from runtime.simulator import Call, Fail, listing
from tests.service.factories import ACTOR, AgentFactory
from tests.service.routing.helpers import HELLO_REQUEST, add_listed_models, get_policy_url, start_cooldown


def run_command(*arguments):
    """Run a management command. Return whether it succeeded, and its report or error message."""
    output = io.StringIO()
    try:
        call_command(*arguments, stdout=output)
    except CommandError as error:
        return False, json.loads(output.getvalue()) if output.getvalue() else str(error)
    return True, json.loads(output.getvalue())


def list_billable_models(providers):
    return [request.model for request in providers.requests if request.protocol != "models"]


def test_a_new_model_gets_its_familys_prices_as_an_estimate_and_joins_no_chain(providers, caplog):
    providers.connect()
    add_listed_models(providers, "openai", "gpt-9-astra", retires="2099-03-01")
    add_listed_models(providers, "gemini", "gemini-3.5-pro")
    add_listed_models(providers, "ollama", "qwen3", "qwen3:32b")
    ok, report = run_command("discover_models")
    merged, shipped = get_router().catalogue, load_catalogue()
    new = {"gpt-9-astra", "gemini-3.5-pro", "qwen3", "qwen3:32b"}
    assert ok
    assert {name for result in report["providers"] for name in result["estimated"]} == new
    assert merged.models.keys() - shipped.models.keys() == new
    assert (merged.tiers, {name: merged.models[name] for name in shipped.models}) == (shipped.tiers, shipped.models)
    astra = merged.models["gpt-9-astra"]
    assert (astra.get_rates().output, astra.retires) == (Decimal(40), date(2099, 3, 1))
    assert (astra.estimated_prices, astra.opt_in, astra.premium) == (True, True, True)
    assert "'gpt-9-astra' are an estimate" in caplog.text
    assert list_billable_models(providers) == []
    assert get_router().complete(HELLO_REQUEST, Chain(("gemini-3.5-pro",))).cost > 0


def test_one_worker_discovers_models_each_day():
    assert tasks.discover_models.name in app.conf.beat_schedule
    assert (tasks.discover_models.period, tasks.discover_models.job_key) == (timedelta(days=1), "discover_models")


def test_every_page_is_read_with_its_limits_and_retirement_dates(providers):
    providers.connect("anthropic")
    add_listed_models(
        providers, "anthropic", *(f"claude-opus-9-{n}" for n in range(45)), window=200_000, max_output=9_000
    )
    add_listed_models(providers, "anthropic", "claude-sonnet-5", retires="2099-06-30")
    [result] = discover_models()
    models = get_router().catalogue.models
    assert (result.listed, len(result.estimated), len(providers.requests)) == (54, 45, 3)
    assert (models["claude-opus-9-44"].context_tokens, models["claude-opus-9-44"].max_output_tokens) == (200_000, 9_000)
    assert models["claude-sonnet-5"] == load_catalogue().models["claude-sonnet-5"].model_copy(
        update={"retires": date(2099, 6, 30)}
    )


@pytest.mark.parametrize(
    ("provider", "name"), [("openai", "o9-mega"), ("gemini", "gemini-3-pro-image"), ("ollama", "nomic-embed-text")]
)
def test_an_unpriced_model_is_listed_but_can_be_neither_selected_nor_called(
    providers, internal_api, agent, provider, name
):
    providers.connect(provider)
    add_listed_models(providers, provider, name)
    assert discover_models()[0].unpriced == [name]
    body = internal_api.get("/api/v1/internal/model-routing/models").json()
    assert body["unpriced"] == [{"id": name, "provider": provider}]
    assert internal_api.put(get_policy_url(agent), {"loop": {"model": name}}).status_code == 400
    assert not get_router().complete(HELLO_REQUEST, Chain((name,))).success
    assert list_billable_models(providers) == []


@pytest.mark.parametrize(
    "page",
    [{"data": [{"id": "a"}], "has_more": True, "last_id": "a"}, {"data": [{"id": "a"}], "has_more": True}, {}, [1]],
    ids=["repeats", "no cursor", "no data", "no object"],
)
def test_an_unreadable_list_keeps_the_stored_list(providers, monkeypatch, page):
    providers.connect("xai")
    add_listed_models(providers, "xai", "grok-9.7")
    discover_models()
    monkeypatch.setattr(listing, "render_model_page", lambda *_: page)
    ok, report = run_command("discover_models")
    assert (ok, "model list" in report["providers"][0]["error"]) == (False, True)
    assert "grok-9.7" in get_router().catalogue.models


def test_malformed_list_entries_are_ignored(providers, monkeypatch):
    providers.connect("xai")
    entries = [None, {"id": 7}, {"id": "x" * 201}, {"id": "grok-9.7", "shutdown_date": "soon", "max_tokens": 0}]
    monkeypatch.setattr(listing, "render_model_page", lambda *_: {"data": entries})
    assert discover_models()[0].estimated == ["grok-9.7"]


def test_one_providers_bad_key_does_not_stop_the_others(providers, monkeypatch):
    providers.connect("xai", "moonshot")
    monkeypatch.setenv("XAI_API_KEY", "wrong-secret")
    reset_router()
    xai, moonshot = discover_models()
    assert ("XAI_API_KEY" in xai.error, "wrong-secret" in xai.error, moonshot.listed) == (True, False, 2)


def test_flags_name_each_model_that_needs_attention_and_who_uses_it(providers, tenant, agent):
    providers.connect("xai")
    add_listed_models(providers, "xai", "grok-9.7", "grok-9.8")
    discover_models()
    deleted_agent = AgentFactory(tenant=tenant)
    for target_agent in (agent, deleted_agent):
        save_policy(
            ACTOR,
            target_agent,
            {"loop": {"model": "grok-9.7", "fallbacks": ["grok-9.8"]}, "synthesis": {"model": "gpt-4o"}},
        )
    delete_agent(ACTOR, deleted_agent)
    del providers.models["xai", "grok-9.8"]
    assert discover_models()[0].withdrawn == ["grok-9.8"]
    usages = list_flags_in_use(today=date(2027, 1, 1))
    assert [(usage.flag.model, usage.flag.kind, usage.tiers, usage.agents) for usage in usages] == [
        ("gpt-4o", "retiring", [], [agent]),
        ("grok-4-1-fast-reasoning", "retired", ["cheap"], []),
        ("grok-9.7", "estimated", [], [agent]),
        ("grok-9.8", "removed", [], [agent]),
    ]
    assert "served and billed as grok-4.3" in usages[1].flag.message
    assert list_flags_in_use(today=date(2027, 1, 14))[0].flag.kind == "retired"


def test_another_process_picks_up_a_discovery_without_new_clients(
    providers, agent, monkeypatch, django_assert_num_queries
):
    monkeypatch.setattr(catalogue, "REFRESH_INTERVAL_SECONDS", 3_600)
    before = providers.connect("xai")
    ListedModel.objects.create(provider="xai", name="grok-9.7", seen_at=timezone.now())
    with django_assert_num_queries(0):
        assert get_router() is before
    AgentRouting.objects.create(agent=agent, tenant=agent.tenant, policy={"loop": {"model": "grok-9.7"}}, version=1)
    assert "grok-9.7" in get_router(load_policy(agent.pk)[0].named_models).catalogue.models
    ListedModel.objects.create(provider="xai", name="grok-9.8", seen_at=timezone.now())
    monkeypatch.setattr(catalogue, "REFRESH_INTERVAL_SECONDS", 0)
    assert "grok-9.8" in get_router().catalogue.models
    assert get_router().endpoints["xai"] is before.endpoints["xai"]


@pytest.mark.parametrize("command", ["check", "migrate", "discover_models", "check_models"])
def test_a_bad_catalogue_stops_a_command_and_names_file_key_and_cause(db, edit_catalogue, command):
    edit_catalogue(lambda data: data["tiers"]["cheap"].insert(0, "typo"))
    with pytest.raises(CommandError, match=r"models\.yaml: tiers\.cheap\[0\]: no chat model is named 'typo'"):
        call_command(command, **({} if command == "check" else {"skip_checks": False}))


@pytest.mark.parametrize("command", ["discover_models", "check_models"])
def test_without_a_provider_the_variables_are_named(db, command):
    ok, message = run_command(command)
    assert (ok, "OPENAI_API_KEY" in message, "OLLAMA_BASE_URL" in message) == (False, True, True)


def test_a_check_is_free_and_says_what_is_listed(providers):
    providers.connect("xai", "ollama")
    del providers.models["ollama", "llama3"]
    ok, report = run_command("check_models")
    xai, ollama = report["providers"]
    assert (ok, report["smoke"], list_billable_models(providers)) == (True, None, [])
    assert (xai["not_listed"], ollama["listed"], ollama["not_listed"]) == ([], ["llama3.1"], ["llama3"])
    assert (xai["others"], ollama["others"]) == ([], ["nomic-embed-text"])
    assert run_command("check_models", "llama3")[0] is False
    assert run_command("check_models", "kimi-k3") == (False, "kimi-k3: Set MOONSHOT_API_KEY.")
    assert run_command("check_models", "nope") == (False, "nope: It is not in the catalogue.")


@pytest.mark.parametrize(
    ("model_arguments", "model"), [([], "grok-4-1-fast-reasoning"), (["gpt-6-astra"], "gpt-6-astra")]
)
def test_a_smoke_test_stops_at_two_requests_even_if_the_model_keeps_calling_tools(providers, model_arguments, model):
    providers.connect()
    start_cooldown(model)
    providers.responder = lambda _: Call("echo", {"text": "kernova"})
    ok, report = run_command("check_models", *model_arguments, "--smoke")
    assert (ok, report["smoke"]["funding"], list_billable_models(providers)) == (True, "funded", [model, model])
    assert Decimal(report["smoke"]["cost_usd"]) == providers.bill
    assert providers.requests[-1].conversation.results == ["kernova"]


@pytest.mark.parametrize(
    ("step", "funding"), [(Fail("billing"), "not funded"), (Fail("overloaded"), "unknown"), ("No tool.", "funded")]
)
def test_a_failed_smoke_test_reports_funding_without_a_retry_or_a_shared_cooldown(providers, step, funding):
    providers.connect("openai")
    providers.script(step)
    ok, report = run_command("check_models", "gpt-6-astra", "--smoke")
    assert (ok, report["providers"][0]["listed"], report["smoke"]["funding"]) == (False, ["gpt-6-astra"], funding)
    assert (list_billable_models(providers), get_router().cooldowns.get_all()) == (["gpt-6-astra"], {})
