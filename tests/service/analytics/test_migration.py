from django.db import connection

from analytics.models import LlmCall
from tests.service.engine import run_task
from tests.service.routing.test_migration import migrate_to


def get_column_names():
    with connection.cursor() as cursor:
        return {column.name for column in connection.introspection.get_table_description(cursor, "llm_calls")}


def test_removing_and_adding_the_cache_metrics_column_changes_no_cost(transactional_db, api, simulator):
    run_task(api)
    before = LlmCall.objects.values().get()
    assert before["cache_metrics"]

    try:
        migrate_to("analytics", "0001_initial")
        assert "cache_metrics" not in get_column_names()
    finally:
        migrate_to()

    assert LlmCall.objects.values().get() == before | {"cache_metrics": None, "expires_at": None}
