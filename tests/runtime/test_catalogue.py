import re
from decimal import Decimal
from pathlib import Path

import pytest

from runtime.catalogue import CatalogueError, load_catalogue
from runtime.catalogue.schema import ConfigSection
from runtime.router import Router
from runtime.simulator import MODELS, Counts, Say
from tests.runtime.model_calls import call_model

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
SMALL_CATALOGUE = """\
# Café prices
providers:
  acme-ai: {base_url: "https://acme.test/v1"}
models:
  small:
    provider: acme-ai
    provider_model: grok-4.6
    usd_per_million_tokens: {input: 0.10, output: 2.50}
    context_tokens: 32000
tiers:
  cheap: [small]
"""


@pytest.fixture
def load_text(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return load_catalogue(tmp_path / "mine.yaml")

    return load


def test_a_provider_and_a_model_are_added_without_code(load_text, simulator):
    environ = {"ACME_AI_API_KEY": simulator.get_api_key("xai"), "ACME_AI_BASE_URL": simulator.get_base_url("xai")}
    simulator.script(Say("Done.", usage=Counts(600, 400, output=100)))
    used = call_model(Router(load_text(SMALL_CATALOGUE), environ), "small").used
    assert (used.provider, used.cost) == ("acme-ai", Decimal("0.00035"))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n"), ("utf-8-sig", "\r\n")]
)
def test_a_file_saved_on_windows_reads_the_same(load_text, encoding, newline):
    assert load_text(SMALL_CATALOGUE.replace("\n", newline), encoding) == load_text(SMALL_CATALOGUE)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_rejected(load_text, encoding):
    with pytest.raises(CatalogueError, match=r"mine\.yaml: unacceptable character"):
        load_text(SMALL_CATALOGUE, encoding)


PRICES_PATH = "models.small.usd_per_million_tokens"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SMALL_CATALOGUE, "", "the file is empty"),
        (SMALL_CATALOGUE, "# Nothing yet\n", "the file is empty"),
        (SMALL_CATALOGUE, "- small", "should be an object"),
        (SMALL_CATALOGUE, "- " * 1_000 + "x", "maximum recursion depth"),
        ("[small]", "[small", "while parsing a flow sequence"),
        ("tiers:\n  cheap: [small]\n", "", "tiers: is required. To add to the shipped catalogue"),
        ("tiers:", "extends: other.yaml\ntiers:", "extends: should be 'shipped'"),
        ("provider: acme", "provider:\xa0acme", "line 6 holds an invisible no-break space"),
        ("grok-4.6", "grok-4.6\u200b", "line 7 holds an invisible zero width space"),
        ("0.10", "0,10", "input: the number on line 8 holds a comma"),
        ("2.50", "2,50", "output: the number on line 8 holds a comma"),
        ("0.10, output: 2.50", "1,5, output: 2,5", "input: the number on line 8 holds a comma"),
        ("0.10", "1,000.50", "input: the number on line 8 holds a comma"),
        ("0.10", '"0,10"', f"{PRICES_PATH}.input: should be a valid decimal"),
        ("32000", "32,000", "models.small.context_tokens: should be a valid integer"),
        ("32000", "32.000", "models.small.context_tokens: should be a valid integer"),
        ("32000", "032000", "models.small.context_tokens: should be a valid integer"),
        ("context_tokens", "Context_Tokens", "models.small.Context_Tokens: unknown key"),
        ("tiers", "Tiers", "Tiers: unknown key"),
        ("    usd_per_million_tokens: {input: 0.10, output: 2.50}\n", "", f"{PRICES_PATH}: is required"),
        (", output: 2.50", "", f"{PRICES_PATH}.output: is required"),
        ("2.50", "null", f"{PRICES_PATH}.output: "),
        ("2.50", "no", f"{PRICES_PATH}.output: "),
        ("2.50", ".nan", f"{PRICES_PATH}.output: "),
        ("2.50", "-1", f"{PRICES_PATH}.output: should be 0, or from 0.001"),
        ("2.50", "0.0000025", f"{PRICES_PATH}.output: should be 0, or from 0.001 to 1000: the unit is USD per million"),
        ("output: 2.50", "output: 2.50, input: 3", "input: appears twice, again on line 8"),
        ("provider_model", "id", "models.small.id: unknown key"),
        ("provider_model: grok-4.6", "retires: 2027-13-01", "models.small.retires: should be a valid date"),
        ("  small:", "  4.1:", "models.4.1: should be text"),
        ("provider: acme-ai", "provider: acme", "models.small.provider: no provider is named 'acme'"),
        ("https://acme", "acme", "providers.acme-ai.base_url: "),
        ("[small]", "[small, big]", "tiers.cheap[1]: no chat model is named 'big'"),
        ("[small]", "[]", "tiers.cheap: should name at least one model"),
        ("cheap", "low", "tiers: no tier is named 'cheap'"),
        ("tiers:", "roles: {analyst: dear}\ntiers:", "roles.analyst: no tier is named 'dear'"),
        ("tiers:", "embedding_model: small\ntiers:", "embedding_model: no embedding model is named 'small'"),
        ("tiers:", "runtime: {max_rounds: 0}\ntiers:", "runtime.max_rounds: should be greater than 0"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_file_the_key_and_the_cause(load_text, tmp_path, old, new, message):
    with pytest.raises(CatalogueError) as caught:
        load_text(SMALL_CATALOGUE.replace(old, new))
    assert str(caught.value).startswith(f"{tmp_path / 'mine.yaml'}: {message}")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CatalogueError, match=r"absent\.yaml: No such file"):
        load_catalogue(tmp_path / "absent.yaml")


