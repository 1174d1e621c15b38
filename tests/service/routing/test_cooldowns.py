import math
from concurrent.futures import ThreadPoolExecutor

from django.db import connection
from django.urls import reverse

from agents.models import Task
from routing.cooldowns import DatabaseCooldownStore
from routing.models import CooldownEntry
from routing.policies import save_policy
from runtime.fallback.cooldowns import Cooldown, CooldownScope
from runtime.policy import Chain
from runtime.providers.failures import FailureReason
from runtime.simulator import Fail, Hang
from tenants.models import AuditEntry
from tests.service.engine import run_task
from tests.service.factories import ACTOR
from tests.service.routing.helpers import HELLO_REQUEST, get_editor_url, start_cooldown
from tests.waiting import wait_until

COOLDOWNS_URL = "/api/v1/internal/cooldowns"
SCOPE = CooldownScope("xai", "fingerprint", "grok-4.6")


def test_workers_share_a_cooldown_until_an_admin_resets_it(providers, internal_api):
    chain = Chain(("kimi-k3", "grok-4.6"))
    first, second = providers.connect(), providers.connect()
    providers.script(Fail("rate_limit"), model="kimi-k3")
    first.complete(HELLO_REQUEST, chain)
    second.complete(HELLO_REQUEST, chain)
    [entry] = internal_api.get(COOLDOWNS_URL).json()["results"]
    assert (entry["model"], entry["reason"], entry["failures"]) == ("kimi-k3", "rate_limit", 1)
    assert internal_api.delete(f"{COOLDOWNS_URL}?model=kimi-k3").json() == {"reset": 1}
    second.complete(HELLO_REQUEST, chain)
    assert [request.model for request in providers.requests] == ["kimi-k3", "grok-4.6", "grok-4.6", "kimi-k3"]
    assert AuditEntry.objects.get(action="reset").before["model"] == "kimi-k3"


def test_one_agents_short_timeout_moves_no_other_tenant_to_a_fallback(
    simulator, api, other_api, agent, internal_api, admin_client
):
    save_policy(ACTOR, agent, {"loop": {"timeout_seconds": 0.5}})
    simulator.script(Hang(20), model="claude-haiku-5-5")
    tasks = [run_task(client) for client in (api, other_api, api)]
    first_tried = [Task.objects.get(pk=task["id"]).calls.order_by("pk").values_list("model")[0][0] for task in tasks]
    assert first_tried == ["claude-haiku-5-5", "claude-haiku-5-5", "claude-sonnet-5"]
    entry = internal_api.get(COOLDOWNS_URL).json()["results"][0]
    assert (entry["model"], entry["timeout_seconds"]) == ("claude-haiku-5-5", 0.5)
    assert "Cooling for" in admin_client.get(get_editor_url(agent)).text
    health = admin_client.get(reverse("admin:routing_cooldownentry_changelist")).text
    assert "only for policies with a timeout of 0.5" in health
    assert "Cooling for" not in health


def test_a_billing_failure_is_logged_once_and_a_rate_limit_is_not(providers, caplog):
    router = providers.connect("xai")
    providers.script(Fail("billing"), Fail("billing"), model="grok-4.6")
    providers.script(Fail("rate_limit"), model="grok-4.3")
    for model in ("grok-4.3", "grok-4.6", "grok-4.6"):
        assert not router.complete(HELLO_REQUEST, Chain((model,))).success
    (warning,) = (line.message for line in caplog.records if line.name == "routing.cooldowns")
    assert warning.startswith("Every model of xai is being skipped (billing)")


def test_an_indefinite_cooldown_is_read_back_in_one_query(db, django_assert_num_queries):
    indefinite = Cooldown(FailureReason.MODEL_NOT_FOUND, 1, math.inf, "HTTP 404")
    DatabaseCooldownStore().update(SCOPE, lambda _: indefinite)
    with django_assert_num_queries(1):
        assert DatabaseCooldownStore().get_all() == {SCOPE: indefinite}
    DatabaseCooldownStore().clear(SCOPE)
    assert DatabaseCooldownStore().get_all() == {}


def test_no_concurrent_update_is_lost_even_when_the_row_is_new(transactional_db):
    def increment_failures(before):
        return Cooldown(FailureReason.SERVER, before.failures + 1 if before else 1, 0)

    def record_failure(_):
        DatabaseCooldownStore().update(SCOPE, increment_failures)
        connection.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record_failure, range(24)))
    assert DatabaseCooldownStore().get_all()[SCOPE].failures == 24


def test_a_reset_affects_only_the_named_provider_or_model(providers, internal_api):
    providers.connect()
    for model in ("grok-4.6", "grok-4.3", "kimi-k3", "gpt-6-luna"):
        start_cooldown(model)
    start_cooldown("grok-4.6", FailureReason.BILLING, 120, whole_credential=True)
    start_cooldown("claude-opus-5", seconds=-1)

    def reset_and_list_models(query):
        internal_api.delete(COOLDOWNS_URL + query)
        return [cooldown["model"] for cooldown in internal_api.get(COOLDOWNS_URL).json()["results"]]

    assert "grok-9" in internal_api.delete(f"{COOLDOWNS_URL}?model=grok-9").json()["error"]["message"]
    assert len(reset_and_list_models("?provider=nobody")) == len(reset_and_list_models("?model=")) == 5
    assert reset_and_list_models("?model=grok-4.6") == ["grok-4.3", "kimi-k3", "gpt-6-luna"]
    assert reset_and_list_models("?provider=moonshot") == ["grok-4.3", "gpt-6-luna"]
    assert reset_and_list_models("") == []


def test_a_change_by_another_process_is_seen_once_the_cache_expires(db):
    store = DatabaseCooldownStore()
    store.update(SCOPE, lambda _: Cooldown(FailureReason.SERVER, 1, math.inf))
    assert SCOPE in store.get_all()

    CooldownEntry.objects.all().delete()

    wait_until(lambda: store.get_all() == {})
