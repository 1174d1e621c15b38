"""Azure OpenAI and Amazon Bedrock at the wire, configured as the manual shows."""

import re
from decimal import Decimal
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
from openai.providers import bedrock

from runtime.catalogue import CatalogueError, load_catalogue
from runtime.messages import Image, UserMessage
from runtime.providers.listing import list_models
from runtime.router import Router
from runtime.simulator import Call, Say
from tests.runtime.model_calls import GOAL, TOOLS, build_round_messages, call_model, generate_prose, get_attempt_reasons

MANUAL = (Path(__file__).parents[3] / "docs" / "clouds.md").read_text()
AZURE_FILE, BEDROCK_FILE = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
CLOUDS = ("azure", "bedrock-claude", "bedrock-openai")
KEY_HEADERS = ("authorization", "api-key", "x-api-key")


@pytest.fixture
def build_router(simulator, tmp_path, clock):
    def build(text, **variables):
        (tmp_path / "models.yaml").write_text(text)
        environ = simulator.environ(*CLOUDS, "anthropic") | variables
        return Router(load_catalogue(tmp_path / "models.yaml"), environ, clock=clock)

    return build


def describe_route(exchange):
    key_headers = {name: exchange.headers[name] for name in KEY_HEADERS if name in exchange.headers}
    return exchange.path, exchange.query, exchange.model, key_headers, exchange.headers.get("anthropic-version")


@pytest.mark.parametrize("model_id", ["azure-terra", "bedrock-sonnet", "bedrock-terra"])
def test_a_tool_loop_hits_the_cache_and_costs_what_the_cloud_bills(build_router, simulator, model_id):
    router = build_router(AZURE_FILE if "azure" in model_id else BEDROCK_FILE)
    settings = {"tools": TOOLS, "layers": (generate_prose("kettles"),), "cache": "full"}
    simulator.script(Call("product_get", {"id": 7}))

    first = call_model(router, model_id, **settings)
    second = call_model(router, model_id, GOAL, *build_round_messages(first), **settings)

    assert second.reply.usage.cache_read > 0
    assert first.attempts[0].cost + second.attempts[0].cost == simulator.bill
    assert second.attempts[0].provider == simulator.requests[-1].cloud


def test_azure_gets_the_request_of_the_sdks_client(build_router, simulator):
    key, base_url = simulator.get_api_key("azure-dated"), simulator.get_base_url("azure-dated")
    with openai.AzureOpenAI(azure_endpoint=f"{simulator.url}/azure", api_version="2025-04-01", api_key=key) as client:
        client.responses.create(model="deployment-gpt-6-luna", input="Hello.")

    router = build_router(AZURE_FILE, AZURE_API_KEY=key, AZURE_BASE_URL=f"{base_url}?api-version=2025-04-01")

    assert call_model(router, "azure-luna").success
    assert describe_route(simulator.requests[1]) == describe_route(simulator.requests[0])


def test_bedrock_gets_the_requests_of_the_sdks_clients(build_router, simulator, monkeypatch):
    def get_settings(cloud):
        return {"api_key": simulator.get_api_key(cloud), "base_url": simulator.get_base_url(cloud)}

    with anthropic.AnthropicBedrockMantle(aws_region="us-east-1", **get_settings("bedrock-claude")) as client:
        messages = [{"role": "user", "content": "Hello."}]
        client.messages.create(model="anthropic.claude-haiku-5-5", max_tokens=100, messages=messages)
    with openai.OpenAI(provider=bedrock(region="us-east-1", **get_settings("bedrock-openai"))) as client:
        client.responses.create(model="openai.gpt-5.6-terra", input="Hello.")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "direct-token")
    monkeypatch.setenv("OPENAI_ORG_ID", "direct-organisation")

    router = build_router(BEDROCK_FILE)

    assert all(call_model(router, model_id).success for model_id in ("bedrock-haiku", "bedrock-terra"))
    routes = list(map(describe_route, simulator.requests))
    assert routes[2:] == routes[:2]
    assert "direct-" not in str([exchange.headers for exchange in simulator.requests])


def test_a_provider_named_openai_sends_the_key_once_with_a_preset(build_router, simulator):
    text = "extends: shipped\nproviders: {openai: {preset: azure-openai}}\n"
    text += "models: {gpt-6-luna: {provider_model: deployment-gpt-6-luna}}"
    base_url = f"{simulator.get_base_url('azure')}?api-version=preview"

    assert call_model(
        build_router(text, OPENAI_API_KEY="sim-azure-key", OPENAI_BASE_URL=base_url), "gpt-6-luna"
    ).success
    path, query, _, key_headers, _ = describe_route(simulator.requests[0])
    assert (path, query) == ("/azure/openai/v1/responses", {"api-version": "preview"})
    assert key_headers == {"api-key": "sim-azure-key"}


