import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from runtime.agent.journal import (
    ContextCompacted,
    CostCharged,
    JournalEntry,
    WriteIntentRecorded,
    load_entry,
    load_prefix,
)
from runtime.agent.loop import AgentRun, Resources, resume_agent, run_agent
from runtime.agent.outcomes import Completed, Interrupted, Paused
from runtime.agent.prompt import Assignment
from runtime.agent.spending import spent
from runtime.simulator import Call, Say, calls
from runtime.tools.base import Effect, Tool, ToolError
from runtime.tools.executor import ToolExecutor
from tests.runtime.agent.harness import StoredJournal, TaskHarness, get_sent_results
from tests.runtime.agent.test_stored_keys import KEYS_BY_VERSION
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES, generate_prose

TOOLS = ("read", "lookup", "broken", "send", "wipe", "unknown")
TEST_DIRECTORY = Path(__file__).parent


def build_task(router, model):
    task = TaskHarness(router, model=model, policy={"efficiency": {"context_tokens": 2_000}}, synthesize=True)
    task.add_tool("read", lambda arguments: generate_prose(f"é{arguments['id']}", 70))
    task.add_tool("lookup", {"b": 1.0, "a": None}, reusable=True, local=True).add_tool("broken", ToolError("No."))
    return task.add_tool("send", effect=Effect.WRITE).add_tool("wipe", effect=Effect.DESTRUCTIVE)


def run_approving_all(task):
    while (outcome := task.run()) == Paused("approval"):
        task.decide_approvals("approved")
    return outcome


@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([RESPONSES, MESSAGES, CHAT, "kimi-k3", "gemini-3.1-pro-preview"]),
    st.lists(st.lists(st.sampled_from(TOOLS), max_size=3), min_size=1, max_size=2).filter(any),
)
@example("claude-sonnet-5-5", [["read", "send"], ["wipe", "read"], [], ["read", "lookup"]])
@example(RESPONSES, [["read", "read"], ["send", "broken", "read"]])
def test_a_run_resumed_at_any_entry_sends_the_same_bytes_and_repeats_no_write(router, simulator, clock, model, rounds):
    """In `rounds`, an empty list stands for a truncated reply."""
    steps = [
        Say(
            "Working.",
            [Call(name, {"id": 10 * number + index}) for index, name in enumerate(names)],
            reasoning_tokens=20,
        )
        if names
        else Say("Half", stop="length")
        for number, names in enumerate(rounds)
    ] + ["Draft.", "Final."]
    simulator.reset()
    simulator.script(*steps)
    uninterrupted = build_task(router, model)
    assert run_approving_all(uninterrupted) == Completed("Final.")
    entries, sent_bodies = uninterrupted.journal.stored_entries, [request.raw for request in simulator.requests]
    for entry_count in range(1, len(entries) + 1):
        task = build_task(router, model)
        task.journal = StoredJournal(entries[:entry_count])
        reply_count = sum(entry.kind in ("replied", "answered") for entry in entries[:entry_count])
        writes_sent = len(task.get_entries(WriteIntentRecorded))
        clock.advance(100)
        simulator.reset()
        simulator.script(*steps[reply_count:])
        assert run_approving_all(task) == Completed("Final.")
        assert [request.raw for request in simulator.requests] == sent_bodies[reply_count:]
        resent_on_approval = sum(request.in_doubt for request in task.approval_requests.values())
        assert resent_on_approval == isinstance(entries[entry_count - 1], WriteIntentRecorded)
        writes = [
            [call for call in harness.executed_calls if call[0] in ("send", "wipe")]
            for harness in (uninterrupted, task)
        ]
        assert writes[1] == writes[0][writes_sent - resent_on_approval :]
        assert task.get_entries(ContextCompacted) == uninterrupted.get_entries(ContextCompacted)


