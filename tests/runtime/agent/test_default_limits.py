"""The default limits, and those that a policy sets for one phase."""

from runtime.agent.journal import ContextCompacted
from runtime.catalogue import RuntimeSettings
from runtime.messages import Image
from runtime.simulator import Call, Hang, Say, calls
from runtime.text.tokens import count_tokens
from tests.runtime.agent.harness import TaskHarness, get_sent_results, restrict_providers
from tests.runtime.model_calls import generate_prose


def test_results_get_3000_tokens_and_history_is_first_rewritten_past_48000(router, simulator):
    task = TaskHarness(router).add_tool("manual", lambda arguments: generate_prose(f"part {arguments['id']}", 400))
    reads = [Call("manual", {"id": number}) for number in range(17)]
    simulator.script(calls(*reads[:14]), *reads[14:], "Done.")
    task.run()
    _, _, largest, rewritten, _ = task.metrics
    assert 2_900 < count_tokens(get_sent_results(simulator)[-1]) <= 3_000
    assert [metrics["rewritten"] for metrics in task.metrics] == [False] * 3 + [True, False]
    assert 45_000 < largest["input_tokens"] <= 48_000
    assert rewritten["compacted_tokens"] > task.get_entries(ContextCompacted)[0].saved_tokens > 30_000


def test_images_count_against_the_context_budget(router, simulator):
    three_images = (Image("https://shop.test/a.png"),) * 3
    for images, warnings in [((), []), (three_images, ["context_budget"])]:
        task = TaskHarness(router, images=images, policy={"efficiency": {"context_tokens": 2_000}})
        task.run()
        assert task.warnings == warnings


def test_a_phases_timeout_applies_only_to_that_phase(router, simulator):
    policy = {"synthesis": {"timeout_seconds": 0.1}, "efficiency": {"synthesis": "always"}}
    task = TaskHarness(restrict_providers(router, "moonshot"), synthesize=True, policy=policy)
    simulator.script(Call("lookup"), Say("Draft.", delay=0.3), Hang(20))
    assert task.add_tool("lookup").run().waits_for == "providers"
    outcomes = [(data["phase"], data.get("reason")) for event, data in task.journal.events if event == "model_request"]
    assert outcomes == [("loop", None), ("loop", None), ("synthesis", "timeout")]


def test_the_shipped_runtime_settings_equal_the_defaults(catalogue):
    assert catalogue.runtime == RuntimeSettings()
    assert (catalogue.runtime.task_budget_cents, catalogue.runtime.max_descendants) == (500, 25)
