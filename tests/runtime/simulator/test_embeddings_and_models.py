import math

import openai
import pytest

from runtime.simulator import Fail, Model, Simulator
from tests.runtime.simulator.clients import Clients, generate_text


def embed_texts(api, texts, **options):
    reply = api.sdk["openai"].embeddings.create(model="text-embedding-3-small", input=texts, **options)
    return [item.embedding for item in reply.data]


def test_texts_that_share_words_are_closer(simulator, api):
    query, near, far = embed_texts(api, ["red running shoes", "Shoes for running", "quarterly tax report"])
    assert (len(query), math.hypot(*query)) == (1536, pytest.approx(1))
    assert math.dist(query, near) < math.dist(query, far)
    assert simulator.bill == simulator.requests[0].cost > 0


def test_floats_and_base64_hold_the_same_vector(api):
    (floats,) = embed_texts(api, "red shoes", dimensions=64, encoding_format="float")
    assert embed_texts(api, "red shoes", dimensions=64) == [pytest.approx(floats)]


@pytest.mark.parametrize("texts", [[], ["a", ""], ["a"] * 2049, [generate_text(8200)], [generate_text(8000)] * 38])
def test_embedding_limits_are_enforced(api, texts):
    with pytest.raises(openai.BadRequestError):
        embed_texts(api, texts)


def test_embeddings_have_a_script_of_their_own(simulator, api):
    simulator.script("For a generation")
    simulator.script_embeddings(Fail("rate_limit"))
    with pytest.raises(openai.RateLimitError):
        embed_texts(api, "shoes")
    assert embed_texts(api, "shoes")
    assert simulator.unused_steps == ["For a generation"]


def test_model_lists_hold_each_providers_own_models(api):
    assert api.sdk["openai"].models.retrieve("gpt-4o").shutdown_date == "2027-01-14"
    assert [model.id for model in api.sdk["xai"].models.list()] == ["grok-4.3", "grok-4.6", "grok-4.7"]
    assert [model.id for model in api.sdk["gemini"].models.list()] == [
        f"models/gemini-{name}" for name in ("3.1-pro-preview", "4-carbon", "4-neon", "4-hydrogen")
    ]


def test_anthropics_list_is_paginated_and_shows_added_models():
    added = [Model(f"claude-test-{n}", "anthropic", retires="2027-06-01") for n in range(20)]
    with Simulator(models=added) as simulator, Clients(simulator) as api:
        listed = list(api.sdk["anthropic"].models.list())
        assert len(simulator.requests) == 2
    assert [model.id for model in listed[-20:]] == [model.id for model in added]
    assert (listed[0].lifecycle, listed[-1].lifecycle, listed[-1].retires_at.month) == ("active", "deprecated", 6)
