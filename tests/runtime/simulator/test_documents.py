"""PDF parts: what each provider bills and rejects."""

import pytest

from tests.pdfs import build_contract, build_data_url, build_pdf, build_scan, encrypt_pdf
from tests.runtime.simulator.clients import STATUS_ERRORS, build_user_message


def send_pdf(api, protocol, content, provider="openai", **fields):
    data_url = build_data_url(content)
    file = {"filename": "a.pdf", "file_data": data_url} | fields
    if protocol == "responses":
        return api.send_responses([build_user_message([{"type": "input_file", **file}])])
    if protocol == "chat":
        return api.send_chat(provider, [build_user_message([{"type": "file", "file": file}])])
    source = {"type": "base64", "media_type": "application/pdf", "data": data_url.partition(",")[2]}
    return api.send_messages([build_user_message([{"type": "document", "source": source}])])


@pytest.mark.parametrize("protocol", ["responses", "chat", "messages"])
def test_each_page_is_billed_as_its_text_and_an_image(api, simulator, protocol):
    for content in (build_scan(1), build_scan(3), build_contract(3)):
        send_pdf(api, protocol, content)

    one_image, three_images, with_text = (request.usage.input for request in simulator.requests)
    assert 1_000 < one_image == three_images / 3
    assert 1_500 < with_text - three_images < 2_700
    assert "the fee is 2007" in simulator.requests[-1].conversation.text


def test_low_detail_shrinks_the_page_images(api):
    low, default = (send_pdf(api, "responses", build_scan(), **fields) for fields in ({"detail": "low"}, {}))

    assert low.usage.input_tokens < default.usage.input_tokens / 4


@pytest.mark.parametrize("protocol", ["responses", "chat", "messages"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"%PDF-1.7 no", "not valid"), (encrypt_pdf(build_pdf("Hi"), ""), "password")],
    ids=["corrupt", "encrypted"],
)
def test_a_corrupt_or_encrypted_pdf_is_rejected(api, protocol, content, message):
    with pytest.raises(STATUS_ERRORS, match=message):
        send_pdf(api, protocol, content)


@pytest.mark.parametrize("provider", ["xai", "moonshot", "gemini", "ollama"])
def test_only_openai_takes_a_file_part(api, simulator, provider):
    with pytest.raises(STATUS_ERRORS, match="400"):
        send_pdf(api, "chat", build_scan(), provider)

    assert "content part type" in simulator.rejections[0].error


@pytest.mark.parametrize("fields", [{"filename": None}, {"file_data": "JVBERi0="}, {"detail": "low"}])
def test_an_invalid_chat_file_is_rejected(api, fields):
    with pytest.raises(STATUS_ERRORS, match=next(iter(fields))):
        send_pdf(api, "chat", build_scan(), **fields)


def test_anthropic_limits_the_page_count(api):
    with pytest.raises(STATUS_ERRORS, match="maximum of 600 PDF pages"):
        send_pdf(api, "messages", build_pdf(*[""] * 601))
