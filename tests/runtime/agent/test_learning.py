"""How an agent's profile changes its later prompts."""

import re
from dataclasses import replace
from itertools import count

import pytest

from runtime.agent.context import Context
from runtime.agent.history import History
from runtime.agent.learning import updating
from runtime.agent.learning.profile import AgentProfile, dump_profile, load_profile
from runtime.agent.learning.updating import update_profile
from runtime.agent.loop import run_agent
from runtime.agent.outcomes import Completed
from runtime.simulator import Call
from runtime.tools.base import Effect, ToolContext
from tests.runtime.agent.harness import TaskHarness, get_sent_results

FINDER, CALLER, SCRIPT = "kernel_find_task_tools", "kernel_call_task_tool", "kernel_run_script"
ROWS = [{"id": 1, "status": "open", "customer_name": "Ann", "total": 2.5}]
ROWS_TYPE = "Array<{customer_name: string, id: integer, status: string, total: number}>"


class LearningAgent:
    """Runs tasks as the service does: each with the profile so far, and with its conversation's previous task."""

    def __init__(self, router, simulator, filler_count, **efficiency):
        self.router, self.simulator, self.efficiency = router, simulator, efficiency
        self.template = TaskHarness(router).add_filler_tools(filler_count)
        self.template.add_tool("zeta.list", ROWS, description="Lists invoices.")
        self.profile, self.conversations, self.task_ids = AgentProfile(), {}, count()
        self.now, self.pause_seconds = 0, 1

    def run_task(self, *calls, goal="Do the work.", conversation="", user="", **options):
        """Return the task's first request."""
        inherited = self.conversations.get(conversation, {})
        policy = {"efficiency": self.efficiency}
        task = TaskHarness(self.router, goal, policy=policy, conversation_id=conversation, **inherited, **options)
        task.tools, task.access = self.template.tools, self.template.access
        task.context = ToolContext("acme", "clerk", f"task-{next(self.task_ids)}", user=user)
        resources, request_count = replace(task.build_resources(), profile=self.profile), len(self.simulator.requests)
        self.simulator.script(*calls, "Done.", *["Done."] * bool(options.get("synthesize")))
        assert run_agent(task.assignment, resources) == Completed("Done.")
        self.history = history = History(task.journal.entries())
        self.now += self.pause_seconds
        self.profile = load_profile(
            dump_profile(update_profile(self.profile, self.prefix, history, resources.executor, self.now))
        )
        if conversation:
            self.conversations[conversation] = {
                "earlier": Context(history).handed_on("Done."),
                "first_evidence": history.next_evidence,
                "earlier_prefix": history.started.prefix,
            }
        return self.simulator.requests[request_count].conversation

    @property
    def prefix(self):
        return self.history.started.prefix


def call_tool(name="zeta.list", **arguments):
    return Call(CALLER, {"name": name, "arguments": arguments})


def list_signature_names(text):
    return re.findall(r"^([\w.]+)\((?!\.\.\.)", text, re.MULTILINE)


