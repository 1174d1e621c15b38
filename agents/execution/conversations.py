"""The history that a task inherits from the previous task of its conversation, or from the parent that it forks."""

from dataclasses import dataclass, replace

from agents.execution.answers import read_unredacted_answer
from agents.execution.journal import read_entries
from agents.execution.transcripts import TranscriptPrefix
from agents.execution.versions import convert_parse_errors
from agents.lifecycle.access import build_task_filter, get_root_key
from agents.models import Task
from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.journal import Prefix, load_prefix
from runtime.documents.attaching import remove_documents
from runtime.messages import Message, UserMessage


@dataclass(frozen=True)
class InheritedHistory:
    messages: tuple[Message, ...] = ()
    first_evidence: int = 1
    # The part of `messages` that is already stored.
    transcript_prefix: TranscriptPrefix | None = None
    prefix: Prefix | None = None


def read_inherited_history(task: Task) -> InheritedHistory:
    source = _find_source(task)
    if source is None or not (entries := read_entries(source)):
        return InheritedHistory()
    history = History(entries)
    stored_messages = history.started.earlier_messages[: source.transcript_length]
    if not source.is_final and history.rounds and history.rounds[-1].has_pending_calls:
        # The parent will finish these calls. If the fork saw them as not run, it would repeat them.
        history.rounds.pop()
    if source.error_code == "provider_error" and not history.rounds:
        # The provider may have rejected that task's images or documents, or an expired image URL, which would fail
        # every later task too.
        started = history.started
        earlier_messages = tuple(map(_remove_linked_images, started.earlier_messages))
        history.started = replace(
            started,
            opening_message=remove_documents(replace(started.opening_message, images=())),
            earlier_messages=earlier_messages,
        )
    fallback_answer = f"(That task ended as {source.status}.)" if source.is_final else "(That task goes on elsewhere.)"
    messages = Context(history).handed_on(read_unredacted_answer(source) or fallback_answer)
    # If `source` is a fork, its transcript belongs to its parent's conversation, so only another fork may share it.
    may_share = bool(task.forked_from) or not source.forked_from
    transcript_prefix = None
    if source.transcript_id and may_share and messages[: len(stored_messages)] == stored_messages:
        transcript_prefix = TranscriptPrefix(source.transcript_id, len(stored_messages))
    with convert_parse_errors("the conversation's prompt prefix"):
        prefix = load_prefix(source.prefix.content) if source.prefix else None
    return InheritedHistory(messages, history.next_evidence, transcript_prefix, prefix)


def _find_source(task: Task) -> Task | None:
    if not (task.forked_from or task.conversation_id):
        return None
    started_tasks = Task.objects.filter(tenant=task.tenant_id, state_version__isnull=False).exclude(pk=task.pk)
    started_tasks = started_tasks.filter(build_task_filter(get_root_key(task))).select_related("prefix")
    if task.forked_from:
        return started_tasks.filter(pk=task.forked_from).first()
    return started_tasks.filter(conversation_id=task.conversation_id).order_by("-created_at").first()


def _remove_linked_images(message: Message) -> Message:
    if not isinstance(message, UserMessage):
        return message
    return replace(message, images=tuple(image for image in message.images if image.is_inline))
