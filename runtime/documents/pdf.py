"""Reads a PDF in a child process of its own, so that no PDF can stall or crash the caller."""

import json
import math
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from runtime.text.input_errors import InvalidInput

MAX_PAGE_COUNT = 1_000
_SCRIPT_PATH = Path(__file__).with_name("pdf_process.py")
# Bounds the memory of all the child processes together.
_process_slots = threading.BoundedSemaphore(8)


@dataclass(frozen=True)
class PdfPage:
    text: str
    # Whether its content is an image, and so is missing from `text`.
    is_scanned: bool


@dataclass(frozen=True)
class ParsedPdf:
    # The PDF itself, decrypted.
    content: bytes
    pages: list[PdfPage]


def parse_pdf(content: bytes, max_characters: int, max_bytes: int, timeout_seconds: float) -> ParsedPdf:
    """Return the pages of `content`, up to the first that exceeds `max_characters` in total.

    Raises `InvalidInput` if it cannot be read.
    """
    # The CPU limit ends the child even if this process is killed.
    limits = (max(math.ceil(timeout_seconds), 0) + 1, MAX_PAGE_COUNT, max_characters, max_bytes)
    try:
        with _process_slots:
            process = subprocess.run(
                [sys.executable, "-P", _SCRIPT_PATH, *map(str, limits)],
                input=content,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                timeout=timeout_seconds,
                # A terminal's SIGINT must not reach it.
                start_new_session=True,
            )
    except subprocess.TimeoutExpired:
        raise InvalidInput("", "could not be read within the time limit") from None
    if process.returncode:
        raise InvalidInput("", "could not be read: it is corrupt, or exceeds the memory limit of the PDF parser")
    header, _, decrypted = process.stdout.partition(b"\n")
    result = json.loads(header)
    if "error" in result:
        raise InvalidInput("", result["error"])
    # PDFium writes U+FFFE for a hyphen at the end of a line.
    pages = [PdfPage(text.replace("\ufffe", "-"), is_scanned) for text, is_scanned in result["pages"]]
    return ParsedPdf(decrypted or content, pages)
