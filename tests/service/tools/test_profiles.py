"""The stored profile of an agent, and what focused tools cost in a chat."""

from dataclasses import replace
from threading import Barrier

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from agents import profiles
from agents.configuration import delete_agent
from agents.execution import tool_registry
from agents.models import StoredProfile
from kernova_site.operations.erasure import erase_tenant
from runtime.simulator import Call
from runtime.tools.base import Effect, Tool
from runtime.tools.schema import build_object_schema
from tenants.models import AuditEntry
from tests.service.engine import run_task
from tests.service.factories import ACTOR, AgentFactory
from tests.service.tools.helpers import update_fields

ORDER = {"id": 7, "status": "shipped", "contacts": {"ann@example.com": {"phone": "555-0100"}}}
ORDER_TYPE = "{contacts: Record<string, {phone: string}>, id: integer, status: string}"
CHAT = [
    "Hello, can you help me?",
    "Where is order 7?",
    "When will it be delivered?",
    "Which products are in it?",
    "Can I still change the address?",
    "What is your policy on returns?",
    "Please check order 8 as well.",
    "Do you remember my last purchase?",
    "Create a return label for that one.",
    "Thanks, that is all.",
]


@pytest.fixture(autouse=True)
def shop_tools(monkeypatch, transactional_db, tenant, other_tenant):
    """Give every agent three tools beyond the built-in ones, which include delegation to a second agent."""
    for owner in (tenant, other_tenant):
        AgentFactory(tenant=owner)
    parameters = build_object_schema({"id": {"type": "integer", "description": "The order's number."}}, "id")
    descriptions = {"get": "Get an order.", "track": "Track an order's parcel.", "label": "Get a return label."}
    tools = [
        Tool(f"shop.{name}", text, parameters, lambda *_: ORDER, Effect.READ) for name, text in descriptions.items()
    ]
    monkeypatch.setattr(tool_registry, "list_plugin_tools", lambda plugin_ids: tools)


def run_lookup(api, simulator, **fields):
    """Run a task that gets an order, and return the text of its first request."""
    request_count = len(simulator.requests)
    simulator.script(Call("kernel_call_task_tool", {"name": "shop.get", "arguments": {"id": 7}}), "Shipped.")
    assert run_task(api, "Where is order 7?", synthesize=False, **fields)["status"] == "completed"
    return simulator.requests[request_count].conversation.text


def count_task(profile):
    return replace(profile, task_count=profile.task_count + 1)


def test_the_next_task_of_that_agent_alone_is_shown_the_type(api, other_api, tenant, simulator):
    assert ORDER_TYPE not in run_lookup(api, simulator)
    assert ORDER_TYPE in run_lookup(api, simulator)
    assert ORDER_TYPE not in run_lookup(api, simulator, agent=str(AgentFactory(tenant=tenant).pk))
    assert ORDER_TYPE not in run_lookup(other_api, simulator)
    contents = "".join(StoredProfile.objects.values_list("content", flat=True))
    assert [text for text in ("phone", "ann@", "shipped", "555-0100") if text in contents] == ["phone"]


def test_a_conversation_keeps_its_prefix_while_the_profile_changes(api, simulator):
    run_lookup(api, simulator, conversation_id="chat")
    first = simulator.requests[-1].body
    for _ in range(4):
        run_lookup(api, simulator)
    assert simulator.requests[-1].body["system"] != first["system"]
    run_lookup(api, simulator, conversation_id="chat")
    assert [simulator.requests[-1].body[key] for key in ("system", "tools")] == [first["system"], first["tools"]]


