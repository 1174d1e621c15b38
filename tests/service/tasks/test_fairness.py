import threading

import pytest

from agents.execution.claim_loop import run_ready_tasks
from agents.execution.slots import SlotPool
from agents.models import Product, Task
from kernova_site.wiring import SERVICES
from runtime.simulator import Call, Say
from tests.service.engine import claim_next_task, run_tasks
from tests.service.subagents.team import advance_time
from tests.waiting import wait_until


def test_priority_decides_the_order_and_then_age(api, simulator):
    for goal, priority in [("d", "low"), ("b", "medium"), ("a", "critical"), ("c", "medium")]:
        api.post("/api/v1/tasks", {"goal": goal, "priority": priority})

    run_tasks()

    assert [request.conversation.last_user_text[-1] for request in simulator.requests] == list("abcd")


def test_a_long_queue_delays_another_tenant_by_at_most_one_task(agent, other_api, other_tenant):
    Task.objects.bulk_create(Task(tenant=agent.tenant, agent=agent, goal="Flood", priority=0) for _ in range(10_000))
    claim_next_task()
    for _ in range(2):
        other_api.post("/api/v1/tasks", {"goal": "Mine", "priority": "low"})

    assert [claim_next_task().goal for _ in range(4)] == ["Mine", "Flood", "Mine", "Flood"]


def test_a_tenant_runs_no_more_tasks_at_once_than_its_limit(run_in_background, api, tenant):
    tenant.max_running_tasks = 3
    tenant.save()
    for _ in range(10):
        api.post("/api/v1/tasks", {"goal": "Go."})

    claimed = [future.result() for future in [run_in_background(claim_next_task) for _ in range(10)]]

    assert len({task.pk for task in claimed if task}) == len(list(filter(None, claimed))) == 3


def test_a_full_queue_answers_429_but_still_recognises_a_repeat(api, tenant):
    tenant.max_queued_tasks = 1
    tenant.save()
    headers = {"Idempotency-Key": "first"}
    api.post("/api/v1/tasks", {"goal": "Go."}, headers=headers)

    response = api.post("/api/v1/tasks", {"goal": "More."})

    assert (response.status_code, response.json()["error"]["code"]) == (429, "queue_full")
    assert int(response.headers["Retry-After"]) > 0
    assert api.post("/api/v1/tasks", {"goal": "Go."}, headers=headers).status_code == 202


def fill_slots(pool, tenant_id):
    return list(iter(lambda: pool.acquire(tenant_id), None))


@pytest.mark.parametrize(("capacity", "expected"), [(1, 1), (2, 2), (4, 3), (16, 14), (32, 28), (500, 492)])
def test_lone_tenant_gets_most_slots(capacity, expected):
    assert len(fill_slots(SlotPool(capacity), "a")) == expected


def test_slots_are_balanced_between_busy_tenants_and_the_reserve_stays_free():
    pool = SlotPool(32)
    slots = fill_slots(pool, "a")

    for _ in range(20):
        slots += fill_slots(pool, "b") + fill_slots(pool, "a")
        third_tenants_slot = pool.acquire("c")
        pool.release(third_tenants_slot)
        slots = [slot for slot in slots if not pool.release_if_over_share(slot)]

    assert (pool.count_held("a"), pool.count_held("b"), len(slots)) == (14, 14, 28)


def test_tenant_with_one_task_is_never_over_its_share():
    pool = SlotPool(8)
    slots = [pool.acquire(tenant_id) for tenant_id in range(9)]

    assert slots.pop() is None
    assert not any(map(pool.release_if_over_share, slots))


def test_slow_tasks_of_one_tenant_do_not_starve_another_tenant(kernova, simulator, api, other_api, tenant):
    gate = threading.Event()
    simulator.responder = lambda conversation: Say("Done.", gate=gate if "Slow." in conversation.text else None)
    for _ in range(40):
        api.post("/api/v1/tasks", {"goal": "Slow."})
    kernova("worker").wait_until_ready()
    try:
        wait_until(lambda: len(simulator.requests) >= 28)
        for _ in range(5):
            other_api.post("/api/v1/tasks", {"goal": "Quick."})

        wait_until(lambda: Task.objects.filter(goal="Quick.", status="completed").count() == 5)
        assert Task.objects.filter(tenant=tenant, status="running").count() == 28
    finally:
        gate.set()
    wait_until(lambda: Task.objects.filter(status="completed").count() == 45, timeout_seconds=90)


def test_task_over_its_tenants_share_is_requeued_between_steps_and_resumes(api, tenant, simulator):
    pool = SlotPool(8)
    other_slots = [pool.acquire(tenant.pk) for _ in range(6)]

    def take_reserve(_):
        other_slots.append(pool.acquire("another tenant"))
        return Call("product_create", {"name": "Kettle"})

    simulator.responder = take_reserve
    api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False})
    run_ready_tasks(SERVICES, pool=pool)
    assert (Task.objects.get().status, Product.objects.count()) == ("queued", 0)

    # The time that it waits for a slot does not count towards its timeout.
    advance_time(3_600)
    simulator.responder = None
    pool.release(other_slots.pop())
    run_ready_tasks(SERVICES, pool=pool)
    assert (Task.objects.get().status, Product.objects.count(), len(simulator.requests)) == ("completed", 1, 2)
