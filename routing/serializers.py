"""Response serializers of the internal routing endpoints. `RoutingPolicy` validates incoming policies."""

from typing import Any

from pydantic import BaseModel
from rest_framework import serializers

from agents.models import Agent
from common.api.serializers import JsonObjectField, StrictModelSerializer, StrictSerializer, UsdField
from routing.flags import list_policy_flags
from routing.models import AgentRouting, PolicyVersion
from routing.status import ModelStatus
from runtime.catalogue import Catalogue
from runtime.policy import PHASES, EfficiencyPolicy, PhasePolicy, RoutingPolicy


class FlagSerializer(StrictSerializer):
    model = serializers.CharField()
    kind = serializers.CharField(help_text="removed, retired, retiring or estimated")
    message = serializers.CharField()


class RatesSerializer(StrictSerializer):
    input = UsdField()
    cache_read = UsdField()
    cache_write = UsdField()
    output = UsdField()


class SelectableModelSerializer(StrictSerializer):
    id = serializers.CharField()
    provider = serializers.CharField()
    tiers = serializers.ListField(child=serializers.CharField())
    usd_per_million_tokens = RatesSerializer()
    estimated_prices = serializers.BooleanField()
    opt_in = serializers.BooleanField()
    premium = serializers.BooleanField()
    efforts = serializers.ListField(child=serializers.CharField())
    context_tokens = serializers.IntegerField()
    max_output_tokens = serializers.IntegerField()
    tools = serializers.BooleanField()
    images = serializers.BooleanField()
    retires = serializers.DateField(allow_null=True)
    served_as = serializers.CharField(allow_null=True)
    state = serializers.CharField(help_text="ready, cooling, not_configured or unavailable")
    detail = serializers.CharField()
    flags = FlagSerializer(many=True)


class UnpricedModelSerializer(StrictSerializer):
    id = serializers.CharField(source="name")
    provider = serializers.CharField()


class ModelListSerializer(StrictSerializer):
    results = SelectableModelSerializer(many=True)
    next = serializers.CharField(allow_null=True)
    unpriced = UnpricedModelSerializer(many=True, help_text="Listed by a provider, but not selectable.")


def describe_model(catalogue: Catalogue, status: ModelStatus) -> dict[str, Any]:
    model = catalogue.models[status.id]
    tiers = [tier for tier, chain in catalogue.tiers.items() if model.id in chain]
    return dict(model) | vars(status) | {"tiers": tiers, "usd_per_million_tokens": model.get_rates()}


def _build_section_field(section_class: type[BaseModel]) -> JsonObjectField:
    return JsonObjectField(required=False, allow_null=True, help_text=f"Takes {', '.join(section_class.model_fields)}.")


class PolicySerializer(StrictSerializer):
    loop = _build_section_field(PhasePolicy)
    synthesis = _build_section_field(PhasePolicy)
    max_task_cost_cents = serializers.IntegerField(required=False, allow_null=True)
    max_rounds = serializers.IntegerField(required=False, allow_null=True)
    efficiency = _build_section_field(EfficiencyPolicy)


class AgentPolicySerializer(PolicySerializer):
    agent_id = serializers.UUIDField()
    agent_name = serializers.CharField()
    role = serializers.CharField()
    version = serializers.IntegerField(help_text="0 until a policy is saved. Send it back as `If-Match`.")
    budget_usd = UsdField(help_text="The budget that applies, whether set or default.")
    chains = serializers.DictField(child=serializers.ListField(child=serializers.CharField()))
    flags = FlagSerializer(many=True)


def describe_policy(catalogue: Catalogue, agent: Agent, routing: AgentRouting) -> dict[str, Any]:
    policy = RoutingPolicy.parse(routing.policy)
    return {
        **{key: routing.policy.get(key) for key in RoutingPolicy.model_fields},
        "agent_id": agent.pk,
        "agent_name": agent.name,
        "role": agent.role,
        "version": routing.version,
        "efficiency": policy.efficiency.model_dump(),
        "budget_usd": policy.get_budget_usd(catalogue),
        "chains": {phase: policy.build_chain(catalogue, phase, agent.role).models for phase in PHASES},
        "flags": list_policy_flags(catalogue, policy),
    }


class PolicyVersionSerializer(StrictModelSerializer):
    class Meta:
        model = PolicyVersion
        fields = ["version", "policy", "author", "note", "created_at"]


class RevertSerializer(StrictSerializer):
    version = serializers.IntegerField(min_value=0, max_value=2**31 - 1, help_text="0 restores the defaults.")


class CooldownSerializer(StrictSerializer):
    provider = serializers.CharField()
    credential_id = serializers.CharField(help_text="The id of the stored key. Empty for the environment's key.")
    model = serializers.CharField(help_text="Empty when the whole credential is cooling down.")
    timeout_seconds = serializers.FloatField(help_text="Unless 0, it holds only for policies with this timeout.")
    tenant = serializers.CharField(help_text="Unless empty, it holds only for the organisation with this id.")
    reason = serializers.CharField()
    failures = serializers.IntegerField()
    until = serializers.DateTimeField(source="ends_at", allow_null=True, help_text="Null when only a reset ends it.")
    detail = serializers.CharField()


class ResetQuery(StrictSerializer):
    provider = serializers.CharField(required=False, help_text="Only this provider's cooldowns.")
    model = serializers.CharField(required=False, help_text="Only this model's cooldown and its credential's.")


class ResetSerializer(StrictSerializer):
    reset = serializers.IntegerField()