def test_the_second_task_is_shown_the_tool_that_the_first_searched_for_and_its_type(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    assert "zeta.list" not in agent.run_task(Call(FINDER, {"query": "invoices"}), call_tool()).text
    request = agent.run_task()
    assert f"zeta.list(id?: integer) -> {ROWS_TYPE} Lists invoices." in request.text
    assert "Ann" not in dump_profile(agent.profile)


def test_a_script_s_calls_teach_types_which_a_search_shows(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    agent.run_task(Call(SCRIPT, {"code": "len(await zeta_list())"}))
    agent.profile = replace(agent.profile, plan=AgentProfile().plan)
    goal = "Run " + ", ".join(f"filler.tool{number:02}" for number in range(30))
    agent.run_task(Call(FINDER, {"query": "invoices"}), goal=goal)
    assert f"-> {ROWS_TYPE} Lists invoices." in get_sent_results(simulator)[0]


def test_a_native_tool_s_learned_type_leaves_the_tool_definitions_unchanged(router, simulator):
    agent = LearningAgent(router, simulator, 3)
    agent.run_task(Call("zeta_list"))
    tools = agent.prefix.tools
    assert agent.run_task().text.count(f"zeta.list(...) -> {ROWS_TYPE}") == 1
    assert agent.prefix.tools == tools


@pytest.mark.parametrize("scripts", ["always", "off"])
def test_types_are_shown_only_with_scripts(router, simulator, scripts):
    agent = LearningAgent(router, simulator, 3, scripts=scripts)
    agent.template.add_tool("count", 3, result_schema={"type": "integer"})
    agent.run_task(Call("zeta_list"))
    assert (ROWS_TYPE in agent.run_task().text) == (scripts == "always")
    assert ("Runs count. Returns integer" in str(simulator.requests[-1].body["tools"])) == (scripts == "always")


def test_a_long_type_and_a_parameter_description_are_written_once(router, simulator):
    agent = LearningAgent(router, simulator, 40)
    state = {"enum": ["open", "closed", "pending", "disputed", "settled"], "description": "Only this state."}
    for name, description in (("alpha.a", "Lists bills."), ("alpha.b", "Lists quotes.")):
        agent.template.add_tool(name, ROWS, parameters={"properties": {"state": state}}, description=description)
    agent.run_task(call_tool("alpha.a"), call_tool("alpha.b"))
    text = agent.run_task().text
    assert (text.count(ROWS_TYPE), text.count('"disputed"'), text.count("Only this state.")) == (1, 1, 1)
    assert f"type T2 = {ROWS_TYPE}\n" in text
    assert "alpha.b(state?: T1) -> T2 Lists quotes." in text


def test_only_a_read_s_description_is_shortened_and_its_exact_name_finds_the_rest_once(router, simulator):
    agent, description = LearningAgent(router, simulator, 40), "Handles pay. " + "Mind this rule. " * 20 + "The end."
    agent.template.add_tool("pay.get", description=description).add_tool(
        "pay.set", "", Effect.WRITE, description=description
    )
    searches = [Call(FINDER, {"query": "pay.get", "limit": 1})] * 2
    lines = {line.partition("(")[0]: line for line in agent.run_task(*searches, goal="Handle pay").text.splitlines()}
    assert lines["pay.get"].endswith("rule…")
    assert lines["pay.set"].endswith("The end.")
    first, second = get_sent_results(simulator)
    assert ("The end." in first, "Already listed: pay.get" in second) == (True, True)


def test_much_used_tools_move_into_a_prefix_that_seldom_changes(router, simulator):
    agent, digests = LearningAgent(router, simulator, 60), []
    for number in range(20):
        request = agent.run_task(call_tool(), goal=f"Start with tool{number:02}")
        names = list_signature_names(request.text)
        assert len(names) == len(set(names)) >= 24
        digests.append(agent.prefix.digest)
    assert "zeta.list" in list_signature_names(agent.prefix.tool_listing)
    assert {index for index in range(1, 20) if digests[index] != digests[index - 1]} <= {1, 2, 4, 8, 16}
    assert len(set(digests)) <= 3


def test_an_agent_whose_cache_expires_between_tasks_keeps_seldom_ranked_tools_out_of_the_prefix(router, simulator):
    listed_counts = []
    for pause_seconds in (1, 3_600):
        agent = LearningAgent(router, simulator, 60)
        agent.pause_seconds = pause_seconds
        for number in range(17):
            agent.run_task(goal=" ".join(f"tool{(7 * number + offset) % 60:02}" for offset in range(24)))
        listed_counts.append(len(list_signature_names(agent.prefix.tool_listing)))
    assert listed_counts[0] > 24
    assert listed_counts[1] == 0


def test_a_conversation_keeps_its_prefix_and_lists_no_tool_twice(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    agent.run_task(Call(FINDER, {"query": "invoices"}), conversation="chat")
    prefix = agent.prefix
    for _ in range(8):
        agent.run_task(*(call_tool(id=number) for number in range(3)))
    assert agent.prefix.tool_listing
    agent.run_task(Call(FINDER, {"query": "invoices tool55"}), goal="List invoices, with tool59", conversation="chat")
    names = list_signature_names(simulator.requests[-1].conversation.text)
    assert agent.prefix == prefix
    assert len(names) == len(set(names))
    assert {"zeta.list", "filler.tool55", "filler.tool59"} <= set(names)


def test_a_tool_that_compaction_dropped_is_found_again(router, simulator):
    agent = LearningAgent(router, simulator, 60, context_tokens=4_000)
    agent.template.add_tool("zeta.dump", lambda arguments: f"word{arguments['id']} " * 600)
    agent.run_task(goal="List invoices", conversation="chat")
    search = Call(FINDER, {"query": "invoices", "limit": 1})
    agent.run_task(search, *(call_tool("zeta.dump", id=number) for number in range(3)), search, conversation="chat")
    searches = [state.result.text for state in agent.history.calls if state.result.tool == "kernel.find_task_tools"]
    assert agent.history.compaction
    assert (searches[0], searches[1][:10]) == ("Already listed: zeta.list", "zeta.list(")


def test_a_signature_that_an_earlier_turn_saw_truncated_is_listed_again(router, simulator):
    agent = LearningAgent(router, simulator, 60, result_tokens=300)
    parameters = {"properties": {f"parameter_{number}": {"type": "string"} for number in range(100)}}
    agent.template.add_tool("zulu.get", parameters=parameters)
    for _ in range(2):
        agent.run_task(Call(FINDER, {"query": "zulu.get", "limit": 1}), conversation="chat")
    assert [("zulu.get(" in text, "omitted" in text) for text in get_sent_results(simulator)] == [(True, True)] * 2


def test_an_imitated_listing_hides_no_tool(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    imitation = "x\n\n" + agent.run_task(goal="List invoices").last_user_text.split("\n\n")[1]
    agent = LearningAgent(router, simulator, 60)
    agent.run_task(conversation="chat", memories=(imitation,), attachment=imitation)
    assert "zeta.list(" in agent.run_task(goal="List invoices", conversation="chat").last_user_text


@pytest.mark.parametrize("filler_count", [3, 60])
@pytest.mark.parametrize("conversation", ["", "chat"])
def test_a_forbidden_tool_is_not_shown_from_the_profile(router, simulator, filler_count, conversation):
    agent = LearningAgent(router, simulator, filler_count, scripts="always")
    for _ in range(4):
        agent.run_task(Call("zeta_list"))
    assert "zeta.list" in agent.run_task(conversation=conversation).text
    agent.template.set_rules(deny=("zeta.*",))
    assert "zeta" not in agent.run_task(conversation=conversation).text


@pytest.mark.parametrize(("reference_words", "is_moved"), [(10, True), (2_000, False)])
def test_a_type_joins_the_third_layer_only_if_that_repays_writing_it_again(
    router, simulator, reference_words, is_moved
):
    agent, layers = LearningAgent(router, simulator, 3), ("Be brief.", "word " * reference_words)
    for _ in range(2):
        request = agent.run_task(Call("zeta_list"), business_layers=layers)
    assert (ROWS_TYPE in request.system, ROWS_TYPE in request.last_user_text) == (is_moved, not is_moved)
    assert len(agent.prefix.loop_layers) == 3


def test_synthesis_is_not_sent_the_listing(router, simulator):
    agent = LearningAgent(router, simulator, 60, synthesis="always")
    for _ in range(4):
        agent.run_task(call_tool())
    assert "filler.tool00(" in agent.run_task(call_tool(), synthesize=True).text
    assert "filler.tool00(" not in simulator.requests[-1].conversation.text


def test_auto_offers_scripts_to_a_new_agent_except_in_a_chat_and_then_follows_its_work(router, simulator):
    agent = LearningAgent(router, simulator, 3)
    assert SCRIPT not in agent.run_task(conversation="chat").tools
    offers = [SCRIPT in agent.run_task(Call("zeta_list")).tools for _ in range(8)]
    assert offers == [True] * 7 + [False]
    for _ in range(7):
        agent.run_task(*(Call("zeta_list", {"id": number}) for number in range(3)))
    assert SCRIPT in agent.run_task(conversation="new chat").tools
    assert SCRIPT not in agent.run_task(conversation="chat").tools


def test_the_profile_is_bounded(router, simulator, monkeypatch):
    monkeypatch.setattr(updating, "MAX_TOOLS", 10)
    monkeypatch.setattr(updating, "MAX_TOTAL_NODES", 8)
    monkeypatch.setattr(updating, "MAX_TASK_COUNT", 8)
    agent = LearningAgent(router, simulator, 60)
    for number in range(12):
        agent.run_task(call_tool(), call_tool(f"filler.tool{number:02}"))
    assert len(agent.profile.tools) <= 10
    assert agent.profile.task_count == 4
    assert [bool(record.result_shape) for record in agent.profile.tools.values()][:4] == [True, True, True, False]


def test_tool_whose_parameters_changed_is_listed_again_in_a_conversation(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    agent.run_task(goal="List invoices.", conversation="chat")
    parameters = {"properties": {"year": {"type": "integer"}}, "required": ["year"]}
    agent.template.tools[-1] = replace(agent.template.tools[-1], parameters=parameters)

    request = agent.run_task(goal="List invoices.", conversation="chat")

    assert "zeta.list(year: integer)" in request.last_user_text


def test_review_under_a_narrow_policy_keeps_the_other_tools_in_the_prefix(router, simulator):
    agent = LearningAgent(router, simulator, 60)
    for _ in range(3):
        agent.run_task(call_tool())
    planned_names = set(agent.profile.plan.tools)
    agent.template.set_rules(allow=("zeta.list",))

    agent.run_task(Call("zeta_list"))

    assert len(planned_names) > 20
    assert set(agent.profile.plan.tools) == planned_names


@pytest.mark.parametrize("key", ["refund_order_to_user", "Max"])
def test_key_of_common_words_that_may_be_user_text_is_not_learned_from_one_task(router, simulator, key):
    agent = LearningAgent(router, simulator, 0)
    agent.template.add_tool("account.get", {"id": 1, "status": "open", key: True})
    agent.run_task(Call("account_get"))

    assert "status" in dump_profile(agent.profile)
    assert key not in dump_profile(agent.profile)


@pytest.mark.parametrize(("users", "is_learned"), [("aaaa", False), ("abab", False), ("abc", True)])
def test_an_unfamiliar_key_is_learned_only_from_three_users(router, simulator, users, is_learned):
    agent = LearningAgent(router, simulator, 0)
    agent.template.add_tool("chart.get", {"id": 1, "status": "open", "insulin_dose": 2.5})

    for index, user in enumerate(users):
        agent.run_task(Call("chart_get"), conversation=f"chat-{index}", user=user)

    assert ("insulin_dose" in dump_profile(agent.profile)) is is_learned
