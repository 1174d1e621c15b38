"""The current status of each model, and a preview of the chains that a policy would produce."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from routing.flags import ModelFlag, list_model_flags
from runtime.billing.attempts import ModelAttempt, SkipReason
from runtime.catalogue import Model
from runtime.fallback.cooldowns import Cooldown, CooldownScope, find_longest_cooldown
from runtime.policy import PHASES, Chain, Phase, RoutingPolicy, get_tier
from runtime.router import Router

PHASE_TITLES = {"loop": "Task execution", "synthesis": "Final synthesis"}
_SKIP_LABELS: dict[str | None, str] = {
    SkipReason.PROVIDER_NOT_ALLOWED: "Provider not allowed",
    SkipReason.OWN_KEY_REQUIRED: "Needs the organisation's key",
}


@dataclass(frozen=True)
class ModelStatus:
    id: str
    # None if the model is no longer in the catalogue.
    model: Model | None
    state: Literal["ready", "cooling", "not_configured", "unavailable"]
    detail: str
    flags: list[ModelFlag]
    uses_tenant_key: bool = False


@dataclass(frozen=True)
class ChainEntry:
    status: ModelStatus
    origin: str
    # The effort that would be requested from this model, which may be lower than the policy's.
    effort: str | None


@dataclass(frozen=True)
class PhasePreview:
    phase: Phase
    title: str
    is_enabled: bool
    entries: list[ChainEntry]

    @property
    def first_ready(self) -> ChainEntry | None:
        return next((entry for entry in self.entries if entry.status.state == "ready"), None)


@dataclass(frozen=True)
class PolicyPreview:
    policy: RoutingPolicy
    phases: list[PhasePreview]
    budget_usd: Decimal
    premium: bool


def get_model_status(
    router: Router, cooldowns: Mapping[CooldownScope, Cooldown], name: str, chain: Chain, tenant: str = ""
) -> ModelStatus:
    """Return the status of the model `name` within `chain`. It is cooling only if all of its keys are."""
    candidates, now = router.list_candidates(name, chain.models), router.clock.now()
    model, flags = router.catalogue.models.get(name), list_model_flags(router.catalogue, name)
    if isinstance(candidates, ModelAttempt):
        if candidates.reason is SkipReason.NOT_CONFIGURED:
            return ModelStatus(name, model, "not_configured", f"Needs {candidates.error}", flags)
        return ModelStatus(name, model, "unavailable", _SKIP_LABELS.get(candidates.reason, "Skipped"), flags)
    active_cooldowns = []
    for candidate in candidates:
        if not (cooldown := find_longest_cooldown(cooldowns, candidate.build_scope(chain, tenant), now)):
            return ModelStatus(name, model, "ready", "Ready", flags, uses_tenant_key=bool(candidate.tenant_key_id))
        active_cooldowns.append(cooldown)
    cooldown = min(active_cooldowns, key=lambda entry: entry.until)
    duration = "until reset" if cooldown.until == math.inf else f"for {math.ceil(cooldown.until - now)} s"
    detail = f"Cooling {duration}: {cooldown.reason.replace('_', ' ')}"
    return ModelStatus(name, model, "cooling", detail, flags, uses_tenant_key=bool(candidates[0].tenant_key_id))


def list_model_statuses(router: Router) -> list[ModelStatus]:
    """Return the status of every chat model in the catalogue."""
    cooldowns = router.cooldowns.get_all()
    models = sorted(router.catalogue.models.values(), key=lambda model: (model.provider, model.id))
    return [
        get_model_status(router, cooldowns, model.id, Chain((model.id,))) for model in models if model.kind == "chat"
    ]


def build_policy_preview(router: Router, policy: RoutingPolicy, role: str, tenant: str) -> PolicyPreview:
    catalogue, cooldowns = router.catalogue, router.cooldowns.get_all()
    chains = {phase: policy.build_chain(catalogue, phase, role) for phase in PHASES}

    def build_entry(phase: Phase, name: str) -> ChainEntry:
        phase_policy, status = (
            policy.get_phase_policy(phase),
            get_model_status(router, cooldowns, name, chains[phase], tenant),
        )
        origin = "fallback" if name in phase_policy.fallbacks else f"{get_tier(catalogue, phase, role)} tier"
        effort = status.model.select_effort(phase_policy.reasoning_effort) if status.model else None
        return ChainEntry(status, "selected" if name == phase_policy.model else origin, effort)

    phases = [
        PhasePreview(
            phase,
            PHASE_TITLES[phase],
            is_enabled=phase == "loop" or policy.should_synthesize(catalogue, role),
            entries=[build_entry(phase, name) for name in chains[phase].models],
        )
        for phase in PHASES
    ]
    return PolicyPreview(policy, phases, policy.get_budget_usd(catalogue), policy.is_premium(catalogue))
