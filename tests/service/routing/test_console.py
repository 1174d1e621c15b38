import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from playwright.sync_api import expect

from routing.admin.policy_form import flatten_policy
from routing.catalogue import get_router
from routing.cooldowns import read_routing_state
from routing.models import AgentRouting
from routing.policies import load_policy, save_policy
from routing.templatetags.routing import price
from runtime.catalogue import load_catalogue
from runtime.policy import RoutingPolicy
from runtime.providers.failures import FailureReason
from tests.service.factories import ACTOR, AgentFactory
from tests.service.routing.helpers import EXAMPLE_POLICY, add_listed_models, get_editor_url, start_cooldown
from tests.waiting import wait_until

AGENTS_URL = reverse("admin:routing_agentrouting_changelist")
HEALTH_URL = reverse("admin:routing_cooldownentry_changelist")
FULL_POLICY = {
    "loop": {"model": "kimi-k3", "fallbacks": ["grok-4.6", "gpt-6-luna"], "provider": "xai", "timeout_seconds": 2.5},
    "synthesis": EXAMPLE_POLICY["synthesis"] | {"use_tier_fallbacks": False},
    "max_task_cost_cents": 129,
    "max_rounds": 7,
    "efficiency": {
        "prompt_cache": "off",
        "reuse_reads": False,
        "reuse_business_context": False,
        "context_tokens": 20_000,
        "result_tokens": 500,
        "result_encoding": "table",
        "tool_schemas": "all",
        "synthesis": "always",
    },
}


def build_form_data(version=0, **fields):
    form = {"version": version, "efficiency-reuse_reads": "on", "efficiency-reuse_business_context": "on"}
    form |= {"loop-use_tier_fallbacks": "on", "synthesis-use_tier_fallbacks": "on"}
    return form | {name.replace("__", "-"): value for name, value in fields.items()}


def get_stored_policy(agent):
    return AgentRouting.objects.get(pk=agent.pk).policy


def test_all_invalid_fields_are_marked_together_and_nothing_is_saved(admin_client, agent):
    form = build_form_data(
        loop__model="kimi-k3",
        loop__reasoning_effort="medium",
        loop__fallbacks=["", "nope"],
        loop__timeout_seconds="nan",
        synthesis__model="\x00",
        synthesis__max_output_tokens="-5",
        max_task_cost_cents="0",
        max_rounds="many",
        efficiency__prompt_cache="some",
    )
    for view in ("change", "preview"):
        errors = admin_client.post(get_editor_url(agent, view), form).context["form"].errors
        assert errors.keys() == form.keys() - build_form_data(loop__model="").keys()
        assert errors["loop-reasoning_effort"] == ["kimi-k3 has no effort 'medium'; it has low, high, max."]
    assert load_policy(agent.pk)[1] == 0


def test_a_form_with_errors_does_not_adopt_a_version_that_its_admin_never_saw(admin_client, agent):
    save_policy(ACTOR, agent, EXAMPLE_POLICY)
    assert admin_client.post(get_editor_url(agent), build_form_data(0, max_rounds="x")).context["version"] == 0


def test_a_save_for_several_agents_is_atomic(admin_client, agent, tenant, other_tenant):
    first, second = AgentFactory.create_batch(2, tenant=tenant)
    foreign = AgentFactory(tenant=other_tenant)
    save_policy(ACTOR, second, EXAMPLE_POLICY)

    def save(*also):
        return admin_client.post(get_editor_url(agent), build_form_data(max_rounds=3, also=also), follow=True).text

    assert f"no other agent with the id {foreign.pk}" in save(f"{first.pk}:0", f"{foreign.pk}:0")
    assert f"The policy of {second} is at version 1" in save(f"{first.pk}:0", f"{second.pk}:0")
    assert AgentRouting.objects.count() == 1
    assert "Saved for 3 agents" in save(f"{first.pk}:0", f"{second.pk}:1")
    assert [get_stored_policy(target_agent) for target_agent in (agent, first, second)] == [{"max_rounds": 3}] * 3


def test_a_removed_model_stays_selected_and_cannot_be_reverted_to(admin_client, agent, edit_catalogue):
    save_policy(ACTOR, agent, {"loop": {"model": "gpt-4o"}})
    edit_catalogue(lambda data: data["models"].pop("gpt-4o"))
    page = admin_client.get(get_editor_url(agent)).text
    assert '<option value="gpt-4o" selected>' in page
    assert "gpt-4o is no longer in the catalogue" in page
    save_policy(ACTOR, agent, {})
    assert (
        "Not reverted" in admin_client.post(get_editor_url(agent, "revert"), {"to": 1, "version": 2}, follow=True).text
    )
    assert get_stored_policy(agent) == {}


