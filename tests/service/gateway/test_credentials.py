"""The gateway under a tenant's own keys and allowed providers."""

import pytest

from routing.models import ProviderCredential
from runtime.simulator import Fail
from tests.service.gateway.conftest import MODELS, list_settled_calls

CHAT_PATH, CHAT_BODY = "/v1/chat/completions", {"model": "default", "messages": [{"role": "user", "content": "Hi."}]}
EMBEDDING_PATH, EMBEDDING_BODY = "/v1/embeddings", {"model": "default", "input": "Hi."}


@pytest.fixture(autouse=True)
def configure_models(gateway_url, edit_catalogue, route_to):
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))
    route_to(MODELS["responses"], MODELS["messages"])


def test_calls_and_embeddings_stay_on_the_tenants_key(http, simulator, tenant):
    key = ProviderCredential.objects.create(tenant=tenant, provider="openai", api_key="sim-openai-key-own")
    assert http.post(EMBEDDING_PATH, json=EMBEDDING_BODY).status_code == 200
    simulator.script(Fail("auth"))

    response = http.post(CHAT_PATH, json=CHAT_BODY)

    assert (response.status_code, f"refused the credential {key.pk}" in response.text) == (502, True)
    assert [request.key for request in simulator.requests] == ["sim-openai-key-own"] * 2
    assert [call.paid_by for call in list_settled_calls()] == ["tenant"] * 2


def test_a_provider_that_is_not_allowed_gets_no_call_and_no_embedding(http, simulator, tenant):
    tenant.allowed_providers = ["anthropic"]
    tenant.save()

    assert http.post(CHAT_PATH, json=CHAT_BODY).status_code == 200
    assert http.post(EMBEDDING_PATH, json=EMBEDDING_BODY).json()["error"]["code"] == "no_provider"
    assert [request.provider for request in simulator.requests] == ["anthropic"]


@pytest.mark.parametrize(("path", "body"), [(CHAT_PATH, CHAT_BODY), (EMBEDDING_PATH, EMBEDDING_BODY)])
def test_the_error_names_the_tenants_disabled_key(http, simulator, tenant, path, body):
    base_url = simulator.get_base_url("openai")
    ProviderCredential.objects.create(tenant=tenant, provider="openai", api_key="own", base_url=base_url, enabled=False)

    error = http.post(path, json=body).json()["error"]

    assert (error["code"], simulator.requests) == ("no_provider", [])
    assert "Its own key for openai is disabled." in error["message"]
