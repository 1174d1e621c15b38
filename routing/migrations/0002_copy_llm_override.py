"""Moves `llm_override` from an agent's config into its policy, and back."""

from django.db import migrations

KEY = "llm_override"
MOVED = "moved llm_override"


def _model_in(override):
    """The model id of a string or of an object with `model`. Anything else selects nothing."""
    name = override.get("model") if isinstance(override, dict) else override
    return name.strip() if isinstance(name, str) and 0 < len(name.strip()) <= 200 else None


def copy_overrides(apps, _):
    agents = apps.get_model("agents", "Agent")._base_manager
    for agent in list(agents.filter(config__has_key=KEY).only("tenant", "name", "config")):
        if isinstance(agent.config, dict) and (model := _model_in(agent.config[KEY])):
            _select(apps, agent, model)
            # The key goes, because a config that holds it can no longer be saved. The audit log keeps its value.
            apps.get_model("tenants", "AuditEntry").objects.create(
                tenant_id=agent.tenant_id,
                actor_kind="system",
                actor_name="migrate",
                action=MOVED,
                object_type="agents.agent",
                object_id=str(agent.pk),
                object_name=agent.name,
                before={KEY: agent.config.pop(KEY)},
                after={"loop": {"model": model}},
            )
            agent.save(update_fields=["config"])


def _select(apps, agent, model):
    routing, _ = apps.get_model("routing", "AgentRouting").objects.get_or_create(agent=agent, tenant_id=agent.tenant_id)
    loop = routing.policy.get("loop", {})
    if loop.get("model") != model:
        routing.policy["loop"] = loop | {"model": model}
        routing.version += 1
        routing.save()
        apps.get_model("routing", "PolicyVersion").objects.create(
            agent=agent, version=routing.version, policy=routing.policy, author="migrate", note=f"Copied from {KEY}"
        )


def restore_overrides(apps, _):
    moves = apps.get_model("tenants", "AuditEntry").objects.filter(action=MOVED).order_by("pk")
    originals = {object_id: before[KEY] for object_id, before in moves.values_list("object_id", "before")}
    for routing in apps.get_model("routing", "AgentRouting").objects.select_related("agent"):
        agent, model = routing.agent, routing.policy.get("loop", {}).get("model")
        if model and isinstance(agent.config, dict):
            original = originals.get(str(agent.pk))
            agent.config[KEY] = original | {"model": model} if isinstance(original, dict) else model
            agent.save(update_fields=["config"])


class Migration(migrations.Migration):
    dependencies = [("routing", "0001_initial")]
    operations = [migrations.RunPython(copy_overrides, restore_overrides)]
