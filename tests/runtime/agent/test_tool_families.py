"""Tools that one template generated share a signature and, once results confirm it, a result type."""

from itertools import product

import pytest

from runtime.simulator import Call
from runtime.tools.base import Effect, Tool
from runtime.tools.families import get_family_key
from runtime.tools.tool_listing import ListingEntry, ParsedListing, filter_listing, format_listing
from tests.runtime.agent.harness import get_sent_results
from tests.runtime.agent.test_learning import FINDER, ROWS, ROWS_TYPE, LearningAgent, call_tool

SUBJECTS = [f"{letter}item" for letter in "abcdefghijklmnopqrst"]
ASPECTS = ("notes", "charges", "contacts")


def build_tool(name, description, parameter="id", parameter_description="The id.", effect=Effect.READ, **schema):
    properties = {parameter: {"type": "string", "description": parameter_description, **schema}}
    return Tool(name, description, {"type": "object", "properties": properties}, print, effect)


@pytest.mark.parametrize(
    ("other", "is_same_family"),
    [
        (build_tool("brand.list", "Lists brands.", parameter_description="A Brand id."), True),
        (build_tool("brand.list", "Lists active brands.", parameter_description="A Brand id."), False),
        (build_tool("brand.list", "Lists orders.", parameter_description="A Brand id."), False),
        (build_tool("brand.list", "Lists brands.", parameter_description="A Brand name."), False),
        (build_tool("brand.list", "Lists brands.", "brand", "A Brand id."), False),
        (build_tool("brand.list", "Lists brands.", parameter_description="A Brand id.", maxLength=5), False),
        (build_tool("brand.list", "Lists brands.", parameter_description="A Brand id.", effect=Effect.WRITE), False),
    ],
)
def test_family_members_differ_only_in_the_words_of_their_names(other, is_same_family):
    tool = build_tool("product.list", "Lists products.", parameter_description="A Product id.")

    assert (get_family_key(tool) == get_family_key(other)) == is_same_family


def test_listing_names_the_other_members_and_can_be_read_back_and_filtered():
    tools = [build_tool(f"{subject}.get", f"Gets one {subject}.") for subject in ("car", "bus", "van")]
    other = build_tool("ping", "Checks the server.")
    listing = format_listing([*(ListingEntry(tool, "{id: string}") for tool in tools), ListingEntry(other)])

    assert listing.split("\n")[1] == "Same signature and meaning, for the words in each name: bus.get van.get"
    parsed = ParsedListing.parse([listing])
    assert (set(parsed.lines), parsed.typed_names) == (
        {"car.get", "bus.get", "van.get", "ping"},
        {tool.name for tool in tools},
    )
    assert filter_listing(listing, [*tools, other], True) == listing
    assert filter_listing(listing, [tools[0], tools[2], other], True) == listing.replace(" bus.get", "")
    assert filter_listing(listing, [*tools[1:], other], True) == listing.split("\n")[2]


@pytest.fixture
def agent(router, simulator):
    agent = LearningAgent(router, simulator, 0)
    for subject, aspect in product(SUBJECTS, ASPECTS):
        result = {"email": "a@example.com"} if aspect == "contacts" else ROWS
        agent.template.add_tool(f"{subject}.{aspect}", result, description=f"Lists the {aspect} of one {subject}.")
    return agent


def run_calls(agent, *names):
    return agent.run_task(*map(call_tool, names))


def get_type(agent, name):
    return agent.profile.get_result_type(next(tool for tool in agent.template.tools if tool.name == name))


def test_whole_family_moves_into_the_prefix_with_the_type_that_three_members_share(agent):
    run_calls(agent, "aitem.notes", "bitem.charges", "titem.notes")

    request = agent.run_task()

    assert request.system.count(ROWS_TYPE) == 1
    assert all(f"{subject}.{aspect}" in request.system for subject, aspect in product(SUBJECTS, ASPECTS))
    assert "item." not in request.last_user_text


@pytest.mark.parametrize(
    "names",
    [
        ("aitem.notes", "bitem.charges"),
        ("aitem.notes", "bitem.notes", "citem.notes"),
        ("aitem.notes", "bitem.charges", "citem.contacts"),
    ],
    ids=["too few tools", "one word never varied", "different types"],
)
def test_type_is_not_inferred_without_evidence(agent, names):
    run_calls(agent, *names)

    assert get_type(agent, "sitem.contacts") == ""


def test_inferred_type_leaves_the_prefix_as_soon_as_a_result_contradicts_it(agent):
    run_calls(agent, "aitem.notes", "bitem.charges", "titem.notes")
    agent.run_task()
    run_calls(agent, "citem.contacts")

    assert agent.profile.task_count == 3
    assert agent.profile.plan.tools["ditem.contacts"] == ""
    assert agent.profile.plan.tools["citem.contacts"] == "{email: string}"


def test_forbidden_member_is_not_listed_and_a_listed_one_can_be_read_whole(agent, simulator):
    run_calls(agent, "aitem.notes", "bitem.charges", "titem.notes")
    agent.template.set_rules(deny=("aitem.*",))

    request = agent.run_task(Call(FINDER, {"query": "sitem.notes", "limit": 1}))

    assert "aitem" not in request.text
    assert "Lists the notes of one sitem." in get_sent_results(simulator)[0]
