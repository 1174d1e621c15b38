from django.db import connection
from django.test.utils import CaptureQueriesContext

from common.admin import large_tables
from tests.service.factories import AgentFactory
from tests.service.webhooks.helpers import deliver_event, make_hook


def test_the_log_caps_its_count_and_makes_no_query_per_row(admin_client, api, monkeypatch):
    monkeypatch.setattr(large_tables, "MAX_LISTED_ROWS", 3)
    counts = []
    for number in range(4):
        deliver_event(make_hook(api, name=f"hook{number}"))
        with CaptureQueriesContext(connection) as queries:
            page = admin_client.get("/admin/webhooks/hookdelivery/")
        counts.append(len(queries))
    assert "Only the newest 3 are counted" in page.text
    assert counts[3] == counts[1]


def test_the_form_offers_every_agent_without_a_template_for_each(admin_client, tenant):
    before = admin_client.get("/admin/webhooks/webhook/add/")
    agents = AgentFactory.create_batch(5, tenant=tenant)
    after = admin_client.get("/admin/webhooks/webhook/add/")
    assert all(f'<option value="{agent.pk}">Acme: {agent.name}</option>' in after.text for agent in agents)
    assert len(after.templates) == len(before.templates)
