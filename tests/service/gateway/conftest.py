from contextlib import closing

import httpx2
import pytest
from django.test import override_settings

from analytics.models.ledger import CallStatus, LlmCall
from kernova_site.web_server import WebServer
from routing.policies import save_policy
from tenants.audit import Actor
from tests.service.gateway.sdk_clients import CLIENT_CLASSES
from tests.waiting import wait_until

# By the protocol that each speaks.
MODELS = {"chat": "grok-4.6", "responses": "gpt-5.6-luna", "messages": "claude-sonnet-5"}


def list_settled_calls():
    """Wait for calls whose client has gone, and return the ledger."""
    wait_until(lambda: not LlmCall.objects.filter(status=CallStatus.RESERVED).exists())
    return list(LlmCall.objects.order_by("pk"))


@pytest.fixture(scope="module")
def module_server():
    with override_settings(ALLOWED_HOSTS=["localhost", "testserver"]):
        server = WebServer("127.0.0.1", 0)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def gateway_url(module_server, transactional_db, simulator, use_providers):
    use_providers("anthropic", "openai", "xai")
    yield module_server.url
    list_settled_calls()


@pytest.fixture
def route_to(agent):
    """`route_to(*model_ids)` makes those models the default agent's whole chain."""

    def save_chain(model, *fallbacks, loop=None, **policy):
        chain = {"model": model, "fallbacks": fallbacks, "use_tier_fallbacks": False} | (loop or {})
        save_policy(Actor.from_system("test"), agent, {"loop": chain, **policy})

    return save_chain


@pytest.fixture(params=CLIENT_CLASSES)
def sdk(request, gateway_url, api):
    """A client of each protocol in turn."""
    with closing(CLIENT_CLASSES[request.param](gateway_url, api.token)) as client:
        yield client


@pytest.fixture
def http(gateway_url, api):
    with httpx2.Client(base_url=gateway_url, headers={"Authorization": f"Bearer {api.token}"}, timeout=60) as client:
        yield client


def build_body(sdk, text="Hello.", **fields):
    """Return the smallest request of the protocol of `sdk`, for sending without the SDK."""
    body = {"model": "default", sdk.history_field: [{"role": "user", "content": text}], sdk.output_limit_field: 1_000}
    return body | fields


def use_protocols(*protocols):
    return pytest.mark.parametrize("sdk", protocols, indirect=True)