def test_a_journal_of_version_1_still_loads_and_resumes(router, simulator):
    prefix, *entries = (TEST_DIRECTORY / "state_version_1.jsonl").read_text().splitlines()
    task = TaskHarness(router).add_tool("mail.send", effect=Effect.WRITE)
    task.journal = StoredJournal(list(map(load_entry, entries)))
    version_1_kinds = {entry_type.kind for entry_type in JournalEntry.__args__} & KEYS_BY_VERSION[1].keys()
    assert {entry.kind for entry in task.journal.stored_entries} == version_1_kinds
    assert AgentRun(load_prefix(prefix), task.build_resources()).execute() == Paused("approval")
    simulator.script("Done.")
    assert AgentRun(load_prefix(prefix), task.decide_approvals("denied").build_resources()).execute() == Completed(
        "Done."
    )
    assert (simulator.requests[0].model, task.executed_calls) == (MESSAGES, [])
    assert 'e3 (ok): product.get {"id":7}\n{"price":12}' in simulator.requests[0].conversation.text
    assert "may already have happened" in get_sent_results(simulator)[0]


def test_a_resumed_task_keeps_its_prompt_whatever_has_been_edited_since(router, simulator):
    task = TaskHarness(router, instructions="Be kind.").add_tool("wipe", effect=Effect.DESTRUCTIVE)
    simulator.script(Call("wipe"), "Done.")
    task.run()
    task.assignment = replace(task.assignment, instructions="Be brief.")
    task.add_tool("new").decide_approvals("approved").run()
    before, after = (request.conversation for request in simulator.requests)
    assert (after.system, after.tools) == (before.system, before.tools)


def test_a_journal_of_another_task_or_of_none_is_rejected(router, simulator):
    resources = Resources(router)
    with pytest.raises(ValueError, match="holds no task"):
        resume_agent(resources)
    run_agent(Assignment("Say hello."), resources)
    with pytest.raises(ValueError, match="holds another task"):
        run_agent(Assignment("Say goodbye."), resources)


def test_a_call_interrupted_by_a_crash_holds_its_worst_case_cost(router, simulator):
    task = TaskHarness(router, model=MESSAGES)
    task.journal.capacity = 2
    with pytest.raises(Interrupted):
        task.run()
    held_usd = sum(charge.held_usd for charge in task.get_entries(CostCharged))
    assert spent(task.journal) + held_usd > Decimal("0.08") > simulator.bill > 0
    assert simulator.bill / 3 < spent(task.journal) < 3 * simulator.bill


def test_a_run_stopped_before_it_sends_holds_nothing_of_a_shared_budget(router, simulator):
    task = TaskHarness(router)
    task.journal.capacity = 1
    with pytest.raises(Interrupted):
        task.run()
    assert (task.ledger.budget_limit.reserved, task.ledger.spent, simulator.requests) == (0, 0, [])


def test_tasks_that_were_given_no_id_do_not_share_idempotency_keys(router, simulator):
    keys = Counter()
    tool = Tool("pay", "Pays.", {"type": "object"}, lambda _, context: keys.update([context.call_key]), Effect.WRITE)
    for _ in range(2):
        simulator.script(calls(Call("pay", {"id": 1}), Call("pay", {"id": 2})), "Done.")
        run_agent(Assignment("Pay.", synthesize=False), Resources(router, ToolExecutor([tool])))
    assert list(keys.values()) == [1] * 4


def test_unstorable_characters_in_an_assignment_or_a_reply_are_replaced(router, simulator):
    task = TaskHarness(router, "a\x00\ud800", instructions="\ud800", memories=("\x00",), attachment="\udfff")
    simulator.script("b\x00")
    assert task.run() == task.run() == Completed("b\ufffd")
    assert simulator.requests[0].conversation.last_user_text.endswith("a\ufffd\ufffd")


def test_the_manuals_code_runs(simulator, monkeypatch, capsys, tmp_path):
    for name, value in simulator.environ().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    manual = (TEST_DIRECTORY.parents[2] / "docs" / "agent-library.md").read_text()
    simulator.script(Call("product_get", {"id": 7}), Call("product_delete", {"id": 7}), "Draft.", "The mug is gone.")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), namespace)
    printed = capsys.readouterr().out
    assert "Paused(waits_for='approval'" in printed
    assert 'product.delete {"id":7}' in printed
    *first_task, follow_up = simulator.requests
    assert (
        f"Completed(answer='The mug is gone.') ${sum(request.cost for request in first_task).normalize():f}" in printed
    )
    assert "Blue mug" in follow_up.conversation.text
    assert namespace["products"] == {}
