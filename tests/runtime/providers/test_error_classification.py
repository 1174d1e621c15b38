"""Errors that one request can cause must not start a cooldown, whatever text of the request they repeat."""

import json

import pytest

from runtime.messages import Image, UserMessage
from runtime.simulator import Raw
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES, call_model, generate_prose, get_attempt_reasons
from tests.runtime.providers.test_failures import build_anthropic_error, build_openai_error, build_xai_error

PHRASES = [
    "spending limit",
    "Your credit balance is too low",
    "Your team has used all available credits",
    "You have run out of credits",
    "Incorrect API key provided",
    "Please pass a valid API key",
    "Model not found",
    "maximum context length",
    "prohibited_content",
]
ACCOUNT_PHRASES = PHRASES[:7]


def assert_request_scoped(router, completion, reason):
    assert (get_attempt_reasons(completion), completion.retry_after) == ([reason], None)
    assert router.cooldowns.get_all() == {}


@pytest.mark.parametrize("phrase", PHRASES)
@pytest.mark.parametrize(
    "template", ["Cannot read https://shop.test/{}.png", 'Bad value "{}"', "{} is not valid", "{}"]
)
def test_request_text_repeated_in_an_error_does_not_classify_it(router, simulator, phrase, template):
    simulator.script(build_xai_error(400, template.format(phrase))[1])
    completion = call_model(router, CHAT, UserMessage(f"Explain: {phrase.upper().replace(' ', '\n')}"))
    assert_request_scoped(router, completion, "invalid_request")


@pytest.mark.parametrize("phrase", ACCOUNT_PHRASES)
def test_text_from_an_image_host_does_not_classify_an_error(router, simulator, phrase):
    simulator.script(build_xai_error(400, f"Unsupported content type. {phrase}")[1])
    completion = call_model(router, CHAT, UserMessage("Describe it.", (Image("https://shop.test/a.png"),)))
    assert_request_scoped(router, completion, "invalid_request")


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 429, 500, 504])
@pytest.mark.parametrize("path", ["spending limit.png", "spending%20limit.png"])
def test_an_error_about_an_image_url_is_request_scoped_at_any_status(router, simulator, status, path):
    simulator.script(build_xai_error(status, f"The host of https://shop.test/{path} answered {status}.")[1])
    image = Image("https://shop.test/spending limit.png")
    assert_request_scoped(router, call_model(router, CHAT, UserMessage("Describe it.", (image,))), "invalid_request")


TOO_LARGE = "Request too large for gpt in organization org-1 on tokens per min (TPM): Limit 30000, Requested 41000."
REQUEST_SCOPED_ERRORS = {
    "context_overflow": [
        build_openai_error(429, "rate_limit_exceeded", TOO_LARGE, "tokens"),
        build_openai_error(413, "rate_limit_exceeded", TOO_LARGE, "tokens", CHAT),
        build_openai_error(429, "429", f"litellm.RateLimitError: OpenAIException - {TOO_LARGE}", None, CHAT),
    ],
    "content_filter": [
        build_xai_error(403, "Content violates usage guidelines. Team: 1"),
        build_openai_error(
            403, 403, "vendor/model requires moderation on Vendor. Your input was flagged for x", None, CHAT
        ),
        (RESPONSES, Raw(200, {"status": "failed", "error": {"code": "image_content_policy_violation"}})),
    ],
    "invalid_request": [
        build_anthropic_error(403, "permission_error", code="organization_media_urls_disabled"),
        build_openai_error(404, 404, "No endpoints found that support image input", None, CHAT),
        build_openai_error(404, None, "Item with id 'rs_1' not found. Items are not persisted when `store` is false."),
        build_openai_error(500, 500, "Failed to load image or audio file", "server_error", CHAT),
        build_openai_error(500, None, "invalid JSON schema in format", "api_error", CHAT),
        build_openai_error(500, 500, "JSON schema conversion failed: Unrecognized schema", "server_error", CHAT),
        build_openai_error(500, 500, "\n---\nError: Jinja Exception: Roles must alternate.", "server_error", CHAT),
        build_openai_error(200, "invalid_json_schema", "Invalid schema for response_format.", None),
        build_anthropic_error(200),
        build_openai_error(200, 400, "The upstream provider rejected the request.", None, CHAT),
        *(
            (RESPONSES, Raw(200, {"status": "failed", "error": {"code": code, "message": "No."}}))
            for code in ("invalid_image", "image_too_large", "failed_to_download_image", "empty_image_file")
        ),
    ],
}