def test_history_is_paged_and_each_version_shows_only_its_own_change(admin_client, agent):
    for rounds in range(1, 13):
        save_policy(ACTOR, agent, {"max_rounds": rounds})
    rows = [row for n in (1, 2) for row in admin_client.get(get_editor_url(agent), {"page": n}).context["history"]]
    expected = [[("Limits · Round limit", str(n - 1 or "default"), str(n))] for n in range(12, 0, -1)]
    assert [changes for _, changes in rows] == expected


@pytest.mark.parametrize("query", ["tenant=x", "tenant=%00&agent=%00", "page=-1", f"page={'9' * 30}"])
def test_a_malformed_query_string_shows_the_list(admin_client, agent, query):
    assert admin_client.get(f"{AGENTS_URL}?{query}").status_code == 200


def test_the_health_page_names_a_variable_that_is_missing_or_unusable(admin_client, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", "localhost:11434")
    page = admin_client.get(reverse("admin:routing_cooldownentry_live")).text
    assert "Needs XAI_API_KEY" in page
    assert "Needs OLLAMA_BASE_URL (it is not an http" in page


def test_prices_are_never_rounded():
    haiku = load_catalogue().models["claude-haiku-5-5"]
    assert [price(haiku, kind) for kind in ("input", "cache_read", "cache_write")] == ["$0.10", "$0.01", "$0.125"]


def test_names_are_escaped_and_no_page_has_inline_script(admin_client, tenant):
    markup = "<img src=x>"
    agent = AgentFactory(tenant=tenant, name=markup, role=markup)
    save_policy(ACTOR, agent, {"loop": {"model": "gpt-4o"}})
    pages = [admin_client.get(url) for url in (AGENTS_URL, HEALTH_URL, get_editor_url(agent))]
    pages.append(admin_client.post(get_editor_url(agent), build_form_data(1, loop__model=markup)))
    for page in pages:
        assert markup not in page.text
        console_html = page.text.partition('class="kn-console"')[2].partition('id="modal-overlay"')[0]
        assert "&lt;img" in console_html
        assert not re.search(r"<script|\s(on[a-z]+|hx-on\S*|style)=", console_html)


def test_more_agents_need_no_more_queries(admin_client, internal_api, tenant, agent, monkeypatch):
    # With its cache, the number of cooldown queries would depend on the time between two reads.
    monkeypatch.setattr(
        "routing.cooldowns.DatabaseCooldownStore.get_all", lambda _: read_routing_state.__wrapped__().cooldowns
    )

    def count_queries():
        for target_agent in AgentFactory.create_batch(3, tenant=tenant):
            save_policy(ACTOR, target_agent, {"loop": {"model": "gpt-4o"}})
        with CaptureQueriesContext(connection) as queries:
            for url in (
                AGENTS_URL,
                HEALTH_URL,
                get_editor_url(agent),
                f"/api/v1/internal/tenants/{tenant.pk}/model-routing",
            ):
                assert admin_client.get(url).status_code == 200
        return len(queries)

    # The first requests of a process also load the stored keys.
    count_queries()
    assert count_queries() == count_queries()


def test_an_admin_chooses_an_agent_sees_the_chain_change_and_saves(admin_page, providers, agent):
    providers.connect("moonshot", "openai")
    start_cooldown("kimi-k3", seconds=600)
    page = admin_page
    page.goto("/admin/")
    page.locator("#nav-sidebar").get_by_role("link", name="Model Routing").click()
    page.get_by_label("Organisation").select_option(label="Acme")
    page.get_by_label("Agent", exact=True).select_option(label="default")
    chain = page.locator("#loop-chain li")
    expect(chain.first).to_contain_text(re.compile("XAI_API_KEY.*Retired 15 May 2026, served as grok-4.3", re.DOTALL))

    execution = page.get_by_role("group", name="Task execution")
    execution.get_by_label("Model", exact=True).select_option("kimi-k3")
    expect(execution.get_by_label("Fallback 2")).to_be_hidden()
    execution.get_by_label("Fallback 1", exact=True).select_option("gpt-6-astra")
    expect(execution.get_by_label("Fallback 2")).to_be_visible()
    expect(chain.first).to_contain_text(re.compile(r"kimi-k3.*\$3.00\s+/ \$15.00.*Cooling", re.DOTALL))
    expect(chain.nth(1)).to_contain_text(re.compile("gpt-6-astra.*Tried first", re.DOTALL))
    expect(page.locator("#cost-preview")).to_contain_text("$1.00")

    execution.get_by_label("Reasoning effort").select_option("medium")
    expect(execution).to_contain_text("kimi-k3 has no effort 'medium'")
    execution.get_by_label("Reasoning effort").select_option("high")
    expect(execution).not_to_contain_text("has no effort")
    page.get_by_role("button", name="Save policy").click()
    expect(page.locator("#history")).to_contain_text("Version 1")
    assert get_stored_policy(agent) == {
        "loop": {"model": "kimi-k3", "fallbacks": ["gpt-6-astra"], "reasoning_effort": "high"}
    }


def test_a_choice_is_not_lost_while_the_script_is_slow_to_load(admin_page, tenant):
    page = admin_page
    page.route("**/routing.js", lambda route: page.wait_for_timeout(700) or route.continue_(), times=1)
    page.goto(reverse("admin:routing_agentrouting_changelist"), wait_until="commit")
    page.get_by_label("Organisation").select_option(label="Acme")
    page.get_by_label("Agent", exact=True).wait_for()


def test_the_form_keeps_every_setting_warns_of_another_admins_save_and_reverts(admin_page, agent):
    page, save = admin_page, admin_page.get_by_role("button", name="Save policy")
    save_policy(ACTOR, agent, FULL_POLICY)
    page.goto(get_editor_url(agent))
    assert set(flatten_policy(RoutingPolicy(max_task_cost_cents=1).model_dump())) <= set(
        re.findall(r'name="([\w-]+)"', page.content())
    )
    save_policy(ACTOR, agent, FULL_POLICY | {"max_task_cost_cents": 900})
    page.get_by_label("Round limit").fill("8")
    expect(page.locator("#preview")).to_contain_text("has saved version 2")
    save.click()
    expect(page.locator("#conflict")).to_contain_text("Task budget (USD): 1.29 → 9.00")
    assert load_policy(agent.pk)[1] == 2
    save.click()
    expect(page.locator("#history")).to_contain_text("Version 3")
    assert get_stored_policy(agent) == FULL_POLICY | {"max_rounds": 8}
    page.get_by_role("button", name="Revert to version 1").click()
    expect(page.get_by_label("Round limit")).to_have_value("7")
    assert get_stored_policy(agent) == FULL_POLICY

    page.context.clear_cookies(name="sessionid")
    page.get_by_label("Round limit").fill("9")
    expect(page.get_by_text("This preview is out of date")).to_be_visible()
    expect(page.locator("#loop-chain")).to_be_visible()


def test_the_preview_ends_on_the_last_change_when_the_server_is_slow(admin_page, providers, agent):
    page, paused_routes = admin_page, []
    page.clock.install()
    page.goto(f"/admin/routing/agentrouting/{agent.pk}/")
    page.route("**/preview/", lambda route: paused_routes.append(route), times=1)
    # The timed refresh would hide a change that was dropped.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 2)
    for model in ("kimi-k3", "gpt-4o", "claude-sonnet-5"):
        page.get_by_role("group", name="Task execution").get_by_label("Model", exact=True).select_option(model)
        page.clock.run_for(300)
    wait_until(lambda: page.title() and paused_routes)
    paused_routes[0].continue_()
    first = page.locator("#loop-chain li").first
    # A swap takes a millisecond of the page's time to settle.
    wait_until(lambda: page.clock.run_for(1) or "claude-sonnet-5" in first.inner_text())


def test_the_health_page_resets_a_cooldown_discovers_models_and_names_who_is_affected(admin_page, providers, agent):
    providers.connect("xai", "anthropic")
    add_listed_models(providers, "xai", "grok-9.7", "grok-code")
    add_listed_models(providers, "anthropic", "claude-sonnet-5-5", retires="2099-06-30")
    save_policy(ACTOR, agent, {"loop": {"model": "claude-sonnet-5-5"}})
    start_cooldown("grok-4.6", FailureReason.MODEL_NOT_FOUND)
    start_cooldown("claude-opus-5")
    page = admin_page
    page.goto(HEALTH_URL)
    page.get_by_role("button", name="Reset the cooldown of grok-4.6").click()
    expect(page.locator("#cooldowns")).not_to_contain_text("grok-4.6")
    assert [scope.model for scope in get_router().cooldowns.get_all()] == ["claude-opus-5"]
    page.get_by_role("button", name="Discover models").click()
    expect(page.locator("#catalogue tr", has_text="grok-9.7")).to_contain_text("Estimated prices")
    expect(page.locator("#catalogue")).to_contain_text("1 listed model has no price")
    expect(page.locator("#attention tr", has_text="retires on 2099-06-30")).to_contain_text("Acme / default")