def test_any_one_provider_is_enough_for_every_tier(catalogue):
    for chain in catalogue.tiers.values():
        assert {catalogue.models[name].provider for name in chain} == set(catalogue.providers)


def test_discovered_models_change_neither_configured_ones_nor_tiers(catalogue):
    kimi, grok = catalogue.models["kimi-k3"], catalogue.models["grok-4.6"]
    extended = catalogue.with_models(grok.model_copy(update={"id": name}) for name in ("kimi-k3", "grok-5"))
    assert (extended.models["kimi-k3"], extended.tiers) == (kimi, catalogue.tiers)
    assert extended.models.keys() - catalogue.models.keys() == {"grok-5"}


def test_the_manual_explains_every_key():
    sections = [
        section_class
        for section_class in ConfigSection.__subclasses__()
        if section_class.__module__ == ConfigSection.__module__
    ]
    keys = {key for section in sections for key in section.model_fields} - {"id", "name"}
    assert {key for key in keys if f"`{key}`" not in MANUAL} == set()


def test_the_manuals_examples_load_as_written(load_text):
    repriced, hosted, local = map(load_text, re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL))
    assert repriced.models["kimi-k3"].get_rates().output == 12
    assert "acme-large" in hosted.models
    assert local.tiers["cheap"] == ("local-small",)


def test_a_file_that_extends_the_shipped_one_changes_only_what_it_names(load_text, catalogue):
    assert load_text("extends: shipped") == catalogue
    extended = load_text(
        "extends: shipped\n"
        "providers: {ollama: {families: {'llama3*': llama3}}}\n"
        "models:\n"
        "  grok-4.3: {usd_per_million_tokens: {input: 1}, long_context: null}\n"
        "  grok-4-1-fast-reasoning: {images: false}\n"
        "tiers: {cheap: [kimi-k3]}\n"
    )
    # A retired id has the prices of the model that serves it.
    rates = extended.models["grok-4-1-fast-reasoning"].get_rates(500_000)
    assert (rates.input, rates.output) == (1, Decimal("2.50"))
    # In the shipped file this one is an alias of the entry that was changed.
    assert extended.models["grok-4-1-fast-non-reasoning"].images
    assert extended.tiers == catalogue.tiers | {"cheap": ("kimi-k3",)}
    assert extended.providers["ollama"].truncates_silently
    assert list(extended.providers["ollama"].families) == ["llama3*", "*"]


def test_a_model_copy_uses_its_updated_prices(catalogue):
    kimi, llama = catalogue.models["kimi-k3"], catalogue.models["llama3"]
    assert kimi.get_rates().input == 3
    assert kimi.model_copy(update={"usd_per_million_tokens": llama.usd_per_million_tokens}).get_rates().input == 0


def test_the_shipped_cache_minimums_are_those_that_the_simulator_applies(catalogue):
    shipped = {model.id: model.cache_min_tokens for model in catalogue.models.values() if model.cache != "none"}
    assert shipped == {model.id: model.min_prefix for model in MODELS if model.caching != "none"}
    astra = catalogue.models["gpt-6-astra"]
    assert (astra.cache_min_tokens, astra.cache_seconds) == (1_024, 30 * 60)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("usd_per_million_tokens: {input: 0.2, output: 0.5}", "usd_per_million_tokens: it has the prices of"),
        ("served_as: grok-0", "served_as: no model is named 'grok-0'"),
        ("served_as: grok-4-1-fast-non-reasoning", "served_as: 'grok-4-1-fast-non-reasoning' is itself served"),
    ],
)
def test_a_retired_model_must_take_its_prices_from_a_valid_served_as(load_text, entry, message):
    with pytest.raises(CatalogueError, match=re.escape(f"models.grok-4-1-fast-reasoning.{message}")):
        load_text(f"extends: shipped\nmodels: {{grok-4-1-fast-reasoning: {{{entry}}}}}")
