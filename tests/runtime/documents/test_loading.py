"""Reading PDFs and text files, and rejecting those that cannot be read."""

import base64
import codecs
import io
import zlib
from pathlib import Path

import pypdf
import pytest
from pypdf.generic import ArrayObject, NameObject, RectangleObject, StreamObject, TextStringObject

from runtime.documents import loading
from runtime.documents.loading import load_document
from runtime.text.input_errors import InvalidInput
from tests.pdfs import add_page, build_dictionary, build_pdf, build_scan, encrypt_pdf, merge_pdfs, write_pdf

# Printed by Chromium.
INVOICE = Path(__file__).with_name("invoice.pdf").read_bytes()
TEXT = "Name,Price\nCafé crème,€7.50\n"


@pytest.mark.parametrize("content_type", ["application/pdf", "application/octet-stream", ""])
def test_pdf_text_has_page_numbers(content_type):
    document = load_document("invoice", INVOICE, content_type)

    assert document.text == (
        "[Page 1]\nInvoice 1042\nEfficient Office Supplies\nItem Qty Price\nCafé crème 3 €7.50\n\n"
        "[Page 2]\nTotal due: €22.50"
    )
    assert (document.media_type, document.size, document.page_count) == ("application/pdf", len(INVOICE), 2)
    assert base64.b64decode(document.pdf_base64) == INVOICE
    assert len(repr(document)) < 200


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-256"])
def test_pdf_with_only_an_owner_password_is_decrypted(algorithm):
    document = load_document("a.pdf", encrypt_pdf(INVOICE, "", algorithm))

    reader = pypdf.PdfReader(io.BytesIO(base64.b64decode(document.pdf_base64)))
    assert not reader.is_encrypted
    assert "€22.50" in reader.pages[1].extract_text()
    assert "€22.50" in document.text


def test_filled_form_fields_are_part_of_the_text():
    writer = pypdf.PdfWriter()
    page = add_page(writer, b"BT /F1 10 Tf 40 800 Td (Applicant:) Tj ET")
    field = build_dictionary(
        Subtype="/Widget",
        FT="/Tx",
        T=TextStringObject("applicant"),
        V=TextStringObject("Ada Lovelace"),
        DA=TextStringObject("/Helv 10 Tf 0 g"),
        Rect=RectangleObject((100, 790, 300, 815)),
    )
    reference = writer.add_annotation(page, field).indirect_reference
    writer.root_object[NameObject("/AcroForm")] = build_dictionary(Fields=ArrayObject([reference]))

    assert "Ada Lovelace" in load_document("form.pdf", write_pdf(writer)).text


def test_scan_is_detected_despite_a_watermark():
    writer = pypdf.PdfWriter(io.BytesIO(build_scan()))
    writer.pages[0].merge_page(pypdf.PdfReader(io.BytesIO(build_pdf("Scanned with an app"))).pages[0])

    assert load_document("a.pdf", write_pdf(writer)).is_scan


def test_a_few_scanned_or_blank_pages_do_not_make_a_scan():
    document = load_document("a.pdf", merge_pdfs(build_pdf("One", "Two", "", "", ""), build_scan()))

    assert not document.is_scan
    assert document.text.endswith("[Page 5]\n\n[Page 6: an image, whose content is missing here]")
    assert document.scanned_page_numbers == (6,)


@pytest.mark.parametrize(
    ("operators", "expected_page_numbers"),
    [
        pytest.param(b"0.9 g 0 0 595 842 re f 20 20 555 802 re S", (), id="background and border"),
        pytest.param(b"".join(b"%d 100 10 %d re f " % (20 * n, 30 * n) for n in range(1, 12)), (2,), id="chart"),
    ],
)
def test_a_page_without_text_is_scanned_only_if_its_graphics_are_content(operators, expected_page_numbers):
    writer = pypdf.PdfWriter(io.BytesIO(build_pdf("One")))
    add_page(writer, operators)

    assert load_document("a.pdf", write_pdf(writer)).scanned_page_numbers == expected_page_numbers


