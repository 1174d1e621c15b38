"""Row counts, template counts and query plans that must not grow with the amount of data."""

import pytest
from django.db import connection

from agents.models import Agent, Brand, Playbook, Strategy
from agents.records.prompt_data import load_business_data, read_record_kinds


def test_a_task_loads_only_the_documents_that_fit_in_its_prompt(tenant, other_tenant):
    text = "Отвечайте кратко.\n" * 1_500
    Playbook.objects.create(tenant=other_tenant, name="Theirs", content=text * 3)
    Playbook.objects.bulk_create(Playbook(tenant=tenant, name=f"Book {n}", content=text) for n in range(30))
    Strategy.objects.create(tenant=tenant, name="Draft", content=text * 3)
    Strategy.objects.create(tenant=tenant, name="Short", status="published")
    Brand.objects.bulk_create(Brand(tenant=tenant, name=f"Brand {n}") for n in range(45))
    data = load_business_data(tenant.pk, read_record_kinds(tenant.pk))
    assert [entry[4:10] for entry in data.playbooks.entries] == ["Book 0", "Book 1", "Book 2"]
    assert (len(data.strategies.entries), len(data.brands.entries)) == (1, 40)
    assert (data.playbooks.has_more, data.strategies.has_more, data.brands.has_more) == (True, False, True)


def test_pages_that_offer_every_agent_render_no_template_for_each(admin_client, agent):
    def count_templates():
        pages = [
            admin_client.get(f"/admin/{path}/") for path in (f"routing/agentrouting/{agent.pk}", "agents/task/add")
        ]
        assert f'<option value="{agent.pk}" selected>' in pages[0].text
        assert all(page.text.count("&lt;b&gt;") >= Agent.objects.count() - 1 for page in pages)
        return [len(page.templates) for page in pages]

    initial_counts = count_templates()
    Agent.objects.bulk_create(Agent(tenant=agent.tenant, name=f"<b>{n}") for n in range(30))
    assert count_templates() == initial_counts


def explain_queries(client, url, table):
    """Return SQLite's plans for the queries of `url` on `table`. Without statistics, they ignore the table's size."""
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL plans by the table's size, which the benchmark of features covers.")
    queries = []

    def record_query(execute, sql, params, *args):
        queries.append((sql, params))
        return execute(sql, params, *args)

    with connection.execute_wrapper(record_query):
        assert client.get(url).status_code == 200
    with connection.cursor() as cursor:
        table_queries = [(sql, params) for sql, params in queries if f'FROM "{table}"' in sql]
        return [
            " ".join(step[-1] for step in cursor.execute(f"EXPLAIN QUERY PLAN {query}", parameters))
            for query, parameters in table_queries
        ]


@pytest.mark.parametrize(
    ("url", "table", "expected_index_condition"),
    [
        ("/api/v1/tasks?status=failed", "agents_task", "tenant_id=? AND status=?"),
        ("/api/v1/tasks?agent={agent}", "agents_task", "agent_id=? AND tenant_id=?"),
        ("/api/v1/trajectories?agent={agent}&status=failed", "agents_task", "agent_id=? AND tenant_id=? AND status=?"),
        ("/api/v1/tasks?conversation_id=a&agent={agent}&status=failed", "agents_task", "conversation_id=?"),
        ("/api/v1/approvals?status=pending", "agents_approval", "tenant_id=? AND status=?"),
        ("/admin/agents/task/?tenant__id__exact={tenant}&status__exact=failed", "agents_task", "_id=? AND status=?"),
        ("/admin/routing/agentrouting/{agent}/", "agents_task", "agent_id=? AND tenant_id=?"),
        ("/admin/tenants/auditentry/?actor_kind__exact=tool", "tenants_auditentry", "actor_kind=?"),
        ("/admin/tenants/auditentry/?object_type=a&object_id=1", "tenants_auditentry", "object_id=?"),
        ("/admin/tenants/auditentry/?object_type=a&tenant__id__exact={tenant}", "tenants_auditentry", "? AND object_t"),
    ],
)
def test_a_filtered_list_reads_only_its_rows_and_sorts_none(
    api, admin_client, agent, other_tenant, url, table, expected_index_condition
):
    client = api if url.startswith("/api") else admin_client
    query_plans = explain_queries(client, url.format(agent=agent.pk, tenant=agent.tenant_id), table)
    assert expected_index_condition in query_plans[-1]
    assert not [plan for plan in query_plans if f"SCAN {table}" in plan or "B-TREE FOR ORDER BY" in plan]
