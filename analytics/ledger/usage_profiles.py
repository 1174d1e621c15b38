"""Builds a usage profile from a tenant's recent calls, to estimate usage that a provider did not report."""

import logging
from datetime import timedelta
from statistics import fmean

from django.db import Error

from analytics.models.ledger import CallStatus, LlmCall
from runtime.billing.attempts import CostSource
from runtime.billing.cost_estimates import UsageProfile

logger = logging.getLogger(__name__)

# Bounds the query, however many calls the tenant has made.
_MAX_CALLS_SEARCHED = 500
_SAMPLE_SIZE = 20


def read_usage_profile(call_id: int, shared_cache_seconds: int) -> UsageProfile:
    """Return a profile of the successful calls of the same agent, model and phase that preceded `call_id`."""
    try:
        call = LlmCall.objects.get(pk=call_id)
        earlier = LlmCall.objects.filter(tenant=call.tenant_id, created_at__lt=call.created_at).order_by("-created_at")
        similar = LlmCall.objects.filter(pk__in=list(earlier.values_list("pk", flat=True)[:_MAX_CALLS_SEARCHED]))
        similar = similar.filter(agent=call.agent_id, model=call.model, phase=call.phase, status=CallStatus.SUCCEEDED)
        sample = list(similar.filter(cache_metrics__isnull=False).order_by("-created_at")[:_SAMPLE_SIZE])
    except Error as error:
        # Raising would leave the call unsettled. Settlement itself retries during an outage.
        logger.warning("Call %s is estimated without earlier calls: %s.", call_id, type(error).__name__)
        return UsageProfile()
    cached_since = call.created_at - timedelta(seconds=shared_cache_seconds)
    is_prefix_cached = any(
        ((call.task_id and earlier_call.task_id == call.task_id) or earlier_call.created_at >= cached_since)
        and _has_same_prefix(earlier_call, call)
        for earlier_call in sample
    )
    reported = [
        earlier_call
        for earlier_call in sample
        if earlier_call.billing == CostSource.REPORTED and earlier_call.input_tokens
    ]
    if not reported:
        return UsageProfile(is_prefix_cached=is_prefix_cached)
    return UsageProfile(
        token_ratio=fmean(
            earlier_call.input_tokens / (earlier_call.cache_metrics or {})["input_tokens"] for earlier_call in reported
        ),
        output_tokens=round(fmean(earlier_call.output_tokens for earlier_call in reported)),
        is_prefix_cached=is_prefix_cached,
    )


def _has_same_prefix(first: LlmCall, second: LlmCall) -> bool:
    first_metrics, second_metrics = first.cache_metrics or {}, second.cache_metrics or {}
    return all(first_metrics.get(key) == second_metrics.get(key) for key in ("tools", "layers"))
