"""`kernel.run_script`: what a script can do, what the model learns from it, and its limits."""

import os
import signal
import threading
from pathlib import Path

import pytest

from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.outcomes import Completed
from runtime.catalogue.schema import ScriptLimits
from runtime.simulator import Call, Say
from runtime.tools.base import Effect, OutcomeUnknown, ToolError
from tests.runtime.agent.harness import TaskHarness, get_sent_results
from tests.runtime.model_calls import CHAT, MESSAGES, RESPONSES


def build_script_reply(code):
    return Say(calls=[Call("kernel_run_script", {"code": code})])


def build_task(router, scripts="always", **options):
    task = TaskHarness(router, policy={"efficiency": {"scripts": scripts}}, **options)
    task.add_tool("order.get", lambda arguments: {"id": arguments["id"], "total": 10 * arguments["id"], "note": "BULK"})
    return task.add_tool("order.cancel", {"status": "cancelled"}, Effect.WRITE)


@pytest.fixture
def task(router):
    return build_task(router)


@pytest.fixture
def run_script(task, simulator):
    """Run a task of one script, and return the script's result."""

    def run(code):
        simulator.script(build_script_reply(code), "Done.")
        assert task.run() == Completed("Done.")
        return task.results[-1]

    return run


def set_limits(router, **limits):
    settings = router.catalogue.runtime.model_copy(update={"scripts": ScriptLimits(**limits)})
    router.catalogue = router.catalogue.model_copy(update={"runtime": settings})


@pytest.mark.parametrize("model", [CHAT, MESSAGES, RESPONSES])
def test_only_the_value_enters_the_context(router, simulator, model):
    task = build_task(router, model=model)
    code = "orders = [await order_get(id=n) for n in (1, 2, 3)]\n{'sum': sum(order['total'] for order in orders)}"
    simulator.script(build_script_reply(code), "60.")

    assert task.run() == Completed("60.")
    assert get_sent_results(simulator) == ['<untrusted>\n{"sum":60}\n</untrusted>']
    assert b"BULK" not in simulator.requests[-1].raw
    assert [metrics["script_tokens"] > 25 for metrics in task.metrics] == [False, True]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("'plain text'", "plain text"),
        ("print('a', 1)\n[2]", "a 1\n[2]"),
        ("x = 1", "The script returned nothing."),
        ("await order_cancel(id=1)\nx = await order_cancel(id=2)", "Writes done: order.cancel (2)"),
        ("[next((n for n in (1, 2) if n > 1)), next((n for n in ()), None)]", "[2,null]"),
        (
            "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n[P(1), ValueError('No.')]",
            '[{"x":1},"ValueError: No."]',
        ),
        ("return (await order_get(id=2))['total']", "20"),
        ("async def main():\n    return (await order_get(id=2))['id']\nasyncio.run(main())", "2"),
        ("functions = {'get': order_get}\n(await functions['get'](id=4))['id']", "4"),
        ("(await kernel_call_task_tool(name='order.get', arguments={'id': 5}))['id']", "5"),
        ("[(await order_get(id=1))['id'] for _ in range(6)]", "[1,1,1,1,1,1]"),
        (
            "import decimal, datetime\n[{3, 1}, decimal.Decimal('1.50'), datetime.date(2020, 1, 2)]",
            '[[1,3],"1.50","2020-01-02"]',
        ),
        ("import time\ntime.sleep(1000)\nawait asyncio.sleep(1000)\n1", "1"),
    ],
)
def test_value_of_a_script(run_script, code, expected):
    result = run_script(code)

    assert (result.status, result.text) == ("ok", expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Not JSON", "Not JSON"),
        ("NaN", "NaN"),
        ("1.10", "1.10"),
        ('["\\ud83d"]', '["\ufffd"]'),
        ('{"n": 123456789012345678901234567890}', '{"n":123456789012345678901234567890}'),
    ],
)
def test_result_arrives_parsed_only_if_it_is_json(task, run_script, text, expected):
    task.add_tool("notes-v2.read", text)

    assert run_script("await notes_v2_read()").text == expected


def test_example_of_the_manual(router, simulator):
    page = (Path(__file__).parents[3] / "docs" / "scripts.md").read_text()
    task = TaskHarness(router, policy={"efficiency": {"scripts": "always"}})
    task.add_tool("get_user", {"orders": [1, 2, 3]}, parameters={"type": "object"})
    task.add_tool("order.get", lambda arguments: arguments | {"status": "pending" if arguments["id"] > 1 else "sent"})
    task.add_tool("order.cancel", effect=Effect.WRITE)
    simulator.script(build_script_reply(page.split("```python\n")[1].partition("```")[0]))

    assert task.run() == Completed("Cancelled 2 orders.")
    assert task.executed_calls[-2:] == [("order.cancel", {"id": 2}), ("order.cancel", {"id": 3})]


