from decimal import Decimal

import pytest
from django.db import IntegrityError, connection, transaction
from django.utils import timezone
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from agents import round_sql
from agents.models import PromptPrefix, Step, Task, TraceEvent
from common.sql import Statement, begin_transaction, execute_statements
from tenants.models import Tenant


@pytest.fixture
def task(agent):
    return Task.objects.create(tenant=agent.tenant, agent=agent, goal="Count.", status="running", lease_token=-7)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\x00"), max_size=50))
@example("'); DELETE FROM tenants_tenant; --")
@example("%s %(tenant)s %% \\' $1 ?")
def test_any_text_is_stored_as_text(tenant, text):
    sql = "UPDATE tenants_tenant SET name = %(name)s, tool_policy = %(policy)s WHERE id = %(id)s"
    update = Statement(sql, {"id": tenant.pk, "name": text, "policy": {text: [text]}})

    assert execute_statements(update, Statement("SELECT name FROM tenants_tenant", {})) == [[], [(text,)]]
    assert Tenant.objects.get().tool_policy == {text: [text]}


def test_money_and_datetimes_are_stored_as_the_orm_stores_them(task):
    event = TraceEvent(at=timezone.now(), type="started", data={"n": 1})

    execute_statements(
        round_sql.reserve_task_budget(task.pk, Decimal("5.0000000000001")), round_sql.insert_trace_event(task, event)
    )

    assert Task.objects.get().tree_reserved_usd == Decimal("5.000000000001")
    assert TraceEvent.objects.get(at=event.at).data == {"n": 1}


@pytest.mark.parametrize("change", [{"status": "cancelled"}, {"lease_token": -8}])
def test_journal_writes_do_nothing_without_the_lease(task, change):
    Task.objects.update(**change, lost_leases=2)

    results = execute_statements(
        round_sql.lock_leased_task(task),
        round_sql.reset_lost_leases(task),
        round_sql.set_state_version(task, 2),
        round_sql.insert_step(task, 0, "{}"),
        round_sql.insert_trace_event(task, TraceEvent(type="started")),
    )

    assert results == [[]] * 5
    assert Task.objects.values_list("lost_leases", "state_version").get() == (2, None)
    assert (Step.objects.count(), TraceEvent.objects.count()) == (0, 0)


def test_a_former_claim_changes_neither_the_snapshot_nor_the_lease(task):
    Task.objects.update(lease_token=-8, policy_version=1)
    PromptPrefix.objects.create(tenant=task.tenant, digest="abc", content="{}")

    results = execute_statements(
        round_sql.update_task_limits(task), round_sql.set_prompt_prefix(task, "abc"), round_sql.release_lease(task)
    )

    assert results == [[]] * 3
    assert Task.objects.values_list("policy_version", "prefix", "lease_token").get() == (1, None, -8)


@pytest.mark.django_db(transaction=True)
def test_statements_commit_in_one_transaction(task):
    step = round_sql.insert_step(task, 0, "{}")

    with pytest.raises(IntegrityError):
        execute_statements(step, step)

    assert not Step.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("error_type", [IntegrityError, ZeroDivisionError])
def test_an_error_rolls_back_a_begun_transaction(task, error_type):
    step = round_sql.insert_step(task, 0, "{}")

    with pytest.raises(error_type), begin_transaction(step) as (_, commit):
        commit(step if error_type is IntegrityError else 1 / 0)

    assert not Step.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_a_begun_transaction_commits_its_orm_writes_and_statements(task):
    with begin_transaction(round_sql.lock_leased_task(task)) as (rows, commit):
        TraceEvent.objects.create(task=task, type="started")
        assert (rows, commit(round_sql.insert_step(task, 0, "{}"))) == ([[(1,)]], [[]])
    connection.close()

    assert (Step.objects.count(), TraceEvent.objects.count()) == (1, 1)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="Only PostgreSQL has this timeout.")
@pytest.mark.django_db(transaction=True)
def test_the_idle_timeout_applies_to_each_transaction_and_not_to_the_session():
    show_timeout = Statement("SHOW idle_in_transaction_session_timeout", {})

    with begin_transaction(show_timeout) as (rows, _):
        assert rows == [[("5min",)]]
    with transaction.atomic():
        assert execute_statements(show_timeout) == [[("5min",)]]
    assert execute_statements(show_timeout) == [[("0",)]]
