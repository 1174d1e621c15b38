"""A reservation bounds the simulator's bill, and a settled cost equals it."""

import base64
import io
from decimal import Decimal

import PIL.Image
import pytest

from runtime.agent.outcomes import Completed
from runtime.budget import MemoryLedger
from runtime.catalogue import load_catalogue
from runtime.documents.loading import load_document
from runtime.messages import Image, UserMessage
from runtime.router import Router, Terms
from runtime.simulator import Call, Counts, Say
from tests.pdfs import build_contract, build_scan
from tests.runtime.agent.harness import DEFAULT_LOOP_MODEL, TaskHarness
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES, call_model, generate_prose, get_attempt_reasons

IMAGE_MODELS = [model.id for model in load_catalogue().models.values() if model.images]
PDF_MODELS = [model.id for model in load_catalogue().models.values() if model.pdf_input]


class ReservationLog(MemoryLedger):
    def reserve(self, estimate):
        self.reservation = super().reserve(estimate)
        return self.reservation


def measure_reservation(router, model, *messages, **settings):
    ledger = ReservationLog()
    completion = call_model(router, model, *messages, terms=Terms(ledger), **settings)
    assert completion.success, completion.attempts
    return ledger.reservation.amount, completion


def build_image(width, height, image_format="PNG"):
    content = io.BytesIO()
    PIL.Image.new("L", (width, height)).save(content, image_format)
    return Image(f"data:image/{image_format.lower()};base64,{base64.b64encode(content.getvalue()).decode()}")


@pytest.fixture(scope="module")
def large_image():
    return build_image(5000, 4000)


@pytest.fixture
def build_router(tmp_path, simulator, clock):
    def build_router(providers):
        (tmp_path / "models.yaml").write_text(f"extends: shipped\nproviders: {providers}")
        return Router(load_catalogue(tmp_path / "models.yaml"), simulator.environ(), clock=clock)

    return build_router


@pytest.mark.parametrize("model", [CHAT, "grok-4.3", DEFAULT_LOOP_MODEL])
def test_reasoning_outside_the_output_limit_is_reserved(router, simulator, model):
    simulator.script(Say("Done.", reasoning_tokens=40_000))
    reserved, completion = measure_reservation(router, model, max_output_tokens=512)
    assert completion.used.usage.reasoning == 40_000
    assert completion.cost == simulator.bill <= reserved


@pytest.mark.parametrize("model", ["grok-4.3", DEFAULT_LOOP_MODEL])
def test_reasoning_is_disabled_when_the_budget_cannot_cover_it(router, simulator, model):
    simulator.script(Say("Done.", reasoning_tokens=40_000))
    task = TaskHarness(router, model=model, policy={"max_task_cost_cents": 5})
    assert task.run().answer == "Done."
    # A retired id is not known to accept an effort, so the request names the model that serves it.
    assert (simulator.requests[0].model, simulator.requests[0].body["reasoning_effort"]) == ("grok-4.3", "none")
    assert task.ledger.spent == simulator.bill <= Decimal("0.05")


def test_a_model_that_always_reasons_is_skipped_if_the_budget_cannot_cover_its_reasoning(router, simulator):
    completion = call_model(router, CHAT, terms=Terms(MemoryLedger(Decimal("0.10"))))
    assert (get_attempt_reasons(completion), simulator.requests) == (["over_budget"], [])
    assert "64000 reasoning tokens" in completion.attempts[0].error


@pytest.mark.parametrize("model", IMAGE_MODELS)
def test_large_images_are_reserved(router, simulator, large_image, model):
    message = UserMessage("Compare them.", (large_image,) * 20)
    reserved, completion = measure_reservation(router, model, message, max_output_tokens=16, cache="full")
    assert completion.used.usage.input > 20_000
    assert completion.cost == simulator.bill <= reserved


