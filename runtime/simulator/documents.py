"""PDF input: which providers take it, what they reject, and the tokens that they bill for its pages."""

import base64
import hashlib
import io
import threading

from cachetools import LRUCache, cached
lazy import pypdf

from runtime.simulator import checks, images
from runtime.simulator.checks import Json
from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.prompt import ParsedPrompt

_DATA_URL_PREFIX = "data:application/pdf;base64,"
_MAX_OPENAI_BYTES = 50_000_000
_PAGE_FRAMING_TOKENS = 12
# No provider documents its resolution. A page is taken to be A4 at 150 dpi.
_PAGE_IMAGE_SIZE = (1240, 1754)


def add_openai_file(prompt: ParsedPrompt, role: str, file: Json, path: str) -> None:
    """Add the `input_file` part of Responses, or the `file` object of Chat Completions."""
    require(prompt.model.provider == "openai", f"Invalid content part type at '{path}': file.", "invalid_value", path)
    data_url = checks.require_type(file.get("file_data"), str, f"{path}.file_data")
    checks.require_type(file.get("filename"), str, f"{path}.filename")
    detail = checks.require_one_of(file.get("detail", "auto"), ("auto", "low", "high"), f"{path}.detail")
    message = f"Invalid '{path}.file_data': expected a base64 data URL with the type application/pdf."
    require(data_url.startswith(_DATA_URL_PREFIX), message, "invalid_value", path)
    _add_pdf(prompt, role, data_url.removeprefix(_DATA_URL_PREFIX), "low" if detail == "low" else "high")
    total_bytes = sum(turn.pdf_bytes for turn in prompt.conversation.turns)
    require(total_bytes <= _MAX_OPENAI_BYTES, "The total size of the files exceeds 50 MB.", "file_above_max_size")


def add_anthropic_document(prompt: ParsedPrompt, role: str, block: Json, path: str) -> None:
    source = checks.require_type(block.get("source"), dict, f"{path}.source")
    kind = checks.require_one_of(source.get("type"), ("base64", "text"), f"{path}.source.type")
    media_type = "text/plain" if kind == "text" else "application/pdf"
    checks.require_one_of(source.get("media_type"), (media_type,), f"{path}.source.media_type")
    data = checks.require_type(source.get("data"), str, f"{path}.source.data")
    if kind == "text":
        prompt.add_text(role, data)
        return
    _add_pdf(prompt, role, data, None)
    max_pages = 600 if prompt.model.window >= 1_000_000 else 100
    page_count = sum(len(turn.pdf_pages) for turn in prompt.conversation.turns)
    require(page_count <= max_pages, f"A maximum of {max_pages} PDF pages may be provided.")


def _add_pdf(prompt: ParsedPrompt, role: str, data: str, detail: str | None) -> None:
    require(role in ("user", "tool"), f"Files are not allowed in a message with role '{role}'.")
    digest = hashlib.sha256(data.encode()).hexdigest()
    byte_count, pages = _read_pdf(digest, data)
    turn = prompt.conversation.turns[-1]
    turn.pdf_pages += pages
    turn.pdf_bytes += byte_count
    page_tokens = images.count_image_tokens(prompt.model, *_PAGE_IMAGE_SIZE, detail) + _PAGE_FRAMING_TOKENS
    prompt.add_block(role, digest, sum(prompt.count_tokens(page) + page_tokens for page in pages))


@cached(LRUCache(16), key=lambda digest, data: digest, lock=threading.Lock())
def _read_pdf(digest: str, data: str) -> tuple[int, tuple[str, ...]]:
    """Return the size of the base64-encoded PDF `data`, and the text of each page."""
    try:
        content = base64.b64decode(data, validate=True)
        reader = pypdf.PdfReader(io.BytesIO(content))
        require(not reader.is_encrypted, "The PDF specified is password protected.", "invalid_file")
        return len(content), tuple(page.extract_text() for page in reader.pages)
    except ValueError, pypdf.errors.PyPdfError:
        raise ProviderRejection("The PDF specified was not valid.", code="invalid_file") from None
