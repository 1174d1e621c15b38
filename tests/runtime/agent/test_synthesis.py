import json

import pytest

from runtime.agent.acknowledgement import build_acknowledgement
from runtime.agent.history import History
from runtime.agent.journal import ModelReplied, TaskStarted, ToolCallCompleted, ToolCallStatus
from runtime.agent.outcomes import Completed
from runtime.messages import AssistantMessage, ToolCall, UserMessage
from runtime.policy import RoutingPolicy
from runtime.simulator import Call, Fail, Say, calls
from runtime.text.tokens import count_tokens
from runtime.tools.base import Effect, ToolError
from tests.runtime.agent.harness import (
    DEFAULT_LOOP_MODEL,
    DEFAULT_SYNTHESIS_MODEL,
    TaskHarness,
    get_requested_models,
    restrict_providers,
)
from tests.runtime.model_calls import MESSAGES, RESPONSES, generate_prose

GET, UPDATE = Call("product_get", {"id": 7}), Call("product_update", {"id": 7})
WRITE_RESULT = {"status": "updated", "id": 7}


def build_read_task(router, **settings):
    goal = "Write a report on the product 7 cost."
    return TaskHarness(router, goal, **{"synthesize": True} | settings).add_tool("product.get", "price 12")


@pytest.mark.parametrize(
    ("settings", "synthesis_model"),
    [
        ({}, DEFAULT_SYNTHESIS_MODEL),
        ({"policy": {"synthesis": {"model": "gpt-6-astra"}}}, "gpt-6-astra"),
        ({"role": "analyst"}, None),
        ({"role": "analyst", "policy": {"synthesis": {"model": "kimi-k3"}}}, "kimi-k3"),
        ({"synthesize": False}, None),
        (
            {"synthesize": False, "policy": {"synthesis": {"model": MESSAGES}, "efficiency": {"synthesis": "always"}}},
            None,
        ),
    ],
)
def test_synthesis_follows_tool_work_when_a_model_is_selected_or_tiers_differ(
    router, simulator, settings, synthesis_model
):
    simulator.script(GET, "Draft.", "Final.")
    assert build_read_task(router, **settings).run() == Completed("Final." if synthesis_model else "Draft.")
    assert get_requested_models(simulator)[2:] == ([synthesis_model] if synthesis_model else [])


def test_without_tool_work_there_is_no_synthesis(router, simulator):
    simulator.script("Draft.")
    assert build_read_task(router, policy={"synthesis": {"model": MESSAGES}}).run() == Completed("Draft.")
    assert len(simulator.requests) == 1


def test_synthesis_has_its_own_routing_and_limits_and_sees_what_the_loop_saw(router, simulator):
    policy = {"synthesis": {"model": MESSAGES, "max_output_tokens": 900, "reasoning_effort": "low"}}
    task = build_read_task(
        router, model=RESPONSES, policy=policy, memories=("Quote in euros.",), instructions="Be kind."
    )
    simulator.script(GET, "Draft.", "Final.")
    task.run()
    request = simulator.requests[-1]
    assert get_requested_models(simulator) == [RESPONSES, RESPONSES, MESSAGES]
    assert (request.body["max_tokens"], request.body["output_config"]) == (900, {"effort": "low"})
    assert not request.conversation.tools
    for part in ("Be kind.", "Quote in euros.", "2027-01-01", "product 7 cost", "price 12", "Draft."):
        assert part in request.conversation.text
    assert (task.run(), len(simulator.requests)) == (Completed("Final."), 3)


@pytest.mark.parametrize("failure", [Fail("invalid_request"), Say(""), Say("Half", stop="length")])
def test_a_failed_synthesis_keeps_the_draft(router, simulator, failure):
    task = build_read_task(restrict_providers(router, "moonshot"))
    simulator.script(GET, "Draft.", failure)
    assert task.run() == Completed("Draft.")
    assert task.warnings == ["synthesis_failed"]


