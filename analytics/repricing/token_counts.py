"""Calibrates each provider's token counts against Kernova's local counts, from reported usage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import log
from typing import Any, NamedTuple, Self

from django.db.models import Subquery

from analytics.models import LlmCall
from analytics.models.ledger import CallStatus
from runtime.billing.attempts import CostSource

# The ledger has no index by provider, so the search for an unused provider needs a limit.
MAX_CALLS_SEARCHED = 20_000
_MAX_SAMPLES = 100
# Ordered by distance from 1, so that the weight nearest to 1 wins a tie.
_TOOL_WEIGHTS = sorted((step / 50 for step in range(15, 76)), key=lambda weight: abs(weight - 1))


class TokenSample(NamedTuple):
    reported_tokens: int
    # Local counts of the whole request and of its tool set.
    local_tokens: int
    tool_tokens: int

    @classmethod
    def from_metrics(cls, reported: int, metrics: Any) -> Self:
        return cls(reported, metrics["input_tokens"], (metrics["tools"] or {}).get("tokens", 0))

    def get_weighted_count(self, tool_weight: float) -> float:
        return self.local_tokens + self.tool_tokens * (tool_weight - 1)


@dataclass(frozen=True)
class TokenCalibration:
    # The local count of a tool set includes a budget margin. Uncorrected, the margin would appear as a difference
    # between providers whenever one has received more tools than another.
    tool_weight: float
    ratios: Mapping[str, float]

    @classmethod
    def from_calls(cls, calls: Iterable[LlmCall], providers: Iterable[str]) -> Self:
        """Calibrate from `calls`. For `providers` with no sample among them, use any agent's latest calls."""
        samples: dict[str, list[TokenSample]] = defaultdict(list)
        for call in calls:
            if call.billing == CostSource.REPORTED and call.input_tokens and call.cache_metrics:
                samples[call.provider].append(TokenSample.from_metrics(call.input_tokens, call.cache_metrics))
        for provider in set(providers) - samples.keys():
            samples[provider] = _load_latest_samples(provider)
        recent_samples = {
            provider: provider_samples[-_MAX_SAMPLES:]
            for provider, provider_samples in samples.items()
            if provider_samples
        }
        weight = min(
            _TOOL_WEIGHTS,
            key=lambda candidate: round(
                sum(
                    _compute_squared_log_error(provider_samples, candidate)
                    for provider_samples in recent_samples.values()
                ),
                9,
            ),
        )
        return cls(
            weight,
            {
                provider: _compute_ratio(provider_samples, weight)
                for provider, provider_samples in recent_samples.items()
            },
        )

    def get_conversion_ratio(self, source: str, target: str) -> float:
        """Return the number of `target` tokens per `source` token, or 1 unless both providers are calibrated."""
        return self.ratios[target] / self.ratios[source] if {source, target} <= self.ratios.keys() else 1

    def get_input_tokens(self, call: LlmCall) -> int:
        """Return the input tokens of `call` as its provider counts them. Unreported usage is re-estimated, because the
        ledger's value includes the budget margin.
        """
        if call.billing == CostSource.REPORTED:
            return call.input_tokens
        return round(
            TokenSample.from_metrics(0, call.cache_metrics).get_weighted_count(self.tool_weight)
            * self.ratios.get(call.provider, 1)
        )


def _load_latest_samples(provider: str) -> list[TokenSample]:
    newest = Subquery(LlmCall.objects.order_by("-pk").values("pk")[:1])
    calls = LlmCall.objects.filter(
        pk__gt=newest - MAX_CALLS_SEARCHED,
        provider=provider,
        status=CallStatus.SUCCEEDED,
        billing=CostSource.REPORTED,
        input_tokens__gt=0,
        cache_metrics__isnull=False,
    )
    return [
        TokenSample.from_metrics(*row)
        for row in calls.order_by("-pk").values_list("input_tokens", "cache_metrics")[:_MAX_SAMPLES]
    ]


def _compute_ratio(samples: list[TokenSample], tool_weight: float) -> float:
    return sum(sample.reported_tokens for sample in samples) / sum(
        sample.get_weighted_count(tool_weight) for sample in samples
    )


def _compute_squared_log_error(samples: list[TokenSample], tool_weight: float) -> float:
    ratio = _compute_ratio(samples, tool_weight)
    return sum(log(sample.reported_tokens / sample.get_weighted_count(tool_weight) / ratio) ** 2 for sample in samples)
