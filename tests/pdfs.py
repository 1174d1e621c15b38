"""Builds the PDFs that tests attach."""

import base64
import io
from functools import cache

import PIL.Image
import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

_CLAUSE = "The supplier shall deliver the goods within thirty days of each written order."


def build_dictionary(**entries):
    return DictionaryObject(
        {NameObject(f"/{key}"): NameObject(value) if type(value) is str else value for key, value in entries.items()}
    )


def add_page(writer, operators):
    """Add an A4 page whose content stream is `operators`, with Helvetica as the font F1."""
    page, stream = writer.add_blank_page(595, 842), DecodedStreamObject()
    font = build_dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F1=font))
    stream.set_data(operators)
    page.replace_contents(stream.flate_encode())
    return page


def write_pdf(writer):
    output = io.BytesIO()
    writer.write(output)
    return output.getvalue()


def build_pdf(*pages):
    """Return a PDF with each of `pages` as the text of one page."""
    writer = pypdf.PdfWriter()
    for text in pages:
        lines = "".join(f"({line}) '" for line in text.splitlines())
        add_page(writer, f"BT /F1 10 Tf 14 TL 40 800 Td {lines} ET".encode())
    return write_pdf(writer)


@cache
def build_contract(page_count):
    """Return a PDF with about 600 tokens on each page. Page N names the fee N007."""
    pages = (f"Clause {number}: the fee is {number}007.\n" + f"{_CLAUSE}\n" * 40 for number in range(1, page_count + 1))
    return build_pdf(*pages)


@cache
def build_scan(page_count=1):
    """Return a PDF whose pages are images."""
    output, image = io.BytesIO(), PIL.Image.new("L", (595, 842), 200)
    image.save(output, "PDF", save_all=True, append_images=[image] * (page_count - 1))
    return output.getvalue()


def merge_pdfs(*contents):
    writer = pypdf.PdfWriter()
    for content in contents:
        writer.append(io.BytesIO(content))
    return write_pdf(writer)


def encrypt_pdf(content, user_password, algorithm="AES-256"):
    writer = pypdf.PdfWriter(io.BytesIO(content))
    writer.encrypt(user_password, "owner password", algorithm=algorithm)
    return write_pdf(writer)


def build_data_url(content, content_type="application/pdf"):
    return f"data:{content_type};base64,{base64.b64encode(content).decode()}"
