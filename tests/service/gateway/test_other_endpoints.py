"""Embeddings, token counts and the model list."""

import anthropic
import openai
import pytest

from tests.service.gateway.conftest import list_settled_calls, use_protocols

pytestmark = use_protocols("chat")


def test_embeddings_are_billed_to_the_agent_in_both_encodings(sdk, simulator, edit_catalogue, agent):
    edit_catalogue(lambda data: data.update(embedding_model="text-embedding-3-small"))

    floats = sdk.openai.embeddings.create(model="default", input=["one", "two"], encoding_format="float", dimensions=64)
    decoded = sdk.openai.embeddings.create(model="default", input="two", dimensions=64)

    calls = list_settled_calls()
    assert [(row.index, len(row.embedding)) for row in floats.data] == [(0, 64), (1, 64)]
    assert decoded.data[0].embedding == pytest.approx(floats.data[1].embedding, abs=1e-6)
    assert [(call.agent_id, call.phase) for call in calls] == [(agent.pk, "embedding")] * 2
    assert floats.usage.prompt_tokens == calls[0].input_tokens
    assert sum(call.cost_usd for call in calls) == simulator.bill


def test_embeddings_need_text_and_a_model(sdk):
    with pytest.raises(openai.BadRequestError, match=r"input\[0\]"):
        sdk.openai.embeddings.create(model="default", input=[[1, 2]])
    with pytest.raises(openai.InternalServerError, match="embedding_model"):
        sdk.openai.embeddings.create(model="default", input="one")


def test_token_counts_are_estimated_without_a_call(sdk, simulator):
    history = [{"role": "user", "content": "word " * 1_000}]

    messages_count = sdk.anthropic.messages.count_tokens(model="default", messages=history).input_tokens
    responses_count = sdk.openai.responses.input_tokens.count(model="default", input=history).input_tokens

    assert 1_000 <= messages_count == responses_count <= 1_020
    assert (simulator.requests, list_settled_calls()) == ([], [])


def test_both_sdks_list_the_tenants_own_agents(sdk, tenant, other_tenant):
    tenant.agents.create(name="support")
    other_tenant.agents.create(name="theirs")
    expected = ["default", "agent/default", "support", "agent/support"]

    assert [openai.types.Model.model_validate(model.to_dict()).id for model in sdk.openai.models.list()] == expected
    assert [
        anthropic.types.ModelInfo.model_validate(model.to_dict()).id for model in sdk.anthropic.models.list()
    ] == expected
    assert sdk.openai.models.retrieve("agent/support").id == "agent/support"
    with pytest.raises(anthropic.NotFoundError) as raised:
        sdk.anthropic.models.retrieve("theirs")
    assert raised.value.body["type"] == "error"


def test_an_unknown_path_explains_the_base_url(sdk, http):
    response = http.post("/v1/v1/messages", json={})
    assert (response.status_code, "base URL" in response.json()["error"]["message"]) == (404, True)