@pytest.mark.parametrize(("name", "preset"), [("openai", "azure-openai"), ("anthropic", "bedrock-claude")])
def test_a_preset_replaces_the_shipped_address_and_limits(build_router, name, preset):
    text = f"extends: shipped\nproviders: {{{name}: {{preset: {preset}}}, cloud: {{preset: {preset}}}}}"

    router = build_router(text, **{f"{name.upper()}_API_KEY": "cloud-key", f"{name.upper()}_BASE_URL": ""})

    assert name not in router.endpoints
    providers = router.catalogue.providers
    assert providers[name].model_dump(exclude={"name"}) == providers["cloud"].model_dump(exclude={"name"})


def test_like_replaces_a_shipped_model_with_the_same_id(build_router):
    added = "  gpt-6-luna: {provider: bedrock-openai, like: gpt-5.6-terra}\n"

    models = build_router(BEDROCK_FILE.replace("tiers:", f"{added}tiers:")).catalogue.models

    assert models["gpt-6-luna"].model_dump(exclude={"id"}) == models["bedrock-terra"].model_dump(exclude={"id"})


@pytest.mark.parametrize(
    "headers",
    [
        {"x-api-key": "sim-azure-key"},
        {"api-key": "Bearer sim-azure-key"},
        {"authorization": "sim-azure-key"},
        {"api-key": "sim-openai-key"},
        {"api-key": "sim-azure-key", "authorization": "Bearer sim-azure-key"},
    ],
)
def test_the_simulator_rejects_a_key_that_is_duplicated_or_in_a_wrong_form(simulator, headers):
    body = {"model": "deployment-gpt-6-luna", "input": "Hello."}

    assert httpx2.post(f"{simulator.get_base_url('azure')}/responses", json=body, headers=headers).status_code == 401
    simulator.reset()


@pytest.mark.parametrize("url", ["https://example.com/kettle.png", "data:image/png;base64," + "A" * 5_300_000], ids=len)
def test_an_image_that_bedrock_rejects_goes_to_the_next_model(build_router, simulator, url):
    router, chain = build_router(BEDROCK_FILE), ["bedrock-haiku", "claude-haiku-5-5"]

    assert get_attempt_reasons(call_model(router, chain, UserMessage("Look.", (Image(url),)))) == ["no_images", None]
    assert call_model(router, chain[0], UserMessage("Look.", (Image("data:image/png;base64,AAAA"),))).success
    assert [exchange.cloud for exchange in simulator.requests] == ["", "bedrock-claude"]


def test_no_model_list_is_requested(build_router, simulator):
    assert (list_models(build_router(AZURE_FILE).endpoints["azure"]), simulator.requests) == ([], [])


def test_a_deployment_keeps_its_own_prices_whichever_model_the_reply_names(build_router, simulator):
    added = "  same-name: {provider: azure, like: gpt-6-luna}\n"
    added += "  own: {provider: azure, like: gpt-6-luna, provider_model: deployment-gpt-6-luna,\n"
    added += "        usd_per_million_tokens: {input: 3, output: 7}}\n"
    router = build_router(AZURE_FILE.replace("tiers:", f"{added}tiers:"))
    simulator.script(Say("Hello.", served_model="gpt-6-luna"))

    rates = call_model(router, "own").attempts[0].rates

    assert (rates.input, rates.cache_read, rates.output) == (3, 3, 7)


def test_a_deployment_that_runs_another_listed_model_is_priced_as_that_model(build_router, simulator):
    router = build_router(AZURE_FILE)
    simulator.script(Say("Hello.", served_model="gpt-5.6-terra"))

    assert call_model(router, "azure-luna").attempts[0].rates == router.catalogue.models["azure-terra"].get_rates()


def test_inherited_prices_follow_an_override_of_the_original(build_router):
    text = BEDROCK_FILE.replace("tiers:", "  gpt-5.6-terra: {usd_per_million_tokens: {input: 3}}\ntiers:")

    model = build_router(text).catalogue.models["bedrock-terra"]

    assert (model.get_rates().input, model.get_rates(300_000).input) == (Decimal("3.3"), Decimal("6.6"))


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ("preset: bedrock-claude", "preset: aws", "providers.bedrock-claude.preset: no preset is named 'aws'; choose"),
        ("like: gpt-5.6-terra", "like: gpt-9", "models.bedrock-terra.like: no model is named 'gpt-9'"),
        ("like: gpt-5.6-terra", "like: bedrock-haiku", "takes its prices from 'claude-haiku-5-5'"),
        ("like: gpt-5.6-terra", "like: bedrock-terra", "models.bedrock-terra.like: names the model itself"),
        ("provider: bedrock-openai, ", "", "models.bedrock-terra.provider"),
        ("preset: bedrock-claude", "preset: bedrock-claude\n    inherited_price_multiplier: x", "inherited_price_mul"),
    ],
)
def test_a_mistake_is_reported_by_its_key(build_router, old, new, expected_error):
    with pytest.raises(CatalogueError, match=re.escape(expected_error)):
        build_router(BEDROCK_FILE.replace(old, new))