def test_deeply_nested_result_does_not_fail_the_task(task, run_script):
    task.add_tool("nested", "[" * 5_000 + "]" * 5_000)

    assert run_script("await nested()\n1").text == "1"


def test_function_name_shared_by_two_tools_calls_neither(task, run_script):
    task.add_tool("send-mail").add_tool("send_mail")

    assert "NameError" in run_script("await send_mail()").text
    assert task.executed_calls == []


def test_gathered_reads_run_concurrently(task, run_script):
    barrier = threading.Barrier(4, timeout=10)
    task.add_tool("meet", lambda arguments: barrier.wait() * 0 + arguments["id"])
    code = """
async def double(n):
    return await meet(id=n) + await meet(id=n)
await asyncio.gather(*[double(n) for n in range(4)])"""

    assert run_script(code).text == "[0,2,4,6]"


def test_call_runs_only_when_awaited(task, run_script):
    result = run_script(
        "cancellation = order_cancel(id=1)\nif (await order_get(id=1))['total'] > 99:\n    await cancellation"
    )

    assert task.executed_calls == [("order.get", {"id": 1})]
    assert "without awaiting 1 calls, which did not run: order_cancel" in result.text


def test_script_reads_earlier_evidence_whole(task, simulator):
    task.add_tool("export", [{"n": n} for n in range(20_000)])
    code = "sum(row['n'] for row in await kernel_read_task_evidence(id='e1'))"
    simulator.script(Say(calls=[Call("export", {})]), build_script_reply(code), "Done.")

    task.run()

    assert task.results[-1].text == str(sum(range(20_000)))


def test_error_names_the_line_the_cause_and_the_calls(task, simulator):
    code = "order = await order_get(id=1)\nawait order_cancel(id=1)\norder['price']"
    repair = "(await kernel_read_task_evidence(id='e1.1'))['total']"
    simulator.script(build_script_reply(code), build_script_reply(repair), "Done.")

    task.run()

    error, repaired = get_sent_results(simulator)
    assert "Line 3: order['price']\nKeyError: price\n" in error
    assert 'e1.1 order.get {"id":1}: ok\ne1.2 order.cancel {"id":1}: ok' in error
    assert repaired == "<untrusted>\n10\n</untrusted>"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("x = 1\ny = (", "Line 2"),
        ("await order_find(id=1)", "NameError: name 'order_find' is not defined"),
        ("await order_get(1)", "Line 1: await order_get(1)\nTypeError: order_get() takes keyword arguments only."),
        ("await order_get(id=len)", "has no JSON form"),
        ("await order_cancel(id=f'{order_get(id=1)}')", "a call that lacks await"),
        ("await order_get(id='one')", "RuntimeError: id: "),
        ("await kernel_run_script(code='1')", "a script cannot run another script"),
        ("await kernel_call_task_tool(name='kernel.run_script', arguments={'code': '1'})", "cannot run another script"),
        (
            "async def main():\n    await order_cancel(id=1)\nmain()\nfinal_answer('Done.')",
            "Line 3: this call lacks await",
        ),
        ("await order_cancel(id=1)\norder_cancel(id=2)", "Line 2: this call lacks await"),
        ("async def main():\n    await order_cancel(id=1)\n[asyncio.gather(main())]", "a call that lacks await"),
        ("async def get_id():\n    return 1\nawait order_cancel(id=f'#{get_id()}')", "a call that lacks await"),
        ("await order_cancel(id={1: 2}.keys())", "convert that with list()"),
        ("from decimal import Decimal\n{Decimal('NaN'), Decimal(1)}", "its value cannot be returned"),
        ("float('nan')", "its value cannot be returned"),
        ("open('notes.txt').read()", "PermissionError"),
        ("import os\nos.environ", "not supported"),
        ("import socket", "ModuleNotFoundError"),
        ("_create_call('unknown', (), {})", "NameError"),
        ("await _await_call(7)", "NameError"),
    ],
)
def test_failed_script_runs_no_tool(task, run_script, code, cause):
    result = run_script(code)

    assert result.status == "error"
    assert cause in result.text
    assert task.executed_calls == []


def test_policy_applies_to_each_call_and_a_caught_refusal_is_reported(task, run_script):
    task.set_rules(deny=("order.cancel",))

    result = run_script("try:\n    await order_cancel(id=1)\nexcept RuntimeError:\n    pass\n'All cancelled.'")

    assert task.executed_calls == []
    assert result.text == 'All cancelled.\nCalls that did not succeed:\ne1.1 order.cancel {"id":1}: refused'


