"""Continues a failed task from its journal."""

from collections.abc import Sequence

from runtime.agent.history import History
from runtime.agent.journal import JournalEntry, TaskRetried, get_current_policy
from runtime.agent.loop import Resources, resume_agent
from runtime.agent.outcomes import Outcome
from runtime.policy import RoutingPolicy


def retry_agent(resources: Resources, policy: RoutingPolicy | None = None) -> Outcome:
    """Continue the failed task in the journal with a new budget and new round limits, under `policy` if it is given.

    Raises `ValueError` if the journal is empty or its task has completed.
    """
    if not (entries := resources.journal.entries()):
        raise ValueError("This journal holds no task to retry.")
    if (answer := History(entries).final_answer) and answer.complete:
        raise ValueError("The task in this journal has completed.")
    resources.journal.append(build_retry_entry(entries, policy or get_current_policy(entries)))
    return resume_agent(resources)


def build_retry_entry(entries: Sequence[JournalEntry], policy: RoutingPolicy) -> TaskRetried:
    """Return the entry that continues `entries` under the models and limits of `policy`.

    The efficiency settings determine how the history was rendered, so they stay, except that the context may grow.
    """
    efficiency = get_current_policy(entries).efficiency
    context_tokens = max(efficiency.context_tokens, policy.efficiency.context_tokens)
    efficiency = efficiency.model_copy(update={"context_tokens": context_tokens})
    return TaskRetried(policy.model_copy(update={"efficiency": efficiency}))