def test_a_stable_profile_costs_no_query(api, agent, simulator, monkeypatch):
    monkeypatch.setattr(profiles, "STABLE_TASK_COUNT", 3)
    query_counts = []
    for _ in range(4):
        with CaptureQueriesContext(connection) as queries:
            run_lookup(api, simulator)
        query_counts.append(sum(StoredProfile._meta.db_table in query["sql"] for query in queries))
    assert query_counts[1:] == [2, 2, 0]
    profiles.update_stored_profile(agent, timezone.now().timestamp() + profiles.REFRESH_SECONDS, count_task)
    assert profiles.read_profile(agent.pk).profile.task_count == 4


@pytest.mark.parametrize("earlier_count", [0, 1])
def test_concurrent_updates_lose_nothing(agent, run_in_background, earlier_count):
    for _ in range(earlier_count):
        profiles.update_stored_profile(agent, 0, count_task)
    barrier = Barrier(3, timeout=30)

    def update_after_all_have_read(profile):
        if profile.task_count == earlier_count:
            barrier.wait()
        return count_task(profile)

    futures = [
        run_in_background(profiles.update_stored_profile, agent, 0, update_after_all_have_read) for _ in range(3)
    ]
    for future in futures:
        future.result(30)
    assert profiles.read_profile(agent.pk).profile.task_count == earlier_count + 3


def test_an_unreadable_profile_is_learned_again(api, agent, simulator):
    run_lookup(api, simulator)
    StoredProfile.objects.update(content='{"tools": 3}', revision=agent.pk)
    assert ORDER_TYPE not in run_lookup(api, simulator)
    assert ORDER_TYPE in run_lookup(api, simulator)


def test_staff_see_the_profile_and_reset_it(api, agent, simulator, admin_client):
    run_lookup(api, simulator)
    page_url, reset_url = (
        reverse(f"admin:agents_agent_{name}", args=[agent.pk]) for name in ("change", "reset_profile")
    )
    assert admin_client.get(reset_url).status_code == 405
    assert "Record&lt;string, {phone: string}&gt;" in admin_client.get(page_url).text
    assert "Nothing yet." in admin_client.post(reset_url, follow=True).text
    assert AuditEntry.objects.filter(action="profile_reset", object_id=str(agent.pk)).exists()
    assert ORDER_TYPE not in run_lookup(api, simulator)


def test_deleting_an_agent_or_erasing_its_tenant_deletes_the_profile(tenant, agent):
    deleted_agent = AgentFactory(tenant=tenant)
    for owner in (agent, deleted_agent):
        profiles.update_stored_profile(owner, 0, count_task)
    delete_agent(ACTOR, deleted_agent)
    # A task that was still running finishes.
    profiles.update_stored_profile(deleted_agent, 0, count_task)
    assert [stored.pk for stored in StoredProfile.objects.all()] == [agent.pk]
    erase_tenant(tenant)
    assert not StoredProfile.objects.exists()


@pytest.mark.parametrize("allow", [["shop.*"], ["shop.*", "product.*", "memory.*"]])
def test_three_tools_over_the_limit_add_less_than_half_to_a_ten_turn_chat(api, other_api, agent, simulator, allow):
    def measure_chat_bill(client):
        simulator.reset()
        for message in CHAT:
            if "order" in message:
                arguments = {"id": int(message.split("order ")[1][0])}
                is_native = "shop_get" in simulator.requests[-1].conversation.tools
                proxied_call = Call("kernel_call_task_tool", {"name": "shop.get", "arguments": arguments})
                simulator.script(Call("shop_get", arguments) if is_native else proxied_call)
            simulator.script(
                "Your order has shipped, and should arrive on Tuesday. Is there anything else that I can do?"
            )
            assert run_task(client, message, conversation_id="chat", synthesize=False)["status"] == "completed"
        return simulator.bill

    update_fields(agent, tool_policy={"allow": allow})
    allow_list_bill, default_bill = measure_chat_bill(api), measure_chat_bill(other_api)
    assert "kernel_find_task_tools" in simulator.requests[-1].conversation.tools
    assert simulator.requests[1].conversation.text.count("\nshop.get(") == 1
    assert default_bill / allow_list_bill < 1.5
