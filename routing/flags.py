"""Flags models that need an administrator's attention, and finds the tiers and agents that use them."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from typing import Literal

from django.utils import timezone

from agents.models import Agent
from routing.catalogue import get_refreshed_router
from routing.models import AgentRouting
from runtime.catalogue import Catalogue
from runtime.policy import RoutingPolicy


@dataclass(frozen=True)
class ModelFlag:
    model: str
    kind: Literal["removed", "retired", "retiring", "estimated"]
    # A sentence that names the model.
    message: str


@dataclass(frozen=True)
class FlagUsage:
    flag: ModelFlag
    # The tiers whose chains contain the model, and the agents whose policies name it.
    tiers: list[str]
    agents: list[Agent]


def list_model_flags(catalogue: Catalogue, name: str, today: date | None = None) -> list[ModelFlag]:
    model = catalogue.models.get(name)
    if model is None:
        return [ModelFlag(name, "removed", f"{name} is no longer in the catalogue, so it is skipped.")]
    flags = []
    if model.retires and model.retires > (today or timezone.now().date()):
        flags.append(ModelFlag(name, "retiring", f"{name} retires on {model.retires}."))
    elif model.retires or model.served_as:
        date_suffix = f" on {model.retires}" if model.retires else ""
        effect = f"served and billed as {model.served_as}" if model.served_as else "skipped"
        flags.append(ModelFlag(name, "retired", f"{name} was retired{date_suffix}, and is {effect}."))
    if model.estimated_prices:
        flags.append(ModelFlag(name, "estimated", f"The prices of {name} are an estimate."))
    return flags


def list_policy_flags(catalogue: Catalogue, policy: RoutingPolicy) -> list[ModelFlag]:
    """Return the flags of the models that `policy` names."""
    return [flag for name in policy.named_models for flag in list_model_flags(catalogue, name)]


def list_flags_in_use(today: date | None = None) -> list[FlagUsage]:
    """Return a flag for each removed, retired, retiring or estimated model in a tier or an agent's policy."""
    catalogue = get_refreshed_router().catalogue
    agents = defaultdict(list)
    stored = AgentRouting.objects.filter(agent__deleted_at=None).select_related("agent__tenant")
    for routing in stored.defer("agent__instructions", "agent__config").order_by("tenant__name", "agent__name"):
        for name in RoutingPolicy.parse(routing.policy).named_models:
            agents[name].append(routing.agent)
    return [
        FlagUsage(flag, [tier for tier, chain in catalogue.tiers.items() if name in chain], agents[name])
        for name in sorted(set(agents).union(*catalogue.tiers.values()))
        for flag in list_model_flags(catalogue, name, today)
    ]
