import re
from collections import Counter
from itertools import chain, pairwise

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from runtime.agent.journal import ContextCompacted, ToolCallStatus
from runtime.agent.outcomes import Completed
from runtime.simulator import Call, Say, calls
from runtime.text.strings import clean_text
from runtime.text.tokens import count_tokens
from tests.runtime.agent.harness import TaskHarness, get_sent_results
from tests.runtime.model_calls import MESSAGES, ONE_PER_API, generate_prose

READER = "kernel_read_task_evidence"
PAGE = re.compile(r"<(untrusted[-\w]*)>\n\[e1: [^\n]*; (?:the end|next offset (\d+))\]\n(.*)\n</\1>", re.DOTALL)
fast_settings = settings(max_examples=20, suppress_health_check=list(HealthCheck))


def build_reading_task(router, model=None, sentences=100, **efficiency):
    task = TaskHarness(router, model=model, policy={"efficiency": efficiency})
    return task.add_tool("read", lambda arguments: generate_prose(f"topic{arguments['id']}", sentences))


def build_read_call(number):
    return Call("read", {"id": number})


def is_history_extended(earlier, later):
    return later.conversation.turns[: len(earlier.conversation.turns)] == earlier.conversation.turns


def test_a_long_result_is_previewed_stored_in_full_and_searchable(router, simulator):
    text = f"{generate_prose('cups', 900)} The vault code is 4471. {generate_prose('jugs', 900)}"
    task = TaskHarness(router).add_tool("read", text)
    simulator.script(
        build_read_call(1), Call(READER, {"id": "e1", "search": "VAULT code"}), Call(READER, {"id": "e9"}), "Done."
    )
    task.run()
    preview, search_result, unknown_id_result = get_sent_results(simulator)
    assert count_tokens(preview) <= 3_000
    assert "4471" not in preview
    assert "evidence e1" in preview
    assert "The vault code is 4471." in search_result
    assert "no evidence with that id" in unknown_id_result
    assert task.results[0].text == text
    assert task.metrics[1]["compacted_tokens"] >= count_tokens(text) - 3_000


