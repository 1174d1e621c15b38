import logging

import pytest

from runtime.router import Router, Terms
from runtime.simulator import Disconnect, Fail, Garbage, Hang, Raw
from tests.runtime.model_calls import CHAT, MESSAGES, ONE_PER_API, RESPONSES, call_model, copy_router


@pytest.mark.parametrize("model", ONE_PER_API)
def test_no_failure_shows_the_key(router, simulator, clock, caplog, model):
    caplog.set_level(logging.INFO)
    provider = router.catalogue.models[model].provider
    key = f"sim-{provider}-key-plantedQZXJ"
    keyed_router = copy_router(router, simulator, **{f"{provider.upper()}_API_KEY": key})
    echo = {"error": {"message": f"Cannot serve {key} now."}}
    steps = [
        Fail("auth"),
        *(Raw(status, echo) for status in (200, 400, 401, 402, 403, 404, 429, 500)),
        Raw(502, f"<html>GET /v1?key={key}</html>"),
        Raw(500, {"error": {"message": "x" * 470 + f" {key}"}}),
        Raw(200, key),
        Raw(200, {"status": key, "stop_reason": None, "choices": [{"finish_reason": key}]}),
        Disconnect(),
        Garbage(),
        Hang(20),
    ]
    for step in steps:
        simulator.script(step)
        terms = Terms(deadline=clock.now() + 0.4) if isinstance(step, Hang) else None
        completion = call_model(keyed_router, model, terms=terms)
        assert completion.attempts[0].error
        visible_text = repr(
            [completion, completion.attempts[0].request_body, keyed_router.cooldowns.get_all(), keyed_router.endpoints]
        )
        for key_fragment in ("QZXJ", "planted", key[:8]):
            assert key_fragment not in visible_text + caplog.text
        keyed_router.reset_cooldown(model)
    assert [request.key for request in simulator.requests] == [key] * len(steps)


def test_an_sdks_own_variables_reach_only_its_own_provider(catalogue, simulator, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: openai-private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: anthropic-private")
    relay = catalogue.providers["anthropic"].model_copy(update={"name": "relay"})
    relayed = catalogue.models[MESSAGES].model_copy(
        update={"id": "relayed", "provider": "relay", "provider_model": MESSAGES}
    )
    catalogue = catalogue.model_copy(update={"providers": catalogue.providers | {"relay": relay}})
    environ = {
        "RELAY_API_KEY": simulator.get_api_key("anthropic"),
        "RELAY_BASE_URL": simulator.get_base_url("anthropic"),
    }
    router = Router(catalogue.with_models([relayed]), simulator.environ() | environ)

    def get_private_headers(model):
        assert call_model(router, model).success
        return {value for value in simulator.requests[-1].headers.values() if "private" in value}

    assert get_private_headers(RESPONSES) == {"org-private", "project-private", "openai-private"}
    assert get_private_headers(MESSAGES) == {"anthropic-private"}
    assert get_private_headers(CHAT) == get_private_headers("relayed") == set()


def test_an_ambient_authorization_never_replaces_another_providers_key(router, simulator, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private")
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    keyless = copy_router(router, simulator, OLLAMA_API_KEY="")
    assert call_model(keyless, CHAT).success
    assert call_model(keyless, "llama3.1").success
    assert [request.key for request in simulator.requests] == [simulator.get_api_key("xai"), "none"]


@pytest.mark.parametrize("model", [CHAT, MESSAGES])
def test_a_redirect_is_not_followed(router, simulator, model):
    simulator.script(Raw(307, "", {"Location": simulator.get_base_url("moonshot") + "/chat/completions"}))
    assert call_model(router, model).attempts[0].reason == "server"
    assert len(simulator.requests) == 1