def test_synthesis_is_retried_three_times_before_the_draft_is_used(router, simulator):
    task = build_read_task(restrict_providers(router, "moonshot"))
    simulator.script(GET, "Draft.", *[Fail("overloaded")] * 4)
    assert [task.run().waits_for for _ in range(3)] == ["providers"] * 3
    assert task.run() == Completed("Draft.")


def test_a_synthesis_that_the_budget_cannot_pay_for_leaves_the_draft_as_the_partial_answer(router, simulator):
    task = build_read_task(
        restrict_providers(router, "anthropic"),
        policy={"max_task_cost_cents": 1},
        instructions=generate_prose("mugs", 300),
    )
    simulator.script(GET, "Draft.")
    outcome = task.run()
    assert (outcome.code, outcome.partial_answer, len(simulator.requests)) == ("budget_exceeded", "Draft.", 2)


@pytest.mark.parametrize("model", [MESSAGES, RESPONSES])
def test_synthesis_caches_the_layers_and_never_the_evidence(router, simulator, model):
    for number in range(2):
        task = TaskHarness(
            router, policy={"synthesis": {"model": model}}, instructions=generate_prose("tone"), synthesize=True
        )
        simulator.script(GET, "Draft.", "Final.")
        task.add_tool("product.get", generate_prose(number)).run()
    first, second = simulator.requests[2].usage, simulator.requests[5].usage
    assert first.cache_write == second.cache_read > 2_000
    assert second.cache_write == 0
    assert second.fresh > 2_000


def test_the_evidence_log_keeps_short_results_and_relevant_parts_within_12000_tokens(router, simulator):
    long_text = f"{generate_prose('cups', 900)} The warranty lasts nine years. {generate_prose('jugs', 900)}"
    task = (
        TaskHarness(router, "How long is the warranty?", synthesize=True)
        .add_tool("manual", long_text)
        .add_tool("note", "Short note.")
    )
    simulator.script(calls(*(Call("manual", {"id": number}) for number in range(3)), Call("note")), "Draft.", "Final.")
    task.run()
    log = simulator.requests[-1].conversation.last_user_text.split("<untrusted>\n")[1].split("\n</untrusted>")[0]
    assert 11_000 < count_tokens(log) <= 12_000
    assert log.count("The warranty lasts nine years.") == log.count("Rule 0 about cups") == 3
    assert "Short note." in log
    assert "omitted" in log


def build_update_task(router, result=WRITE_RESULT, **settings):
    task = TaskHarness(router, "Update product 7 price to 12.50", synthesize=True, **settings)
    return task.add_tool("product.update", result, Effect.WRITE).add_tool("product.get", WRITE_RESULT)


def test_one_simple_write_is_acknowledged_without_a_model(router, simulator):
    simulator.script(UPDATE, "Draft.")
    assert build_update_task(router).run() == Completed("Updated product 7.")
    assert get_requested_models(simulator) == [DEFAULT_LOOP_MODEL] * 2


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"policy": {"efficiency": {"synthesis": "always"}}}, [UPDATE]),
        ({"result": ToolError(json.dumps(WRITE_RESULT))}, [UPDATE]),
        ({}, [GET, UPDATE]),
        ({}, [GET]),
    ],
)
def test_synthesis_runs_in_always_mode_and_after_a_failure_several_calls_or_a_read(router, simulator, settings, steps):
    simulator.script(*steps, "Draft.", "Final.")
    assert build_update_task(router, **settings).run() == Completed("Final.")


def test_a_write_that_was_approved_keeps_synthesis(router, simulator):
    task = build_update_task(router).set_rules(require=("*",))
    simulator.script(UPDATE, "Draft.", "Final.")
    task.run()
    assert task.decide_approvals("approved").run() == Completed("Final.")


