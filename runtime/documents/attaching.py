"""Prepares a task's documents for its snapshot: their evidence ids, and how much of their text a request holds.

Documents do not count towards `context_tokens`. Those of a task and of its conversation share a separate allowance of
the same size, so that compaction never has to remove one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from runtime.documents.loading import MAX_FILE_COUNT
from runtime.documents.sources import find_exceeded_limit
from runtime.messages import Document, Message, UserMessage, list_documents
from runtime.policy import EfficiencyPolicy
from runtime.search.evidence import Evidence

_ID_PREFIX = "file"
_MIN_EXCERPT_TOKENS = 200


def attach_documents(
    documents: Sequence[Document], earlier: tuple[Message, ...], goal: str, limits: EfficiencyPolicy
) -> tuple[tuple[Document, ...], tuple[Message, ...]]:
    """Return `documents` as the opening message holds them, and `earlier` with its documents fitted around them."""
    if not documents:
        return (), earlier
    earlier_documents = list_documents(earlier)
    last_number = max((int(document.id.removeprefix(_ID_PREFIX) or 0) for document in earlier_documents), default=0)
    excerpt_tokens = max(limits.result_tokens // len(documents), _MIN_EXCERPT_TOKENS)
    new_documents = [
        _add_excerpt(replace(document, id=f"{_ID_PREFIX}{number}", is_evidence=True), excerpt_tokens, goal)
        for number, document in enumerate(documents, last_number + 1)
    ]
    # The newest documents take precedence, and among the new ones the shortest.
    retained = sorted(new_documents, key=lambda document: len(document.text))
    for document in reversed(earlier_documents):
        if len(retained) < MAX_FILE_COUNT and not find_exceeded_limit([*retained, document]):
            retained.append(document)
    fitted = {document.id: document for document in _mark_paged_documents(retained, limits.context_tokens)}
    return (
        tuple(fitted[document.id] for document in new_documents),
        tuple(_replace_documents(message, fitted) for message in earlier),
    )


def _add_excerpt(document: Document, max_tokens: int, goal: str) -> Document:
    excerpt = Evidence(document.id, document.text).build_excerpt(max_tokens, goal)
    return replace(document, excerpt="" if excerpt == document.text else excerpt)


def _mark_paged_documents(documents: Sequence[Document], remaining_tokens: int) -> Iterator[Document]:
    for document in documents:
        if document.excerpt and (document.is_paged or document.tokens > remaining_tokens):
            yield replace(document, is_paged=True)
        else:
            remaining_tokens -= document.tokens
            yield document


def _replace_documents(message: Message, fitted: dict[str, Document]) -> Message:
    if not (isinstance(message, UserMessage) and message.documents):
        return message
    retained = tuple(fitted[document.id] for document in message.documents if document.id in fitted)
    return remove_documents(message, retained)


def remove_documents(message: UserMessage, retained: tuple[Document, ...] = ()) -> UserMessage:
    """Replace the documents of `message` by `retained`, and tell the model about those that are gone."""
    retained_ids = {document.id for document in retained}
    notices = [
        f"(The attached {document.id} is no longer available. If you need it, ask for it again.)"
        for document in message.documents
        if document.id not in retained_ids
    ]
    return replace(message, text="\n\n".join([*notices, message.text]), documents=retained)