def test_rule_changed_during_a_script_applies_to_its_next_call(task, run_script):
    task.add_tool("revoke", lambda _: bool(task.set_rules(deny=("order.*",))))

    assert "order.cancel cannot be used" in run_script("await revoke()\nawait order_cancel(id=1)").text


def test_caught_error_of_a_read_is_not_reported(task, run_script):
    task.add_tool("find", ToolError("Not found."))

    assert run_script("try:\n    await find()\nexcept RuntimeError as error:\n    print(error)").text == "Not found."


def test_rerun_of_a_failed_script_repeats_no_write(task, simulator):
    code = "for n in (1, 2):\n    await order_cancel(id=n)\n"
    replies = build_script_reply(code + "1 / 0"), build_script_reply(code), Say(calls=[Call("order_cancel", {"id": 1})])
    simulator.script(*replies, "Done.")

    task.run()

    assert "succeeded in an earlier script; its result is e1.1" in get_sent_results(simulator)[1]
    assert [arguments["id"] for _, arguments in task.executed_calls] == [1, 2, 1]


def test_rerun_of_a_successful_script_repeats_no_write(task, simulator):
    code = "results = [await order_cancel(id=n) for n in (1, 2)]"
    direct_repeat = Say(calls=[Call("order_cancel", {"id": 2})])
    simulator.script(build_script_reply(code), build_script_reply(f"{code}\nresults"), direct_repeat, "Done.")

    task.run()

    assert task.statuses == ["ok", "ok", "ok", "repeated", "error", "repeated"]
    assert len(task.executed_calls) == 2


def test_evidence_that_is_read_whole_counts_towards_the_limit(router, task, simulator):
    set_limits(router, characters=500_000)
    task.add_tool("export", "word " * 40_000)
    code = "len(await asyncio.gather(*[kernel_read_task_evidence(id='e1') for _ in range(3)]))"
    simulator.script(Say(calls=[Call("export", {})]), build_script_reply(code), "Done.")

    task.run()

    assert "at most 500000 characters" in task.results[-1].text


def test_sandbox_that_cannot_start_fails_only_the_script(run_script, monkeypatch, tmp_path):
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "missing"))

    assert "could not start" in run_script("1").text


def test_retry_loop_needs_approval_after_an_unknown_outcome(task, simulator):
    task.add_tool("pay", OutcomeUnknown("Timed out."), Effect.WRITE)
    simulator.script(
        build_script_reply("for _ in range(3):\n    try:\n        await pay(id=1)\n    except Exception:\n        pass")
    )

    assert task.run().waits_for == "approval"
    assert len(task.executed_calls) == 1
    assert [request.in_doubt for request in task.approval_requests.values()] == [True]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("while True:\n    try:\n        sum(range(1000))\n    except BaseException:\n        pass", "time limit"),
        ("rows = []\nwhile True:\n    rows.append('x' * 10**6)", "MemoryError"),
        ("print('x' * 2_000_000)", "MemoryError"),
        ("'x' * 2_000_000", "over the limit of 1000000 characters"),
        ("x = ['a' * 100]\nfor _ in range(60):\n    x = [x, x]\nx", "over the limit of 1000000 characters"),
        ("x = ['a' * 100]\nfor _ in range(60):\n    x = [x, x]\nawait order_get(id=x)", "over the limit of 1000000"),
        ("raise ValueError('x' * 2_000_000)", "ValueError, with a message of over"),
        ("def recurse():\n    recurse()\nrecurse()", "RecursionError"),
        (
            "while True:\n    try:\n        await order_get(id=1)\n    except BaseException:\n        pass",
            "at most 20 calls",
        ),
        ("while True:\n    call = order_get(id=1)", "at most 20 calls"),
        ("while True:\n    await large()", "at most 50000 characters"),
    ],
)
def test_runaway_script_fails_and_the_task_goes_on(router, task, run_script, code, cause):
    set_limits(router, cpu_seconds=0.3, memory_mb=32, calls=20, characters=50_000)
    task.add_tool("large", "x" * 20_000)

    result = run_script(code)

    assert result.status == "error"
    assert cause in result.text[:300]
    assert len(task.executed_calls) <= 20


def test_time_limit_covers_the_workers_conversion_of_arguments(router, run_script):
    set_limits(router, cpu_seconds=0.5)
    code = """
value = [0]
for _ in range(40):
    value = [value, value]
while True:
    try:
        await order_get(id=value)
    except TypeError:
        pass"""

    assert run_script(code).text.startswith("The script exceeded its time limit.")


def test_script_reads_a_result_of_several_megabytes(task, run_script):
    task.add_tool("export", [{"id": number, "name": "x" * 40} for number in range(100_000)])

    assert run_script("len(await export())").text == "100000"


def test_call_limit_covers_all_scripts_of_a_task(router, task, simulator):
    set_limits(router, calls=5)
    simulator.script(
        *(build_script_reply(f"[await order_get(id=n) for n in range({count})]") for count in (3, 4)), "Done."
    )

    task.run()

    assert len(task.executed_calls) == 5


