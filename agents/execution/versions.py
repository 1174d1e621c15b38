"""State versions in a rolling upgrade: a task whose state this worker cannot parse is requeued for a newer worker."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from agents.models import Task
from runtime.agent.journal import STATE_VERSION
from runtime.agent.outcomes import Interrupted
from runtime.text.input_errors import InvalidInput

# How long the task stays queued before any worker, this one included, claims it again.
UNREADABLE_STATE_RETRY_SECONDS = 2


class UnreadableState(Interrupted):
    """A policy or a journal that the task needs is in a format that this worker does not know."""


@contextmanager
def convert_parse_errors(description: str) -> Iterator[None]:
    """Raise `UnreadableState(description)` if the block fails to parse a value that was validated when stored."""
    try:
        yield
    except InvalidInput, ValidationError:
        raise UnreadableState(description) from None


def bump_ancestor_versions(task: Task) -> None:
    """Raise `min_worker_version` on the ancestors, which will read the journal of `task`. They must be locked."""
    outdated = Task.objects.filter(pk__in=task.ancestors, min_worker_version__lt=STATE_VERSION)
    # Skips ancestors that a version 1 worker has leased. Only version 1 lease tokens are non-negative.
    outdated.exclude(lease_token__gte=0).update(min_worker_version=STATE_VERSION)