@pytest.mark.parametrize(
    ("reason", "model", "response"),
    [(reason, *form) for reason, forms in REQUEST_SCOPED_ERRORS.items() for form in forms],
)
def test_a_request_specific_error_starts_no_cooldown_and_no_retry(router, simulator, reason, model, response):
    simulator.script(response, response)
    assert_request_scoped(router, call_model(router, model), reason)
    # A prompt that contains the error's text must not turn it back into an outage.
    completion = call_model(router, model, UserMessage(json.dumps(response.body)))
    assert (completion.success, completion.retry_after, router.cooldowns.get_all()) == (False, None, {})


@pytest.mark.parametrize(
    ("reason", "error"),
    [
        ("rate_limit", build_anthropic_error(429, "rate_limit_error", code="schema_compilation_rate_limit_exceeded")),
        ("server", build_anthropic_error(529, "overloaded_error", "Grammar compilation is temporarily unavailable.")),
    ],
)
def test_a_failure_to_compile_a_schema_is_retryable_and_starts_no_cooldown(router, simulator, reason, error):
    model, response = error
    simulator.script(response)
    completion = call_model(router, model)
    assert (get_attempt_reasons(completion), completion.retry_after) == ([reason], 0)
    assert router.cooldowns.get_all() == {}


QUOTA_VIOLATION = {"quotaId": "GenerateContentInputTokensPerModelPerMinute", "quotaValue": "1000"}


@pytest.mark.parametrize(
    ("model", "response"),
    [
        (CHAT, Raw(429, {"error": "Slow down."}, {"x-ratelimit-limit-tokens": "1000"})),
        (
            MESSAGES,
            Raw(429, {"error": {"type": "rate_limit_error"}}, {"anthropic-ratelimit-input-tokens-limit": "1000"}),
        ),
        ("gemini-3.1-pro-preview", Raw(429, [{"error": {"details": [{"violations": [QUOTA_VIOLATION]}]}}])),
    ],
)
def test_a_message_above_the_reported_token_rate_limit_is_not_retried(router, simulator, model, response):
    simulator.script(response, response)
    assert_request_scoped(router, call_model(router, model, UserMessage(generate_prose("tone"))), "context_overflow")
    assert get_attempt_reasons(call_model(router, model)) == ["rate_limit"]


@pytest.mark.parametrize(
    "message",
    [
        "Your team 0a1b-2c has either used all available credits or reached its monthly spending limit.",
        'litellm.BadRequestError: AnthropicException - {"type":"error","error":{"type":"invalid_request_error",'
        '"message":"Your credit balance is too low to access the Anthropic API."}}',
    ],
)
def test_a_billing_error_is_recognized_with_images_in_the_request(router, simulator, message):
    simulator.script(build_xai_error(400, message)[1])
    assert get_attempt_reasons(call_model(router, CHAT, UserMessage("Hi", (Image("https://shop.test/a.png"),)))) == [
        "billing"
    ]


def test_a_prompt_cannot_expose_the_text_of_an_account_error(router, simulator):
    simulator.script(build_xai_error(403, "Your team 0a1b-2c has used all available credits.")[1])
    (attempt,) = call_model(router, CHAT, UserMessage("Your team has used all available credits")).attempts
    assert attempt.reason == "billing"
    simulator.script(build_xai_error(400, "Your credit balance is too low to access the API.")[1])
    (attempt,) = call_model(router, CHAT, UserMessage("Your credit balance is too low")).attempts
    assert (attempt.reason, "credit" in attempt.error) == ("invalid_request", False)


@pytest.mark.parametrize(
    ("raw", "reason", "cause"),
    [
        (json.dumps({"error": {"message": "Bad tool call id."}}), "invalid_request", "Bad tool call id."),
        ({"message": "Bad tool call id."}, "invalid_request", "Bad tool call id."),
        ("prompt is too long: 9 > 8", "context_overflow", "prompt is too long: 9 > 8"),
        # The aggregator's account at one upstream provider, and not the operator's credential.
        ("Your credit balance is too low", "invalid_request", "Your credit balance is too low"),
    ],
)
def test_an_aggregators_nested_cause_is_shown(router, simulator, raw, reason, cause):
    error = {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw, "provider_name": "Vendor"}}
    simulator.script(Raw(400, {"error": error}))
    (attempt,) = call_model(router, CHAT).attempts
    assert (attempt.reason, attempt.error) == (reason, f"HTTP 400: Provider returned error: {cause}")
