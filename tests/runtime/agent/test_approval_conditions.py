import pytest

from runtime.agent.journal import ToolCallStatus
from runtime.agent.outcomes import Completed, Paused
from runtime.simulator import Call
from runtime.text.input_errors import InvalidInput
from runtime.tools.approvals import Verdict
from runtime.tools.base import Effect, OutcomeUnknown
from runtime.tools.conditions import validate_conditions
from runtime.tools.policy import ApprovalRules, ConditionalRule
from tests.runtime.agent.harness import TaskHarness, get_sent_results

WAITING, DONE = Paused("approval"), Completed("Done.")
REFUND_SCHEMA = {"type": "object", "properties": {"amount": {"type": "number", "minimum": 0}}}
ABOVE_100 = ConditionalRule("shop.*", "args.amount > 100")
CUBIC = "args.items.all(a, args.items.all(b, args.items.all(c, true))) && false"


def find_reason(arguments, destructive=False, **rules):
    return ApprovalRules(**rules).find_approval_reason(["shop.refund"], destructive, arguments=arguments)


def create_refund_task(router, result="ok", **options):
    task = TaskHarness(router, **options).set_rules(require=(ABOVE_100,))
    return task.add_tool("shop.refund", result, Effect.WRITE, REFUND_SCHEMA)


def approve_with(task, arguments):
    task.verdicts[list(task.approval_requests)[-1]] = Verdict("approved", arguments=arguments)
    return task


@pytest.mark.parametrize(("amount", "needs_approval"), [(100, False), (99.5, False), (100.01, True), (10**30, True)])
def test_a_condition_decides_on_the_arguments(amount, needs_approval):
    assert bool(find_reason({"amount": amount}, require=(ABOVE_100,))) == needs_approval
    assert bool(find_reason({"amount": amount}, destructive=True, skip=(ABOVE_100,))) != needs_approval


@pytest.mark.parametrize(
    ("condition", "arguments"),
    [
        ("args.amount > 100", {}),
        ("args.amount > 100", {"amount": "50"}),
        ("args.amount > 100", {"amount": None}),
        ("args.amount", {"amount": 0}),
        ("args.amount", {"amount": 1}),
        ("args.amount >", {"amount": 1}),
        (CUBIC, {"items": list(range(2_000))}),
        ("args.amount > 100", None),
    ],
)
def test_a_condition_that_cannot_be_evaluated_leads_to_approval(condition, arguments):
    rules = (ConditionalRule("shop.refund", condition),)
    assert find_reason(arguments, require=rules)
    assert find_reason(arguments, destructive=True, skip=rules)


def test_a_condition_applies_only_to_its_tool():
    assert find_reason({}, require=(ConditionalRule("mail.*", "args.amount > 100"),)) is None


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("args.amount >", "not valid CEL at line 1, column 14"),
        ("args.amount > 100 and true", "not valid CEL"),
        ("amount > 100", "unknown variable 'amount'"),
        ("len(args.items) > 3", "unknown function 'len'"),
        ("100", "does not use `args`"),
        ("(" * 900 + "args.a" + ")" * 900, "not valid CEL|could not be parsed"),
    ],
)
def test_an_invalid_condition_is_named(condition, cause):
    with pytest.raises(InvalidInput, match=cause):
        validate_conditions({"require[0].when": condition})


def test_macros_type_names_and_functions_are_valid():
    condition = "args.lines.exists(line, line.sku.startsWith('X')) || type(args.to) != string || size(args.lines) > 2"
    validate_conditions({"when": condition})
    rules = (ConditionalRule("*", condition),)
    assert find_reason({"lines": [{"sku": "A"}], "to": "a"}, require=rules) is None
    assert find_reason({"lines": [{"sku": "X1"}], "to": "a"}, require=rules)


def test_only_the_call_above_the_limit_waits(router, simulator):
    simulator.script(Call("shop_refund", {"amount": 40}), Call("shop_refund", {"amount": 150}))
    task = create_refund_task(router)
    assert (task.run(), task.executed_calls) == (WAITING, [("shop.refund", {"amount": 40})])
    assert "args.amount > 100" in task.approval_requests["2.0.0"].reason


@pytest.mark.parametrize("edited", [{"amount": 120}, {}])
def test_edited_arguments_run_once_and_the_model_is_told(router, simulator, edited):
    simulator.script(Call("shop_refund", {"amount": 150}), "Done.")
    task = create_refund_task(router)
    task.run()
    assert approve_with(task, edited).run() == task.run() == DONE
    assert (task.executed_calls, len(task.approval_requests)) == ([("shop.refund", edited)], 1)
    expected_json = '{"amount":120}' if edited else "{}"
    assert f"changed the arguments of shop.refund to {expected_json}" in get_sent_results(simulator)[0]


def test_invalid_edited_arguments_do_not_run(router, simulator):
    simulator.script(Call("shop_refund", {"amount": 150}), "Done.")
    task = create_refund_task(router)
    task.run()
    assert approve_with(task, {"amount": -1}).run() == DONE
    assert (task.executed_calls, task.statuses) == ([], [ToolCallStatus.REFUSED])


def test_an_edited_write_with_an_unknown_outcome_is_not_repeated_without_approval(router, simulator):
    simulator.script(Call("shop_refund", {"amount": 150}), Call("shop_refund", {"amount": 90}))
    task = create_refund_task(router, OutcomeUnknown("No response."))
    task.run()
    assert approve_with(task, {"amount": 90}).run() == WAITING
    assert (len(task.executed_calls), task.approval_requests["2.0.0"].in_doubt) == (1, True)


def test_an_edit_stops_a_script_before_it_acts_on_its_own_arguments(router, simulator):
    code = "await shop_refund(amount=150)\nawait mail_send(id=150)\nfinal_answer('Refunded 150.')"
    simulator.script(Call("kernel_run_script", {"code": code}), "Done.")
    task = create_refund_task(router, policy={"efficiency": {"scripts": "always"}})
    task.add_tool("mail.send", effect=Effect.WRITE).run()
    assert approve_with(task, {"amount": 120}).run() == DONE
    assert task.executed_calls == [("shop.refund", {"amount": 120})]
    assert 'changed the arguments of shop.refund to {"amount":120}' in get_sent_results(simulator)[0]
