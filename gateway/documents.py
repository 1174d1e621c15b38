"""Loads the documents of a request. A client resends them with every turn, so each is parsed once and cached."""

import threading
from dataclasses import replace
from uuid import UUID

from cachetools import TTLCache

from agents.lifecycle.documents import load_submitted_files
from common.errors import InvalidField
from gateway.prompt import PromptBuilder
from runtime.documents.sources import FileSource, find_exceeded_limit
from runtime.messages import Document
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import compute_digest

_CACHE_CHARACTERS = 128 * 1024 * 1024
_CACHE_SECONDS = 600
# So that many small documents cannot take unbounded memory.
_ENTRY_OVERHEAD_CHARACTERS = 4_096

_cache: TTLCache[str, Document] = TTLCache(
    _CACHE_CHARACTERS,
    _CACHE_SECONDS,
    getsizeof=lambda document: len(document.text) + len(document.pdf_base64) + _ENTRY_OVERHEAD_CHARACTERS,
)
_cache_lock = threading.Lock()


def load_documents(tenant_id: UUID, prompt: PromptBuilder) -> dict[str, Document]:
    """Return the documents of `prompt` by name. A web address is downloaded each time, since its content may change."""
    if not prompt.files:
        return {}
    keys = {source.name: _build_cache_key(tenant_id, source) for source in prompt.files if source.data}
    with _cache_lock:
        documents = {name: document for name, key in keys.items() if (document := _cache.get(key))}
    new_sources = [source for source in prompt.files if source.name not in documents]
    try:
        with load_submitted_files(tenant_id, new_sources, ()) as new_documents:
            documents |= zip((source.name for source in new_sources), new_documents, strict=True)
    except InvalidInput as error:
        raise InvalidField(prompt.field_name, error.cause) from None
    if limit := find_exceeded_limit([documents[name] for name in prompt.attachment_names]):
        raise InvalidField(prompt.field_name, f"The documents exceed their total limit of {limit}.")
    with _cache_lock:
        _cache.update({key: documents[name] for name, key in keys.items()})
    return {
        source.name: replace(documents[source.name], id=f"file{number}")
        for number, source in enumerate(prompt.files, 1)
    }


def _build_cache_key(tenant_id: UUID, source: FileSource) -> str:
    return compute_digest(str(tenant_id), source.name, source.data, length=32)
