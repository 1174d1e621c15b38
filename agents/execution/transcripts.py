"""Stores a task's earlier messages, images, documents and attachment outside its `TaskStarted` journal entry.

Otherwise every turn of a conversation would store a copy of all earlier turns.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from django.db import transaction

from agents.execution.leases import filter_leased_task
from agents.lifecycle.documents import list_contents, map_contents
from agents.lifecycle.files import get_reference, get_stored_url, load_files, store_files
from agents.models import Task, TaskInput, Transcript, TranscriptMessage
from runtime.agent.journal import TaskStarted, dump_message, load_message
from runtime.messages import Image, Message, UserMessage, list_documents

# A placeholder for `TaskInput.attachment`.
_ATTACHMENT_REFERENCE = "stored:attachment"


@dataclass(frozen=True)
class TranscriptPrefix:
    """The first `length` messages of a transcript, which a task's history begins with."""

    transcript_id: int
    length: int


def store_shared_parts(task: Task, started: TaskStarted, prefix: TranscriptPrefix | None) -> None:
    """Store what `remove_shared_parts` leaves out. Does nothing once the task's lease is lost."""
    if not (started.earlier_messages or started.opening_message.images or task.transcript_id):
        return
    with transaction.atomic():
        leased_task = filter_leased_task(task)
        if not leased_task.select_for_update(no_key=True).exists():
            return
        # The task's own documents were stored when it was submitted.
        document_contents = list_contents(list_documents(started.earlier_messages))
        store_files(task, _list_image_urls((*started.earlier_messages, started.opening_message)), document_contents)
        stored = _store_transcript(task, started.earlier_messages, prefix) if started.earlier_messages else None
        task.transcript_id, task.transcript_length = (stored.transcript_id, stored.length) if stored else (None, 0)
        leased_task.update(transcript=task.transcript_id, transcript_length=task.transcript_length)


def _store_transcript(
    task: Task, messages: Sequence[Message], prefix: TranscriptPrefix | None
) -> TranscriptPrefix | None:
    """Append to the transcript of `prefix` if nothing follows the prefix yet, and otherwise start a new one."""
    candidates = Transcript.objects.filter(pk=prefix.transcript_id) if prefix else Transcript.objects.none()
    # The lock also keeps retention from deleting it before the task refers to it.
    transcript = candidates.select_for_update(no_key=True).first()
    if task.forked_from:
        # The parent's conversation appends to that transcript, so the rest stays in the fork's journal entry.
        return prefix if transcript else None
    if not (transcript and prefix and transcript.length == prefix.length):
        transcript = Transcript.objects.create(tenant_id=task.tenant_id, length=0)
    TranscriptMessage.objects.bulk_create(
        TranscriptMessage(transcript=transcript, position=position, content=dump_message(_replace_contents(message)))
        for position, message in enumerate(messages[transcript.length :], transcript.length)
    )
    transcript.length = len(messages)
    transcript.save(update_fields=["length"])
    return TranscriptPrefix(transcript.pk, transcript.length)


def remove_shared_parts(task: Task, started: TaskStarted) -> TaskStarted:
    """Return `started` without the parts that `store_shared_parts` has stored."""
    return replace(
        started,
        earlier_messages=tuple(map(_replace_contents, started.earlier_messages[task.transcript_length :])),
        opening_message=_replace_contents(started.opening_message),
        attachment=started.attachment and _ATTACHMENT_REFERENCE,
    )


def restore_shared_parts(task: Task, stored: TaskStarted) -> TaskStarted | None:
    """Return `stored` as it was before `remove_shared_parts`, or None if retention has deleted a part of it."""
    rows = TranscriptMessage.objects.filter(transcript=task.transcript_id, position__lt=task.transcript_length)
    contents = list(rows.order_by("position").values_list("content", flat=True)) if task.transcript_id else []
    earlier_messages = (*map(load_message, contents), *stored.earlier_messages)
    messages = (*earlier_messages, stored.opening_message)
    references = {*_list_image_urls(messages), *list_contents(list_documents(messages))}
    files = load_files(task, references)
    attachment: str | None = stored.attachment
    if attachment == _ATTACHMENT_REFERENCE:
        attachment = TaskInput.objects.filter(task=task).values_list("attachment", flat=True).first()
    if len(contents) < task.transcript_length or files.keys() != references or attachment is None:
        return None
    return replace(
        stored,
        earlier_messages=tuple(_restore_contents(message, files) for message in earlier_messages),
        opening_message=_restore_contents(stored.opening_message, files),
        attachment=attachment,
    )


def _list_image_urls(messages: Iterable[Message]) -> list[str]:
    return [image.url for message in messages if isinstance(message, UserMessage) for image in message.images]


def _replace_contents[M: Message](message: M) -> M:
    return _map_files(message, get_stored_url, get_reference)


def _restore_contents[M: Message](message: M, files: dict[str, str]) -> M:
    return _map_files(message, files.__getitem__, files.__getitem__)


def _map_files[M: Message](message: M, convert_url: Callable[[str], str], convert_content: Callable[[str], str]) -> M:
    if not (isinstance(message, UserMessage) and (message.images or message.documents)):
        return message
    return replace(
        message,
        images=tuple(Image(convert_url(image.url)) for image in message.images),
        documents=tuple(map_contents(document, convert_content) for document in message.documents),
    )
