"""Fills the new totals from the ledger, which already marks its estimates. No existing amount changes."""

from datetime import timedelta

from django.db import migrations
from django.db.models import BigIntegerField, F, Sum
from django.db.models.functions import TruncDate


def sum_estimated_costs(apps, schema_editor):
    task_model = apps.get_model("agents", "Task")
    day_model, agent_model = apps.get_model("analytics", "DayTotal"), apps.get_model("analytics", "AgentTotal")
    calls = apps.get_model("analytics", "LlmCall").objects.filter(billing__in=["estimated", "unknown"])

    for task_id, cost_usd in calls.values_list("task").annotate(Sum("cost_usd")):
        task_model.objects.filter(pk=task_id).update(estimated_cost_usd=cost_usd)

    rolled_up = calls.filter(rolled_up=True).annotate(day=TruncDate("created_at"))
    groups = rolled_up.values_list("day", "tenant", "agent", "model", "phase")
    for day, tenant, agent, model, phase, units in groups.annotate(
        units=Sum("cost_usd", output_field=BigIntegerField())
    ):
        increment = {"estimated_cost": F("estimated_cost") + units}
        day_model.objects.filter(day=day, model=model, phase=phase).update(**increment)
        for length in (1, 4, 16):
            first_day = day - timedelta(day.toordinal() % length)
            block = agent_model.objects.filter(days=length, day=first_day, tenant_id=tenant, agent_id=agent)
            block.filter(model=model, phase=phase).update(**increment)


def clear_estimated_costs(apps, schema_editor):
    for name in ("DayTotal", "AgentTotal"):
        apps.get_model("analytics", name).objects.update(estimated_cost=0)


class Migration(migrations.Migration):
    dependencies = [("agents", "0004_held_costs"), ("analytics", "0003_held_costs")]

    operations = [migrations.RunPython(sum_estimated_costs, clear_estimated_costs)]
