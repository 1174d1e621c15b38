"""The internal endpoints for models, policies and cooldowns."""

import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from agents.models import Agent
from analytics.repricing.serializers import RepricingSerializer
from common.api.pagination import PageQuery
from common.api.serializers import StrictSerializer
from common.errors import ApiError, InvalidField, NotFound
from routing import serializers
from routing.catalogue import get_refreshed_agent_router, get_refreshed_router, load_listed_models
from routing.cooldowns import filter_active_cooldowns, reset_cooldowns
from routing.cost_preview import build_cost_preview
from routing.models import AgentRouting
from routing.policies import get_routing, revert_policy, save_policy
from routing.status import list_model_statuses
from runtime.policy import RoutingPolicy
from runtime.providers.discovery import find_unpriced_models
from tenants.api.views import InternalView
from tenants.models import Tenant

IF_MATCH = OpenApiParameter(
    "If-Match", location="header", description="The version that was read. The answer is 412 if it has changed."
)


def _require_tenant(tenant_id: UUID) -> None:
    if not Tenant.objects.filter(pk=tenant_id).exists():
        raise NotFound(f"No organisation has the id {tenant_id}.")


def _filter_tenant_agents(tenant_id: UUID) -> QuerySet[Agent]:
    return Agent.objects.filter(tenant=tenant_id).select_related("routing")


def _get_agent(tenant_id: UUID, agent_id: UUID) -> Agent:
    agent = _filter_tenant_agents(tenant_id).filter(pk=agent_id).first()
    if agent is None:
        _require_tenant(tenant_id)
        raise NotFound(f"This organisation has no agent with the id {agent_id}.")
    return agent


def _parse_expected_version(request: Request) -> int | None:
    header = request.headers.get("If-Match", "*").strip()
    if header == "*":
        return None
    if match := re.fullmatch(r'(?:W/)?"?([0-9]{1,10})"?', header):
        return int(match[1])
    raise InvalidField("If-Match", 'Must be a policy version, such as "3".')


def _build_policy_response(agent: Agent, routing: AgentRouting) -> Response:
    described = serializers.describe_policy(get_refreshed_router().catalogue, agent, routing)
    return Response(serializers.AgentPolicySerializer(described).data, headers={"ETag": f'"{routing.version}"'})


class _ListView(InternalView):
    query_serializers: Mapping[str, type[StrictSerializer]] = {"get": PageQuery}

    def build_page_response(self, rows: QuerySet[Any]) -> Response:
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(rows), many=True).data)


class ModelsView(InternalView):
    serializer_class = serializers.ModelListSerializer

    def get(self, request: Request) -> Response:
        """The models that a policy can name, with their prices and their state."""
        router = get_refreshed_router()
        results = [serializers.describe_model(router.catalogue, status) for status in list_model_statuses(router)]
        listing = {
            "results": results,
            "next": None,
            "unpriced": find_unpriced_models(router.catalogue, load_listed_models()),
        }
        return Response(self.get_serializer(listing).data)


class TenantPoliciesView(_ListView):
    serializer_class = serializers.AgentPolicySerializer
    ordering = ("name",)

    @extend_schema(responses=serializer_class(many=True))
    def get(self, request: Request, tenant_id: UUID) -> Response:
        """The policy of each of an organisation's agents."""
        _require_tenant(tenant_id)
        catalogue, agents = (
            get_refreshed_router().catalogue,
            self.paginate_queryset(_filter_tenant_agents(tenant_id)) or [],
        )
        described = [serializers.describe_policy(catalogue, agent, get_routing(agent)) for agent in agents]
        return self.get_paginated_response(self.get_serializer(described, many=True).data)


class PolicyView(InternalView):
    serializer_class = serializers.AgentPolicySerializer

    def get(self, request: Request, tenant_id: UUID, agent_id: UUID) -> Response:
        agent = _get_agent(tenant_id, agent_id)
        return _build_policy_response(agent, get_routing(agent))

    @extend_schema(request=serializers.PolicySerializer, parameters=[IF_MATCH])
    def put(self, request: Request, tenant_id: UUID, agent_id: UUID) -> Response:
        """Replace the whole policy, from the next task on. What is null or left out has its default."""
        agent = _get_agent(tenant_id, agent_id)
        if request.stream is None:
            raise ApiError("Send the policy as a JSON object. {} restores the defaults.")
        routing = save_policy(self.actor, agent, request.data, expected_version=_parse_expected_version(request))
        return _build_policy_response(agent, routing)


class CostPreviewView(InternalView):
    serializer_class = RepricingSerializer

    @extend_schema(request=serializers.PolicySerializer)
    def post(self, request: Request, tenant_id: UUID, agent_id: UUID) -> Response:
        """What the agent's recent tasks would cost under a draft policy. Nothing is saved, and no model called."""
        agent = _get_agent(tenant_id, agent_id)
        router = get_refreshed_agent_router(agent)
        if request.stream is None:
            raise ApiError("Send the draft policy as a JSON object. {} is the defaults.")
        draft = RoutingPolicy.parse(request.data, router.catalogue)
        return Response(self.get_serializer(build_cost_preview(router, agent, draft)).data)


class HistoryView(_ListView):
    serializer_class = serializers.PolicyVersionSerializer
    ordering = ("-version",)

    @extend_schema(responses=serializer_class(many=True))
    def get(self, request: Request, tenant_id: UUID, agent_id: UUID) -> Response:
        """Every version of the policy, newest first."""
        return self.build_page_response(_get_agent(tenant_id, agent_id).policy_versions.all())


class RevertView(InternalView):
    serializer_class = serializers.RevertSerializer

    @extend_schema(responses=serializers.AgentPolicySerializer, parameters=[IF_MATCH])
    def post(self, request: Request, tenant_id: UUID, agent_id: UUID) -> Response:
        """Save an earlier version as the newest."""
        agent, body = _get_agent(tenant_id, agent_id), self.get_serializer(data=request.data)
        body.is_valid(raise_exception=True)
        version = body.validated_data["version"]
        routing = revert_policy(self.actor, agent, version, expected_version=_parse_expected_version(request))
        return _build_policy_response(agent, routing)


class CooldownsView(_ListView):
    serializer_class = serializers.CooldownSerializer
    query_serializers = {"get": PageQuery, "delete": serializers.ResetQuery}
    ordering = ("pk",)

    @extend_schema(responses=serializer_class(many=True))
    def get(self, request: Request) -> Response:
        """The models and credentials that are cooling down."""
        return self.build_page_response(filter_active_cooldowns())

    @extend_schema(responses={200: serializers.ResetSerializer})
    def delete(self, request: Request) -> Response:
        """End every cooldown, or those of one provider or model."""
        catalogue, entries = get_refreshed_router().catalogue, filter_active_cooldowns()
        if provider := self.query.get("provider"):
            if provider not in catalogue.providers:
                raise InvalidField("provider", f"The catalogue has no provider named '{provider}'.")
            entries = entries.filter(provider=provider)
        if model := self.query.get("model"):
            if model not in catalogue.models:
                raise InvalidField("model", f"The catalogue has no model named '{model}'.")
            entries = entries.filter(Q(model=model) | Q(model=""), provider=catalogue.models[model].provider)
        return Response({"reset": reset_cooldowns(self.actor, entries)})