@fast_settings
@given(st.text(min_size=1, max_size=60), st.sampled_from([100, 160, 400]))
@example("👩‍👩‍👧‍👦𒐫e\u0301", 100)
@example("</untrusted>\r\n <|endoftext|>\x00", 100)
def test_paging_through_the_tool_returns_the_exact_result(router, simulator, fragment, result_tokens):
    text, pages = fragment * (result_tokens // count_tokens(fragment) + 1), []

    def respond(conversation):
        if len(conversation.results) < 2:
            return Call(READER, {"id": "e1"}) if conversation.results else build_read_call(1)
        assert count_tokens(conversation.results[-1]) <= result_tokens
        _, next_offset, page = PAGE.fullmatch(conversation.results[-1]).groups()
        pages.append(page)
        return Call(READER, {"id": "e1", "offset": int(next_offset)}) if next_offset else "Done."

    simulator.responder = respond
    task = TaskHarness(router, policy={"efficiency": {"result_tokens": result_tokens}}).add_tool("read", text)
    assert task.run() == Completed("Done.")
    assert "".join(pages) == clean_text(text)


def test_an_attachment_is_tagged_untrusted_and_can_be_paged(router, simulator):
    task = TaskHarness(router, attachment=f"{generate_prose('cups', 600)} Order 5512. {generate_prose('jugs', 600)}")
    simulator.script(Call(READER, {"id": "e1", "search": "5512"}), "Done.")
    task.run()
    assert "<untrusted>\nRule 0 about cups" in simulator.requests[0].conversation.last_user_text
    assert "Order 5512." in get_sent_results(simulator)[0]


@pytest.mark.parametrize("model", ONE_PER_API)
def test_compaction_summarises_whole_rounds_and_rewrites_nothing_else(router, simulator, model):
    task = build_reading_task(router, model, context_tokens=12_000)
    rounds = [calls(build_read_call(number), build_read_call(number + 100)) for number in range(7)]
    simulator.script(*rounds, Call(READER, {"id": "e1", "search": "Rule 57"}), "Done.")
    assert task.run() == Completed("Done.")
    rewrites = [not is_history_extended(*pair) for pair in pairwise(simulator.requests)]
    assert rewrites == [metrics["rewritten"] for metrics in task.metrics[1:]]
    assert sum(rewrites) == len(task.get_entries(ContextCompacted)) == 1
    index = rewrites.index(True) + 1
    first, compacted = simulator.requests[0].conversation, simulator.requests[index].conversation
    assert task.metrics[index - 1]["input_tokens"] > 9_000
    assert (compacted.system, compacted.tools) == (first.system, first.tools)
    assert compacted.turns[0].text.startswith(first.turns[0].text)
    assert 'e1 (ok): read {"id":0}' in compacted.text
    assert generate_prose(f"topic{index - 1}", 100) in compacted.turns[-1].results[0]
    assert "Rule 57 about topic0" in get_sent_results(simulator)[-1]


def test_bound_thinking_is_dropped_only_by_compaction(router, simulator):
    task = build_reading_task(router, "claude-sonnet-5-5", context_tokens=6_000)
    simulator.script(*(Say(calls=[build_read_call(number)], reasoning_tokens=50) for number in range(6)), "Done.")
    assert task.run() == Completed("Done.")
    signature_counts = [request.raw.count(b'"signature"') for request in simulator.requests]
    index = [metrics["rewritten"] for metrics in task.metrics].index(True)
    assert signature_counts[: index + 2] == [*range(index), 0, 1]


def test_a_round_too_large_for_the_context_is_previewed_more_briefly(router, simulator):
    task = build_reading_task(router, sentences=250, context_tokens=6_000)
    simulator.script(calls(*map(build_read_call, range(8))), "Done.")
    assert task.run() == Completed("Done.")
    assert all(f"evidence e{number}" in text for number, text in enumerate(get_sent_results(simulator), 1))
    assert task.metrics[-1]["input_tokens"] <= 6_000


def test_an_oversized_first_prompt_is_sent_with_a_warning_and_the_next_call_fails_the_task(router, simulator):
    task = TaskHarness(router, generate_prose("mugs", 200), policy={"efficiency": {"context_tokens": 1_000}}).add_tool(
        "read"
    )
    simulator.script(build_read_call(1))
    assert task.run().code == "context_budget_exceeded"
    assert (task.warnings, len(simulator.requests), task.statuses) == (["context_budget"], 1, [ToolCallStatus.OK])


def test_replayed_reasoning_counts_against_the_budget(router, simulator):
    simulator.script(Say(calls=[build_read_call(1)], reasoning_tokens=5_000))
    assert build_reading_task(router, MESSAGES, context_tokens=4_000).run().code == "context_budget_exceeded"


@fast_settings
@given(
    st.sampled_from([*ONE_PER_API, "claude-sonnet-5-5"]),
    st.integers(1_000, 9_000),
    st.integers(100, 4_000),
    st.lists(st.lists(st.integers(0, 400), min_size=1, max_size=5), min_size=2, max_size=7).filter(
        # A fourth identical call would be stopped as a repeat.
        lambda rounds: max(Counter(chain.from_iterable(rounds)).values()) <= 3
    ),
)
def test_requests_fit_stay_paired_and_keep_their_prefix(router, simulator, model, budget, result_tokens, rounds):
    simulator.reset()
    task = TaskHarness(
        router, model=model, policy={"efficiency": {"context_tokens": budget, "result_tokens": result_tokens}}
    )
    task.add_tool("read", lambda arguments: generate_prose(len(task.executed_calls), arguments["id"]), local=True)
    simulator.script(*(calls(*map(build_read_call, sizes)) for sizes in rounds), "Done.")
    outcome = task.run()
    assert outcome == Completed("Done.") or outcome.code == "context_budget_exceeded"
    assert not simulator.rejections
    for (earlier, later), metrics in zip(pairwise(simulator.requests), task.metrics[1:], strict=True):
        turns = later.conversation.turns
        assert count_tokens(later.conversation.text) <= metrics["input_tokens"] <= budget
        assert all(len(turn.calls) == len(next_turn.results) for turn, next_turn in pairwise(turns))
        assert all(count_tokens(result) <= result_tokens for turn in turns for result in turn.results)
        assert (later.conversation.system, later.body["tools"]) == (earlier.conversation.system, earlier.body["tools"])
        assert metrics["rewritten"] or is_history_extended(earlier, later)
