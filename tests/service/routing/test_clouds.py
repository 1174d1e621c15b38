"""Tasks and checks on Azure OpenAI and Amazon Bedrock, configured as the manual shows."""

from decimal import Decimal

import pytest

from analytics.models import LlmCall
from routing.access_check import check_models
from routing.catalogue import reset_router
from routing.discovery import discover_models
from routing.models import ProviderCredential
from routing.policies import save_policy
from runtime.simulator import Call
from tenants.models import Tenant
from tests.runtime.providers.test_clouds import AZURE_FILE, BEDROCK_FILE
from tests.service.engine import run_task
from tests.service.factories import ACTOR, ProductFactory


@pytest.fixture
def use_clouds(db, simulator, use_providers, settings, tmp_path):
    def configure(text, *providers):
        settings.KERNOVA_MODELS_FILE = tmp_path / "models.yaml"
        settings.KERNOVA_MODELS_FILE.write_text(text)
        use_providers(*providers)

    yield configure
    reset_router()


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_task_and_its_embeddings_run_on_azure(use_clouds, simulator, api, tenant, is_stored):
    use_clouds(AZURE_FILE, *([] if is_stored else ["azure"]))
    if is_stored:
        base_url = f"{simulator.get_base_url('azure')}?api-version=preview"
        ProviderCredential.objects.create(tenant=tenant, provider="azure", api_key="sim-azure-key", base_url=base_url)
    ProductFactory(tenant=tenant, name="Trail Kettle")
    simulator.script(Call("product_search", {"query": "kettle"}), "Done.")

    task = run_task(api, synthesize=False)

    assert (task["status"], Decimal(task["cost_usd"])) == ("completed", simulator.bill)
    assert set(LlmCall.objects.values_list("provider", "phase")) == {("azure", "loop"), ("azure", "embedding")}
    assert {request.query.get("api-version") for request in simulator.requests} == {"preview" if is_stored else None}


@pytest.mark.parametrize("provider", ["anthropic", "bedrock-claude"])
def test_allowed_providers_tells_bedrock_from_anthropic(use_clouds, simulator, api, agent, provider):
    use_clouds(BEDROCK_FILE, "anthropic", "bedrock-claude")
    save_policy(ACTOR, agent, {"loop": {"model": "claude-haiku-5-5"}})
    Tenant.objects.update(allowed_providers=[provider])

    task = run_task(api, synthesize=False)

    assert (LlmCall.objects.get().provider, Decimal(task["cost_usd"])) == (provider, simulator.bill)


def test_a_check_lists_nothing_and_can_try_a_model(use_clouds, simulator):
    use_clouds(BEDROCK_FILE, "bedrock-claude")
    assert [result.error for result in discover_models()] == [""]

    report = check_models("bedrock-sonnet")
    (access,) = report.providers
    assert (report.ok, access.unchecked, access.not_listed, simulator.requests) == (True, ["bedrock-sonnet"], [], [])

    simulator.script(Call("echo", {"text": "kernova"}))
    smoke = check_models(smoke=True).smoke
    assert (smoke.model, smoke.funding, smoke.error) == ("bedrock-haiku", "funded", "")
