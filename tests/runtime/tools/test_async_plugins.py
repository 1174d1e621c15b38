import asyncio
import sys
import threading

import pytest

from runtime.tools.base import OutcomeUnknown, ToolContext, ToolError
from runtime.tools.executor import ToolExecutor
from runtime.tools.plugins import load_installed_plugins, tool
from tests.runtime.tools.test_plugins import install_plugin  # noqa: F401

SOURCE = '''
import asyncio

from runtime.tools.base import ToolContext
from runtime.tools.plugins import tool


@tool(effect="read")
async def double(number: int, context: ToolContext) -> dict:
    """Double a number."""
    await asyncio.sleep(0)
    return {"tenant": context.tenant_id, "result": 2 * number}
'''


def test_a_plugin_with_an_async_tool_loads_and_runs(install_plugin):  # noqa: F811
    install_plugin("maths_tools", SOURCE, {"maths": "maths_tools"})
    [double] = load_installed_plugins()["maths"].tools
    assert double.run({"number": 4}, ToolContext("acme")) == {"tenant": "acme", "result": 8}


def test_concurrent_calls_share_one_event_loop():
    barrier = asyncio.Barrier(2)

    @tool
    async def wait_at_barrier() -> int:
        """Return when two calls are running."""
        return await barrier.wait()

    executor = ToolExecutor([wait_at_barrier])
    futures = [executor.start_call(wait_at_barrier, {}, "key", 30) for _ in range(2)]
    assert {future.result().text for future in futures} == {"0", "1"}


def test_a_timeout_cancels_the_coroutine_and_leaves_the_outcome_unknown():
    cancelled = threading.Event()

    @tool
    async def hang() -> None:
        """Never return."""
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(OutcomeUnknown, match="did not answer"):
        hang.run({}, ToolContext(timeout_seconds=0.2))
    assert cancelled.wait(30)


def test_errors_reach_the_caller_and_leave_the_loop_running():
    @tool
    async def fail(kind: str) -> str:
        """Raise an error."""
        if kind == "exit":
            sys.exit(1)
        if kind == "timeout":
            raise TimeoutError
        raise ToolError("No such parcel.")

    executor = ToolExecutor([fail])
    assert [executor.run_call(fail, {"kind": kind}, "key", 30).text for kind in ("exit", "timeout", "tool")] == [
        "The tool failed with SystemExit.",
        "The tool failed with TimeoutError.",
        "No such parcel.",
    ]
