import time
from email.utils import formatdate
from typing import get_args

import pytest

from runtime.simulator import Fail, Raw
from runtime.simulator.steps import FailureKind
from tests.runtime.model_calls import CHAT, MESSAGES, ONE_PER_PROVIDER, RESPONSES, call_model, get_attempt_reasons

INVALID_REQUEST_TYPE = "invalid_request_error"


def build_openai_error(status, code=None, message="No.", type=INVALID_REQUEST_TYPE, model=RESPONSES):
    return model, Raw(status, {"error": {"message": message, "type": type, "code": code, "param": None}})


def build_anthropic_error(status, type=INVALID_REQUEST_TYPE, message="No.", code=None):
    details = {"details": {"error_code": code}} if code else {}
    return MESSAGES, Raw(status, {"type": "error", "error": {"type": type, "message": message, **details}})


def build_xai_error(status, message):
    return CHAT, Raw(status, {"code": "invalid-argument", "error": message})


def build_kimi_error(status, type=INVALID_REQUEST_TYPE, message="No."):
    return "kimi-k3", Raw(status, {"error": {"message": message, "type": type}})


def build_gemini_error(status, message, quota=None):
    details = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]}]
    error = {"code": status, "message": message, "details": details if quota else []}
    return "gemini-3.1-pro-preview", Raw(status, {"error": error})


def build_local_error(status, type, message):
    return build_openai_error(status, status, message, type, "llama3.1")


def build_flat_error(status, type, message):
    return "llama3.1", Raw(status, {"object": "error", "message": message, "type": type, "code": status})


QUOTA = "You exceeded your current quota, please check your plan and billing details."
# Besides the usual form of each failure at each provider, which the simulator knows.
OTHER_FORMS = {
    "rate_limit": [
        build_openai_error(429, "slow_down"),
        build_anthropic_error(429, "rate_limit_error", code="ramp_limit_exceeded"),
        build_gemini_error(429, QUOTA, "GenerateRequestsPerMinutePerProjectPerModel"),
    ],
    "billing": [
        build_openai_error(429, None, type="insufficient_quota"),
        build_openai_error(429, "insufficient_quota", QUOTA),
        build_openai_error(429, "organization_usage_limit_exceeded"),
        *(build_openai_error(429, f"{scope}_spend_limit_exceeded") for scope in ("organization", "project", "api_key")),
        build_anthropic_error(402, "billing_error"),
        build_anthropic_error(429, "rate_limit_error", code="enforced_spend_limit_reached"),
        build_anthropic_error(429, "rate_limit_error", code="contract_spend_limit_reached"),
        build_anthropic_error(400, message="You have reached your specified API usage limits."),
        build_anthropic_error(
            400, message="You've reached your specified workspace API usage limits. They're reset monthly."
        ),
        build_xai_error(429, "Your team has reached its monthly spending limit."),
        build_xai_error(403, "You have run out of credits."),
        build_kimi_error(403, "exceeded_current_quota_error"),
        build_gemini_error(402, "Your prepayment credits are depleted."),
        build_gemini_error(429, QUOTA, "GenerateRequestsPerDayPerProjectPerModel"),
    ],
    "auth": [
        build_anthropic_error(400, code="organization_on_hold"),
        build_kimi_error(401, "incorrect_api_key_error"),
        build_gemini_error(400, "API key not valid. Please pass a valid API key."),
    ],
    "forbidden": [build_openai_error(403, "unsupported_country_region_territory")],
    "model_not_found": [
        build_openai_error(400, "model_not_found"),
        build_xai_error(404, "The model grok-9 does not exist."),
        build_flat_error(404, "NotFoundError", "The model `x` does not exist."),
    ],
    "context_overflow": [
        build_openai_error(400, None, "This model's maximum context length is 128000 tokens."),
        build_openai_error(400, None, "Your input exceeds the context window of this model."),
        build_anthropic_error(400, message="input length and `max_tokens` exceed context limit"),
        build_anthropic_error(413, "request_too_large"),
        build_kimi_error(400, message="Input token length too long"),
        build_local_error(400, "exceed_context_size_error", "No."),
        build_local_error(400, INVALID_REQUEST_TYPE, "the request exceeds the available context size"),
        build_flat_error(400, "BadRequestError", "This model's maximum context length is 4096 tokens."),
    ],
    "server": [
        build_anthropic_error(500, "api_error"),
        build_anthropic_error(200, "overloaded_error"),
        build_local_error(503, "unavailable_error", "Loading model"),
        (CHAT, Raw(502, "<html>Bad gateway</html>")),
        (CHAT, Raw(404, "<html>Not found</html>")),
        (CHAT, Raw(500, b"\xff\x00")),
        (CHAT, Raw(500, [])),
        (CHAT, Raw(500, {"error": {"message": {"a": 1}, "code": [], "details": 7}})),
    ],
    "timeout": [build_anthropic_error(504, "timeout_error")],
    "content_filter": [
        (RESPONSES, Raw(200, {"status": "failed", "error": {"code": code, "message": "No."}}))
        for code in ("invalid_prompt", "bio_policy", "misalignment_policy_violation")
    ],
    "invalid_request": [
        build_openai_error(400, "string_above_max_length", "Invalid 'prompt_cache_key': string too long."),
        build_openai_error(
            400, None, "Invalid schema for function 'pay': 'the spending limit' is not of type 'object'."
        ),
        build_local_error(400, "api_error", "llama3 does not support tools"),
    ],
}


@pytest.mark.parametrize("kind", get_args(FailureKind))
@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_each_providers_usual_failures_are_classified(router, simulator, model, kind):
    simulator.script(Fail(kind))
    assert get_attempt_reasons(call_model(router, model)) == ["server" if kind == "overloaded" else kind]


@pytest.mark.parametrize(
    ("reason", "model", "response"), [(reason, *form) for reason, forms in OTHER_FORMS.items() for form in forms]
)
def test_the_other_forms_are_classified_by_body_before_status(router, simulator, reason, model, response):
    simulator.script(response)
    assert get_attempt_reasons(call_model(router, model)) == [reason]


@pytest.mark.parametrize("model", ONE_PER_PROVIDER)
def test_each_providers_retry_hint_is_read(router, simulator, model):
    simulator.script(Fail("rate_limit", retry_after=12))
    assert call_model(router, model).retry_after == 12


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "9"}, 1.5),
        ({"Retry-After": "0.25"}, 0.25),
        ({"Retry-After": "9" * 400}, 86_400),
        *(({"Retry-After": text}, 0) for text in ("soon", "-5", "nan", formatdate(0), "1 Jan 99999 00:00:00 GMT")),
    ],
)
def test_a_retry_header_is_read_within_bounds(router, simulator, headers, seconds):
    simulator.script(Raw(429, {}, headers))
    assert call_model(router, CHAT).retry_after == seconds


def test_a_retry_header_may_be_a_date(router, simulator):
    simulator.script(Raw(429, {}, {"Retry-After": formatdate(time.time() + 3_600, usegmt=True)}))
    assert call_model(router, CHAT).retry_after == pytest.approx(3_600, abs=60)