@pytest.mark.parametrize("model", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("url", ["https://shop.test/a.png", "data:image/png;base64,AAAA", "data:image/png;base64,A"])
def test_an_image_of_unknown_size_is_reserved_at_the_maximum(router, simulator, model, url):
    message = UserMessage("Compare them.", (Image(url),) * 20)
    reserved, _ = measure_reservation(router, model, message, max_output_tokens=16, cache="full")
    assert simulator.bill <= reserved


@pytest.mark.parametrize("model", [RESPONSES, MESSAGES, "kimi-k3"])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_small_image_is_reserved_by_its_size(router, simulator, model, image_format):
    message = UserMessage("Compare them.", (build_image(600, 400, image_format),) * 20)
    reserved, _ = measure_reservation(router, model, message, max_output_tokens=16, cache="full")
    assert simulator.bill <= reserved < 2 * simulator.bill


@pytest.fixture(scope="module")
def documents():
    return load_document("contract.pdf", build_contract(20)), load_document("scan.pdf", build_scan(10))


@pytest.mark.parametrize("model", PDF_MODELS)
def test_the_text_and_the_image_of_each_pdf_page_are_reserved(router, simulator, documents, model):
    message = UserMessage("Compare them.", documents=documents)
    reserved, completion = measure_reservation(router, model, message, max_output_tokens=16, cache="full")
    assert len(simulator.requests[0].conversation.turns[0].pdf_pages) == 30
    assert completion.cost == simulator.bill <= reserved


@pytest.mark.parametrize("model", ["kimi-k3", "gemini-3.1-pro-preview"])
def test_the_extracted_text_of_a_pdf_is_reserved(router, simulator, documents, model):
    message = UserMessage("Summarise it.", documents=documents[:1])
    reserved, completion = measure_reservation(router, model, message, max_output_tokens=16, cache="full")
    assert completion.used.usage.input > 10_000
    assert completion.cost == simulator.bill <= reserved < 2 * simulator.bill


def test_a_long_scan_reserves_at_most_the_context_window_and_keeps_its_output_limit(router, simulator):
    message = UserMessage("Summarise it.", documents=(load_document("scan.pdf", build_scan(300)),))
    ledger = ReservationLog()
    completion = call_model(router, MESSAGES, message, terms=Terms(ledger))
    assert (ledger.reservation.estimate.input_tokens, ledger.reservation.output_tokens) == (1_000_000, 8_192)
    assert 0 < completion.cost == simulator.bill <= ledger.reservation.amount


@pytest.mark.parametrize(
    ("model", "options", "multiplier"),
    [
        (RESPONSES, {"service_tier": "priority"}, "2"),
        (RESPONSES, {"service_tier": "flex"}, "0.5"),
        ("gpt-4o", {"service_tier": "priority"}, "2"),
        ("gemini-3.1-pro-preview", {"service_tier": "priority"}, "1.8"),
        (MESSAGES, {"inference_geo": "us"}, "1.1"),
        # Anthropic's priority tier is prepaid capacity, with no surcharge on a request.
        (MESSAGES, {"service_tier": "priority"}, "1"),
        (RESPONSES, {"service_tier": "unheard-of"}, "1"),
    ],
)
@pytest.mark.parametrize("stop", [None, "refusal"])
def test_a_call_is_priced_by_the_tier_and_region_it_reports(build_router, simulator, model, options, multiplier, stop):
    router = build_router("{openai: {service_tier: auto}}")
    usage = Counts(1_000, 2_000, output=300)
    simulator.script(Say("Done.", usage=usage), Say("Done.", usage=usage, stop=stop, **options))
    standard, repriced = call_model(router, model), call_model(router, model)
    assert repriced.cost == standard.cost * Decimal(multiplier) == simulator.requests[1].cost
    assert repriced.attempts[0].rates.compute_cost(repriced.attempts[0].usage) == repriced.cost


@pytest.mark.parametrize("providers", ["{}", "{openai: {service_tier: auto}}", "{openai: {service_tier: priority}}"])
@pytest.mark.parametrize("model", [RESPONSES, "gpt-4o", MESSAGES])
def test_an_accounts_default_tier_and_region_are_within_the_reservation(build_router, simulator, model, providers):
    simulator.script(Say(generate_prose("tone"), service_tier="priority", inference_geo="us"))
    reserved, completion = measure_reservation(build_router(providers), model, max_output_tokens=1_000)
    assert completion.cost == simulator.bill <= reserved
    assert "auto" in providers or reserved < simulator.bill * Decimal("1.1")


@pytest.mark.parametrize(
    ("category", "text", "billed"),
    [
        *((category, "", False) for category in ("cyber", "general_harms", None)),
        *((category, "", True) for category in ("bio", "frontier_llm", "reasoning_extraction", "unheard_of")),
        ("cyber", "Sure, the", True),
    ],
)
def test_a_refusal_before_any_output_is_billed_by_its_category(router, simulator, category, text, billed):
    simulator.script(Say(text, stop="refusal", refusal_category=category))
    completion = call_model(router, MESSAGES, UserMessage(generate_prose("tone")))
    assert (get_attempt_reasons(completion), completion.cost, completion.cost > 0) == (
        ["content_filter"],
        simulator.bill,
        billed,
    )


@pytest.mark.parametrize("role", ["general", "analyst"])
def test_small_budget_still_finishes_a_task_on_xai_alone(catalogue, simulator, clock, role):
    router = Router(catalogue, simulator.environ("xai"), clock=clock)
    task = TaskHarness(router, policy={"max_task_cost_cents": 25}, role=role).add_tool("product.get")
    simulator.script(Call("product_get"), "Draft.")

    assert isinstance(task.run(), Completed)
    assert "grok-4.6" not in {request.model for request in simulator.requests}


def test_named_model_is_not_replaced_when_its_reasoning_does_not_fit(router, simulator):
    outcome = TaskHarness(router, model="grok-4.6", policy={"max_task_cost_cents": 25}).run()

    assert (outcome.code, simulator.requests) == ("budget_exceeded", [])
