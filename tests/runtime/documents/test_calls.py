"""A document in a call without a task, where no tool can read what the request leaves out."""

from functools import cache

import pytest

from runtime.documents.loading import load_document
from runtime.messages import UserMessage
from tests.pdfs import build_contract, build_scan, merge_pdfs
from tests.runtime.model_calls import CHAT, MESSAGES, ONE_PER_API, call_model, generate_prose, get_attempt_reasons


@cache
def load_contract():
    return load_document("contract.pdf", build_contract(3))


@pytest.mark.parametrize("model", [*ONE_PER_API, "gpt-4o"])
def test_a_message_with_only_a_document_is_sent_whole(router, simulator, model):
    assert call_model(router, model, UserMessage("", documents=(load_contract(),))).success
    conversation = simulator.requests[0].conversation
    assert len(conversation.turns[0].pdf_pages) == (0 if model == CHAT else 3)
    assert load_contract().text.splitlines()[-1] in conversation.text
    assert "evidence" not in conversation.text


def test_a_document_that_does_not_fit_skips_the_model(router, simulator):
    document = load_document("rules.txt", generate_prose("stock", 1_000).encode())
    completion = call_model(router, ["llama3.1", CHAT], UserMessage("", documents=(document,)))
    assert get_attempt_reasons(completion) == ["no_room", None]
    assert document.text in simulator.requests[0].conversation.text


def test_a_pdf_with_a_scanned_page_is_never_sent_as_text(router):
    document = load_document("signed.pdf", merge_pdfs(build_contract(3), build_scan()))
    assert not document.is_scan
    completion = call_model(router, [CHAT, MESSAGES], UserMessage("Who signed?", documents=(document,)))
    assert get_attempt_reasons(completion) == ["no_documents", None]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_splitting_a_message_after_its_document_changes_nothing(router, simulator, model):
    documents = (load_contract(),)
    call_model(router, model, UserMessage("Summarise it.", documents=documents))
    call_model(router, model, UserMessage("", documents=documents), UserMessage("Summarise it.", is_continuation=True))
    whole, split = simulator.requests
    assert whole.raw == split.raw
