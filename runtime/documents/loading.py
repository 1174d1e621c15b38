"""Turns the bytes of a PDF or a text file into a `Document`."""

import base64
import re
from dataclasses import replace
from email.message import Message

import webencodings

from runtime.documents.pdf import PdfPage, parse_pdf
from runtime.messages import PDF_MEDIA_TYPE, Document
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import clean_text, truncate_text

# Each applies to one file, and to all the files of a task together.
MAX_BYTES = 32 * 1024 * 1024
MAX_CHARACTERS = 8_000_000
MAX_FILE_COUNT = 20
TIMEOUT_SECONDS = 60

_TEXT_MEDIA_TYPE = re.compile(
    r"text/[\w.+-]{1,100}|application/([\w.+-]{0,100}(json|jsonl|xml|yaml)|toml|csv|sql|javascript)|message/rfc822"
)
# Types that say nothing about the content. Browsers on Windows send the last for a CSV file.
_GENERIC_MEDIA_TYPES = ("application/octet-stream", "binary/octet-stream", "application/vnd.ms-excel")
_TOO_MUCH_TEXT = f"has more than {MAX_CHARACTERS:,} characters of text"
_PDF_SIGNATURE = b"%PDF-"
_ENCODING_HINT = "Save a text file as UTF-8, or name its encoding in its type, as in text/plain;charset=windows-1252"


def load_document(
    name: str, content: bytes, content_type: str = "", timeout_seconds: float = TIMEOUT_SECONDS
) -> Document:
    """Read a PDF or a text file. `content_type` is a media type, optionally with a `charset`.

    Raises `InvalidInput`, whose message has `name` and the cause.
    """
    name = clean_text(name)
    try:
        document = _parse_content(name, content, content_type, timeout_seconds)
        if len(document.text) > MAX_CHARACTERS:
            raise InvalidInput("", _TOO_MUCH_TEXT)
    except InvalidInput as error:
        raise build_file_error(name, error.cause) from None
    return replace(document, is_evidence=False)


def build_file_error(name: str, cause: str) -> InvalidInput:
    return InvalidInput("", f"'{name}' {cause}.")


def _parse_content(name: str, content: bytes, content_type: str, timeout_seconds: float) -> Document:
    if not content:
        raise InvalidInput("", "is empty")
    if len(content) > MAX_BYTES:
        raise InvalidInput("", f"is larger than {MAX_BYTES:,} bytes")
    header = Message()
    header["Content-Type"] = content_type
    media_type = header.get_content_type()
    if content.startswith(_PDF_SIGNATURE) or media_type == PDF_MEDIA_TYPE or name.lower().endswith(".pdf"):
        return _load_pdf(name, content, timeout_seconds)
    if media_type in _GENERIC_MEDIA_TYPES:
        media_type = "text/plain"
    if not _TEXT_MEDIA_TYPE.fullmatch(media_type):
        raise InvalidInput("", f"has the unsupported type {truncate_text(media_type, 100)}; send a PDF or a text file")
    return Document(name, media_type, len(content), _decode_text(content, header.get_content_charset() or "utf-8"))


def _decode_text(content: bytes, charset: str) -> str:
    """Decode `content` as a browser does: by its byte order mark, or else by `charset`."""
    try:
        text, _ = webencodings.decode(content, charset, errors="strict")
    except LookupError:
        raise InvalidInput("", f"has the unknown charset {truncate_text(charset, 100)}") from None
    except UnicodeDecodeError as error:
        line_number = len(content[: error.start + 1].splitlines())
        raise InvalidInput("", f"is not a PDF, and line {line_number} is not {charset}. {_ENCODING_HINT}") from None
    if "\x00" in text:
        raise InvalidInput("", f"is not a PDF, and not {charset} text: it contains a NUL. {_ENCODING_HINT}")
    if not text.strip():
        raise InvalidInput("", "is empty")
    return _normalize_text(text)


def _load_pdf(name: str, content: bytes, timeout_seconds: float) -> Document:
    pdf = parse_pdf(content, MAX_CHARACTERS, MAX_BYTES, timeout_seconds)
    content_page_count = sum(bool(page.text) or page.is_scanned for page in pdf.pages)
    if not content_page_count:
        raise InvalidInput("", "is empty: all its pages are blank")
    # Normalising shortens the text, so the later check could miss that `parse_pdf` stopped early.
    if sum(len(page.text) for page in pdf.pages) > MAX_CHARACTERS:
        raise InvalidInput("", _TOO_MUCH_TEXT)
    scanned_page_numbers = tuple(number for number, page in enumerate(pdf.pages, 1) if page.is_scanned)
    return Document(
        name,
        PDF_MEDIA_TYPE,
        len(content),
        _normalize_text("\n\n".join(_format_page(number, page) for number, page in enumerate(pdf.pages, 1))),
        page_count=len(pdf.pages),
        is_scan=2 * len(scanned_page_numbers) >= content_page_count,
        pdf_base64=base64.b64encode(pdf.content).decode(),
        scanned_page_numbers=scanned_page_numbers,
    )


def _format_page(number: int, page: PdfPage) -> str:
    notice = ": an image, whose content is missing here" if page.is_scanned else ""
    return f"[Page {number}{notice}]\n{page.text}".rstrip()


def _normalize_text(text: str) -> str:
    return clean_text(text.replace("\r\n", "\n").replace("\r", "\n"))