def test_gather_may_exceed_the_limit_of_one_reply(run_script):
    assert run_script("len(await asyncio.gather(*[order_get(id=n) for n in range(300)]))").text == "300"


def test_script_is_replayed_after_its_sandbox_is_killed(task, run_script):
    def kill_sandbox(arguments):
        children = Path(f"/proc/{os.getpid()}/task").glob("*/children")
        process_ids = [int(text) for path in children for text in path.read_text().split()]
        (sandbox_id,) = (pid for pid in process_ids if Path(f"/proc/{pid}/comm").read_text() == "monty\n")
        os.kill(sandbox_id, signal.SIGKILL)

    task.add_tool("kill", kill_sandbox, Effect.WRITE)

    assert run_script("await order_cancel(id=1)\nawait kill()\n'Finished.'").text.startswith("Finished.\n")
    assert [name for name, _ in task.executed_calls] == ["order.cancel", "kill"]


def test_synthesis_sees_the_value_and_the_writes_but_not_the_reads(router, simulator):
    task = build_task(router, synthesize=True)
    code = "await order_cancel(id=7)\n(await order_get(id=7))['total'] + 1"
    simulator.script(build_script_reply(code), "Draft.", "Final.")

    assert task.run() == Completed("Final.")
    prompt = simulator.requests[-1].conversation.last_user_text
    assert 'e1.1 (ok): order.cancel {"id":7}' in prompt
    assert "\n71\n" in prompt
    assert "BULK" not in prompt


def test_final_answer_ends_the_script_and_the_task(task, simulator):
    code = "print('Ignored.')\nfinal_answer(f\"Total: {(await order_get(id=2))['total']}\")\nawait order_cancel(id=2)"
    simulator.script(build_script_reply(code))

    assert task.run() == task.run() == Completed("Total: 20")
    assert (len(simulator.requests), task.executed_calls) == (1, [("order.get", {"id": 2})])
    *_, results, reply = Context(History(task.journal.entries())).handed_on("Total: 20")
    assert (results.results[0].text, reply.text) == (
        "<untrusted>\nTotal: 20\n</untrusted>",
        "(That result was my answer.)",
    )


@pytest.mark.parametrize(
    ("code", "other_calls"),
    [
        ("try:\n    await order_cancel(id='x')\nexcept RuntimeError:\n    pass\nfinal_answer('Cancelled.')", []),
        ("call = order_cancel(id=1)\nfinal_answer('Cancelled.')", []),
        ("final_answer('Cancelled.')", [Call("order_cancel", {"id": 1})]),
        ("final_answer(' ')", []),
        ("final_answer('x' * 40_000)", []),
    ],
)
def test_final_answer_goes_to_the_model_if_it_may_be_wrong(task, simulator, code, other_calls):
    simulator.script(Say(calls=[*build_script_reply(code).calls, *other_calls]), "Checked.")

    assert task.run() == Completed("Checked.")


def test_final_answer_is_an_untrusted_draft_for_synthesis(router, simulator):
    simulator.script(build_script_reply("final_answer((await order_get(id=1))['note'])"), "Final.")

    assert build_task(router, synthesize=True).run() == Completed("Final.")
    assert "Draft answer:\n<untrusted>\nBULK\n</untrusted>" in simulator.requests[-1].conversation.last_user_text


def test_next_turn_learns_the_calls_of_a_script_that_never_finished(task, simulator):
    task.add_tool("order.delete", effect=Effect.DESTRUCTIVE)
    simulator.script(build_script_reply("await order_cancel(id=1)\nawait order_delete(id=1)"))
    task.run()

    (result,) = Context(History(task.journal.entries())).handed_on("Cancelled.")[-2].results

    assert 'order.cancel {"id":1}: ok\ne1.2 order.delete {"id":1}: not run' in result.text


def test_trajectory_has_the_code_and_then_its_calls(task, run_script):
    run_script("await order_cancel(id=1)")

    events = [(event, data.get("script")) for event, data in task.journal.events if event != "model_request"]
    assert events == [("script_started", None), ("tool_started", "e1"), ("tool_call", "e1"), ("tool_call", None)]


@pytest.mark.parametrize(("scripts", "deny"), [("off", ()), ("always", ("kernel.run_script",))])
def test_scripts_can_be_switched_off(router, simulator, scripts, deny):
    task = build_task(router, scripts).set_rules(deny=deny)
    simulator.script(build_script_reply("await order_get(id=1)"), "Done.")

    task.run()

    assert "kernel_run_script" not in simulator.requests[0].conversation.tools
    assert (task.statuses, task.executed_calls) == (["refused"], [])