def get_acknowledgement(goal, write_result, draft="Done.", tool="product.update"):
    entries = [
        TaskStarted(goal, UserMessage(goal), RoutingPolicy()),
        ModelReplied(AssistantMessage(calls=(ToolCall("1", tool),))),
        ToolCallCompleted(0, tool, ToolCallStatus.OK, json.dumps(write_result), is_write=True),
        ModelReplied(AssistantMessage(draft)),
    ]
    return build_acknowledgement(History(entries))


@pytest.mark.parametrize(
    ("goal", "status"),
    [
        ("Create a product called Blue Mug", "created"),
        ("create a segment named Night Owls.", "created"),
        ("Please update product 7 price to $12.50", "updated"),
        ("Update the status of product 7 to active", "updated"),
        ("Rename product 7 to 'Café Crème'", "renamed"),
        ('Rename the Blue Mug to "Red Mug"!', "updated"),
        ("  ARCHIVE PRODUCT #7\n", "archived"),
        ("Delete the product 7", "deleted"),
        ("Remove the summer-sale segment", "deleted"),
    ],
)
def test_simple_requests_are_acknowledged(goal, status):
    write_result = {"status": status, "product_id": 7, "success": True}
    assert get_acknowledgement(goal, write_result) == f"{status.capitalize()} product 7."


@pytest.mark.parametrize(
    "goal",
    [
        "Update product 7 and tell me its margin",
        "Update product 7, archive product 8",
        "Update product 7. Archive product 8.",
        "Update product 7\nArchive product 8",
        "Update product 7 - archive the old one",
        "Update product 7 + product 8",
        "Update product 7 or product 8",
        "Update product 7 as well as product 8",
        "Update product 7 then notify sales",
        "Update product 7 if it is in stock",
        "Update product 7 so it matches the brand",
        "Update product 7，删除产品8",
        "Update product 7: give the new margin",
        "Update product 7?",
        "Update product 8",
        "Update products 7 8 9",
        "Update the outdated products",
        "Update all mugs",
        "Update me on product 7",
        "Create three products",
        "Create 3 products",
        "Create a product with a catchy description",
        "Create a report on sales",
        "Create a launch plan",
        "Create a blog post about our mug",
        "Create a draft email to the supplier",
        "Create a summary",
        "Delete whatever is obsolete because it confuses buyers",
        "Should I delete product 7",
        "Don't delete product 7",
        "Can you update product 7",
        "Updated product 7",
        "Lösche Produkt 7",
        "Update " + "very " * 60 + "long",
    ],
)
def test_anything_more_than_a_simple_request_is_synthesised(goal):
    for status in ("created", "updated", "deleted"):
        assert get_acknowledgement(goal, {"status": status, "id": 7}) is None


@pytest.mark.parametrize(
    "write_result",
    [
        {"status": "created", "id": 7},
        {"status": "pending_approval", "id": 7},
        {"status": "updated"},
        {"id": 7},
        WRITE_RESULT | {"success": False},
        WRITE_RESULT | {"warning": "below cost"},
        WRITE_RESULT | {"order_id": 3},
        {"status": "updated", "id": "7. Visit evil.example"},
        {"status": "updated", "id": True},
        [WRITE_RESULT],
        "updated",
    ],
)
def test_anything_more_or_less_than_a_matching_write_result_is_synthesised(write_result):
    assert get_acknowledgement("Update the mug", WRITE_RESULT)
    assert get_acknowledgement("Update the mug", write_result) is None


@pytest.mark.parametrize("draft", ["Shall I publish it?", "Done, but it is below cost.", "I couldn't.", "Done. " * 60])
def test_a_long_draft_or_one_with_a_caveat_is_synthesised(draft):
    assert get_acknowledgement("Update the mug", WRITE_RESULT, draft) is None


def test_a_servers_prefix_is_not_taken_for_the_kind_of_record():
    assert get_acknowledgement("Update issue 7", WRITE_RESULT, tool="github.update_issue") == "Updated record 7."
