"""Which providers may receive a tenant's text, and tenant isolation on shared provider accounts."""

import time

import pytest
from django.urls import reverse

from agents.models import TraceEvent
from kernova_site.operations.retention import prune_expired_rows
from routing.models import CooldownEntry
from runtime.simulator import Call, Fail, Raw
from tests.service.engine import run_task
from tests.service.routing.helpers import get_policy_url

NO_TIER_FALLBACK_PHASE = {"model": "kimi-k3", "use_tier_fallbacks": False}
SERVER_ERROR = Raw(500, {"type": "error", "error": {"type": "api_error", "message": "Internal server error"}})


def test_without_tier_fallbacks_a_task_waits_to_retry(providers, internal_api, api, agent):
    providers.connect()
    assert internal_api.put(get_policy_url(agent), {"loop": NO_TIER_FALLBACK_PHASE}).json()["chains"]["loop"] == [
        "kimi-k3"
    ]
    providers.script(Fail("rate_limit"))

    assert run_task(api)["retry_at"]
    assert [request.model for request in providers.requests] == ["kimi-k3"]


def test_without_tier_fallbacks_no_evidence_goes_to_the_synthesis_tier(providers, internal_api, api, agent):
    providers.connect()
    internal_api.put(get_policy_url(agent), {"loop": NO_TIER_FALLBACK_PHASE | {"model": "claude-haiku-5-5"}})
    providers.script(Call("product_search", {}), "There are none.")

    assert run_task(api)["result"] == "There are none."
    assert {request.model for request in providers.requests} == {"claude-haiku-5-5"}


def test_disabling_loop_tier_fallbacks_also_disables_them_for_synthesis(internal_api, agent):
    policy = {"loop": NO_TIER_FALLBACK_PHASE, "synthesis": {"model": "claude-sonnet-5"}}

    assert internal_api.put(get_policy_url(agent), policy).json()["chains"]["synthesis"] == ["claude-sonnet-5"]


def test_disabling_tier_fallbacks_requires_a_named_model(internal_api, agent):
    response = internal_api.put(get_policy_url(agent), {"synthesis": {"use_tier_fallbacks": False}})

    assert response.status_code == 400
    assert "synthesis.use_tier_fallbacks" in response.text


def test_server_error_of_one_tenant_moves_no_other_to_a_fallback(simulator, api, other_api, internal_api, admin_client):
    simulator.script(SERVER_ERROR)

    for client in (api, other_api, api):
        run_task(client)

    first, fallback = "claude-haiku-5-5", "claude-sonnet-5"
    assert [request.model for request in simulator.requests] == [first, fallback, first, fallback]
    assert internal_api.get("/api/v1/internal/cooldowns").json()["results"][0]["tenant"] == str(api.key.tenant_id)
    assert "only for Acme" in admin_client.get(reverse("admin:routing_cooldownentry_changelist")).text


def test_retention_deletes_only_cooldowns_that_ended_long_ago(db):
    for model, until in [("old", time.time() - 7_200), ("recent", time.time() - 60), ("endless", None)]:
        CooldownEntry.objects.create(model=model, reason="server", failures=1, until=until)

    prune_expired_rows()

    assert {entry.model for entry in CooldownEntry.objects.all()} == {"recent", "endless"}


@pytest.mark.parametrize(
    ("step", "detail"),
    [
        *((Fail(kind), kind) for kind in ("billing", "auth", "forbidden", "model_not_found")),
        (Raw(400, {"error": {"message": "Your organization org-8x2 must be verified."}}), "org-8x2"),
    ],
    ids=["billing", "auth", "forbidden", "model_not_found", "an account's 400"],
)
def test_tenant_learns_nothing_of_the_operators_account(simulator, api, step, detail):
    simulator.responder = lambda _: step

    tasks = [run_task(api) for _ in range(2)]

    assert {task["error"]["code"] for task in tasks} == {"provider_error"}
    for task in tasks:
        streams = [api.get(f"/api/v1/tasks/{task['id']}/{name}").getvalue() for name in ("trajectory", "events")]
        for hidden in (detail, "ANTHROPIC_API_KEY", "credential", "credit"):
            # The key `billing` says how a cost is known.
            assert hidden not in f"{task} {streams}".replace('"billing":', "")
    assert detail in str(list(TraceEvent.objects.values_list("data")))