@pytest.mark.parametrize(
    ("scale", "is_scan"), [pytest.param(0.5, True, id="photo"), pytest.param(0.2, False, id="logo")]
)
def test_an_image_under_a_heading_is_a_scan_unless_it_is_small(scale, is_scan):
    writer = pypdf.PdfWriter(io.BytesIO(build_pdf("Receipt")))
    image_page = pypdf.PdfReader(io.BytesIO(build_scan())).pages[0]
    writer.pages[0].merge_transformed_page(image_page, pypdf.Transformation().scale(scale))

    assert load_document("a.pdf", write_pdf(writer)).is_scan == is_scan


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode(), "text/csv"),
        (TEXT.encode("utf-8-sig"), "application/octet-stream"),
        (TEXT.replace("\n", "\r\n").encode(), "application/vnd.ms-excel"),
        (TEXT.replace("\n", "\r").encode(), ""),
        (TEXT.encode("utf-16"), "text/plain; charset=utf-8"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "text/markdown"),
        (TEXT.encode("cp1252"), 'Text/CSV;charset="ISO-8859-1"'),
        (TEXT.encode(), "application/ld+json"),
    ],
)
def test_text_is_the_same_however_it_was_saved(content, content_type):
    assert load_document("prices", content, content_type).text == TEXT


BAD_FILES = {
    "is encrypted": ("a.pdf", encrypt_pdf(INVOICE, "secret"), ""),
    "is not a valid PDF": ("a.pdf", INVOICE[:5_000], ""),
    "not a valid PDF": ("a.pdf", b"<html>Please sign in.</html>", "text/html"),
    "is empty": ("a.pdf", b"", ""),
    "all its pages are blank": ("a.pdf", build_pdf("", " "), ""),
    "has 1,001 pages; the limit is 1,000": ("a.pdf", build_pdf(*[""] * 1_001), ""),
    "empty": ("a.txt", codecs.BOM_UTF8 + b" \n", ""),
    "unsupported type image/png": ("a.png", b"PNG", "image/png"),
    "line 2 is not utf-8.*charset=windows-1252": ("a.csv", TEXT.encode("cp1252"), "text/csv"),
    "contains a NUL": ("a.docx", b"PK\x03\x04\x00\x00", "application/octet-stream"),
    "unknown charset klingon": ("a.txt", b"Hi", "text/plain;charset=klingon"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_error_names_the_file_and_the_cause(cause):
    with pytest.raises(InvalidInput, match=f"^'{BAD_FILES[cause][0]}' .*{cause}"):
        load_document(*BAD_FILES[cause])


@pytest.mark.parametrize(
    "content", [b"word " * 30, build_pdf("word " * 15, "word " * 15, "The end.")], ids=["text", "pdf"]
)
def test_too_much_text_is_rejected_instead_of_truncated(monkeypatch, content):
    monkeypatch.setattr(loading, "MAX_CHARACTERS", 100)

    with pytest.raises(InvalidInput, match="characters of text"):
        load_document("a", content)


def build_decompression_bomb():
    """Return a PDF of a few kilobytes whose page inflates to 2 GB."""
    compressor = zlib.compressobj()
    # After a full flush, the next block does not depend on the earlier ones, so it can be repeated.
    first, later = (compressor.compress(b" " * 2**20) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    stream = StreamObject()
    stream.set_data(zlib.compress(first + later * 2_048))
    stream[NameObject("/Filter")] = ArrayObject([NameObject("/FlateDecode")] * 2)
    writer = pypdf.PdfWriter()
    writer.add_blank_page(595, 842).replace_contents(stream)
    return write_pdf(writer)


def test_decompression_bomb_ends_only_the_child_process():
    with pytest.raises(InvalidInput, match="memory limit"):
        load_document("bomb.pdf", build_decompression_bomb())


def test_parsing_stops_at_the_timeout():
    with pytest.raises(InvalidInput, match="time limit"):
        load_document("bomb.pdf", build_decompression_bomb(), timeout_seconds=0.05)
