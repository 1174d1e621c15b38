from runtime.agent.outcomes import Completed
from runtime.simulator import Call, calls
from tests.runtime.agent.harness import TaskHarness


def test_a_reusable_read_that_needs_approval_is_never_cached(router, simulator):
    task = TaskHarness(router).add_tool("product.get", reusable=True, local=True).set_rules(require=("product.get",))
    simulator.script(calls(*[Call("product_get", {"id": 7})] * 2), "Done.")
    task.run()
    assert task.decide_approvals("approved").run() == Completed("Done.")
    assert (len(task.approval_requests), len(task.executed_calls)) == (2, 2)
