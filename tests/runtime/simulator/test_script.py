import anthropic
import openai
import pytest

from runtime.simulator import DEFAULT_TEXT, PROVIDERS, Disconnect, Fail, Garbage, Hang, Raw, Trickle
from tests.runtime.simulator.clients import STATUS_ERRORS, build_user_message
from tests.waiting import wait_until

STATUSES = {  # OpenAI, Anthropic, xAI, Kimi, Gemini, Ollama
    "rate_limit": [429, 429, 429, 429, 429, 429],
    "billing": [429, 400, 403, 429, 429, 402],
    "auth": [401, 401, 400, 401, 400, 401],
    "forbidden": [403, 403, 403, 403, 403, 403],
    "model_not_found": [404, 404, 400, 404, 404, 404],
    "context_overflow": [400, 400, 400, 400, 400, 400],
    "overloaded": [503, 529, 503, 429, 503, 503],
    "invalid_request": [400, 400, 400, 400, 400, 400],
}


def get_reply_text(api, provider, **options):
    return api.send_chat(provider, **options).choices[0].message.content


def get_error(api, provider):
    with pytest.raises(STATUS_ERRORS) as caught:
        api.send_request(provider)
    return caught.value


def test_steps_go_in_order_to_the_requests_that_match(simulator, api):
    simulator.script("For Kimi", provider="moonshot")
    simulator.script("For 4.3", model="grok-4.3")
    simulator.script("First", "Second")
    assert [get_reply_text(api, "xai") for _ in range(3)] == ["First", "Second", DEFAULT_TEXT]
    assert [get_reply_text(api, "xai", model="grok-4.3"), get_reply_text(api, "moonshot")] == ["For 4.3", "For Kimi"]


def test_a_rejected_request_uses_no_step(simulator, api):
    simulator.script("Kept")
    with pytest.raises(openai.BadRequestError):
        api.send_chat("openai", unheard_of=1)
    assert simulator.unused_steps == ["Kept"]
    assert simulator.rejections[0].error == "Unknown parameter: 'unheard_of'."


def test_the_responder_sees_the_conversation(simulator, api):
    simulator.responder = lambda conversation: f"{conversation.model} heard {conversation.last_user_text}"
    assert get_reply_text(api, "xai", messages=[build_user_message("你好")]) == "grok-4.6 heard 你好"


def test_a_broken_responder_is_a_server_error_that_names_the_cause(simulator, api):
    simulator.responder = lambda conversation: conversation.results[0]
    with pytest.raises(openai.InternalServerError, match="IndexError"):
        api.send_responses()


@pytest.mark.parametrize("kind", STATUSES)
def test_a_scripted_failure_has_each_providers_status_and_costs_nothing(simulator, api, kind):
    simulator.responder = lambda _: Fail(kind)
    assert [get_error(api, provider).status_code for provider in PROVIDERS] == STATUSES[kind]
    assert (simulator.rejections, simulator.bill) == ([], 0)


def test_errors_come_in_each_providers_envelope(simulator, api):
    simulator.responder = lambda _: Fail("rate_limit", retry_after=12)
    errors = {provider: get_error(api, provider) for provider in PROVIDERS}
    assert (errors["openai"].code, errors["openai"].response.headers["retry-after"]) == ("rate_limit_exceeded", "12")
    assert isinstance(errors["anthropic"], anthropic.RateLimitError)
    assert errors["anthropic"].body["error"]["type"] == "rate_limit_error"
    assert isinstance(errors["xai"].body, str)
    assert (errors["moonshot"].type, errors["moonshot"].code) == ("rate_limit_reached_error", None)
    assert errors["gemini"].body[0]["error"]["details"][0]["retryDelay"] == "12s"
    assert "retry-after" not in errors["gemini"].response.headers


def test_anthropic_and_gemini_filter_content_with_a_200(simulator, api):
    simulator.responder = lambda _: Fail("content_filter")
    assert api.send_messages().stop_reason == "refusal"
    assert api.send_chat("gemini").choices[0].finish_reason.startswith("content_filter")
    assert get_error(api, "openai").code == "content_policy_violation"


def test_a_misspelt_failure_or_provider_is_refused_at_once(simulator):
    with pytest.raises(ValueError, match="rate_limit"):
        Fail("ratelimit")
    with pytest.raises(ValueError, match="moonshot"):
        simulator.script("Hi", provider="kimi")


def test_a_call_that_times_out_is_billed(simulator, api):
    simulator.script(Hang(60))
    with pytest.raises(openai.APITimeoutError):
        api.send_responses(timeout=0.3)
    wait_until(lambda: simulator.bill)
    api.send_responses()
    assert simulator.bill == 2 * simulator.requests[1].cost > 0


def test_disconnect_garbage_and_raw_steps_send_their_faulty_responses(simulator, api):
    simulator.script(Disconnect(), Garbage(), Raw(418, {"error": {"message": "Teapot"}}, {"X-Kind": "tea"}))
    with pytest.raises(openai.APIConnectionError):
        api.send_chat("openai")
    assert api.send_chat("openai").startswith("<html>")
    error = get_error(api, "openai")
    assert (error.status_code, error.body, error.response.headers["x-kind"]) == (418, {"message": "Teapot"}, "tea")
    assert [bool(exchange.cost) for exchange in simulator.requests] == [True, False, False]


def test_a_trickle_step_sends_the_whole_body_in_chunks(simulator, api):
    simulator.script(Trickle(0.3))
    with api.sdk["openai"].responses.with_streaming_response.create(model="gpt-4o", input="Hi") as response:
        chunks = list(response.iter_bytes())
    assert len(chunks) > 1
    assert DEFAULT_TEXT.encode() in b"".join(chunks)
