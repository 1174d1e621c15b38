"""Extracts the text of one PDF. It runs as a script, under CPU and memory limits.

PDFium is native code that is not thread-safe, and a PDF can make it loop, exhaust memory or crash. The arguments are
the limits of CPU seconds, pages, characters and bytes, and stdin is the PDF. The output is one line of JSON, followed
by a decrypted copy if the PDF is encrypted. It imports nothing from Kernova, so it starts quickly.
"""

import io
import json
import os
import resource
import sys
from contextlib import closing, suppress
from typing import Any

import pypdfium2
import pypdfium2.raw

_MEMORY_LIMIT_BYTES = 1024**3
# A scanner's watermark, a page number or a signature stamp is shorter than this.
_MAX_SCANNED_PAGE_CHARACTERS = 200
# A photographed receipt covers more of its page than this, and a logo covers less.
_MIN_SCANNED_AREA_FRACTION = 0.2
# A background and a border have fewer path segments than this. A chart or a word drawn as outlines has more.
_MAX_BLANK_PAGE_SEGMENTS = 30
_ENCRYPTION_ERRORS = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)


def _extract_pages(pdf: Any, max_page_count: int, max_characters: int) -> dict[str, Any]:
    has_forms = pdf.init_forms()
    if len(pdf) > max_page_count:
        return {"error": f"has {len(pdf):,} pages; the limit is {max_page_count:,}"}
    pages = []
    for index in range(len(pdf)):
        if has_forms:
            # The values of form fields are part of the page's text only after this.
            with closing(pdf[index]) as page:
                page.flatten()
        with closing(pdf[index]) as page:
            text = page.get_textpage().get_text_range().strip()[: max_characters + 1]
            pages.append((text, _is_scanned_page(page, text)))
        if (max_characters := max_characters - len(text)) < 0:
            break
    return {"pages": pages}


def _is_scanned_page(page: Any, text: str) -> bool:
    """Whether the content of `page` is in its graphics and not in `text`. A blank page is not scanned."""
    if not text:
        return _has_graphics(page)
    if len(text) > _MAX_SCANNED_PAGE_CHARACTERS:
        return False
    image_area = sum(map(_measure_image_area, page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])))
    return bool(image_area >= _MIN_SCANNED_AREA_FRACTION * page.get_width() * page.get_height())


def _has_graphics(page: Any) -> bool:
    paths = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_PATH])
    segment_count = sum(map(pypdfium2.raw.FPDFPath_CountSegments, paths))
    return segment_count > _MAX_BLANK_PAGE_SEGMENTS or any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))


def _measure_image_area(item: Any) -> float:
    """Return the area that `item` covers on its page. Its matrix is relative to the form object that contains it."""
    matrix = item.get_matrix()
    area: float = abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return area * _measure_image_area(item.container) if item.container else area


def _set_resource_limits(cpu_seconds: int) -> None:
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
    # macOS rejects this limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))


def main() -> None:
    cpu_seconds, max_page_count, max_characters, max_bytes = map(int, sys.argv[1:])
    _set_resource_limits(cpu_seconds)
    content, decrypted = sys.stdin.buffer.read(), io.BytesIO()
    try:
        pdf = pypdfium2.PdfDocument(content)
        if pypdfium2.raw.FPDF_GetSecurityHandlerRevision(pdf) != -1:
            # It has only an owner password. Viewers open it, but providers reject any encrypted PDF.
            pdf.save(decrypted, flags=pypdfium2.raw.FPDF_REMOVE_SECURITY)
        result = _extract_pages(pdf, max_page_count, max_characters)
    except pypdfium2.PdfiumError as error:
        is_encrypted = error.err_code in _ENCRYPTION_ERRORS
        result = {"error": "is encrypted; send a copy without a password" if is_encrypted else "is not a valid PDF"}
    if decrypted.tell() > max_bytes:
        result = {"error": f"is larger than {max_bytes:,} bytes once it is decrypted"}
    sys.stdout.buffer.writelines([json.dumps(result).encode(), b"\n", decrypted.getvalue()[:max_bytes]])


if __name__ == "__main__":
    main()
