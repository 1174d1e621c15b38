import gc
import weakref
from dataclasses import replace

import pytest

from runtime.search.embeddings import EmbeddingCache
from runtime.tools import ranking
from runtime.tools.base import Tool
from runtime.tools.ranking import ToolIndex, get_tool_index


def build_tool(name, description="", **properties):
    return Tool(name, description, {"type": "object", "properties": properties}, run=lambda *_: None)


def build_tools():
    return [
        build_tool("billing.refundInvoice", "Give money back."),
        build_tool("ship", "Send a parcel.", options={"properties": {"carrier": {"enum": ["DHL"]}}}),
        build_tool("lookup", "Find a place.", code={"description": "A postal district"}),
        build_tool("airqualitynow"),
        *(build_tool(f"filler.n{n}", "Nothing much.") for n in range(60)),
    ]


def get_names(tools):
    return [tool.name for tool in tools]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("refunding invoices", "billing.refundInvoice"),
        ("use DHL", "ship"),
        ("which carrier", "ship"),
        ("districts", "lookup"),
        ("quality of the air", "airqualitynow"),
        ("invoise", "billing.refundInvoice"),
        ("filler.n7", "filler.n7"),
    ],
)
def test_tools_are_found_by_name_description_and_parameters(query, best):
    assert get_names(ToolIndex(build_tools()).search(query, 1)) == [best]


@pytest.mark.parametrize("goal", ["", "zzz", "send a parcel", "nothing much"])
def test_selection_returns_the_same_24_tools_for_any_input_order(goal):
    focused = get_names(ToolIndex(build_tools()).select_for_goal(goal))
    assert len(set(focused)) == len(focused) == 24
    assert focused == get_names(ToolIndex(build_tools()[::-1]).select_for_goal(goal))


def test_selection_from_few_tools_returns_all():
    assert get_names(ToolIndex([build_tool("b"), build_tool("a")]).select_for_goal("zzz")) == ["a", "b"]
    assert ToolIndex([]).select_for_goal("anything") == []


def test_selection_adds_tools_named_anywhere_in_the_goal():
    tools = [*build_tools(), replace(build_tool("crm.merge_leads"), unprefixed_name="merge_leads")]
    goal = "Give money back. " * 1_000 + "Call `filler.n12`, merge_leads and 请用filler.n30. No shipment."
    focused = ToolIndex(tools).select_for_goal(goal, count=1)
    assert get_names(focused) == ["billing.refundInvoice", "crm.merge_leads", "filler.n12", "filler.n30"]


def test_embeddings_find_a_tool_that_shares_no_word():
    def fetch(batch):
        return [[1.0, 0.0] if "refund" in text or "reimburse" in text else [0.0, 1.0] for text in batch]

    embedder = EmbeddingCache().create_embedder("t", "m", fetch)
    assert get_names(ToolIndex(build_tools()).select_for_goal("reimburse", 1, embedder)) == ["billing.refundInvoice"]


def test_an_index_is_reused_until_the_tenant_or_a_definition_differs(monkeypatch):
    built, build = [], ranking._ToolTextIndex
    monkeypatch.setattr(ranking, "_ToolTextIndex", lambda tools: built.append(1) or build(tools))
    get_tool_index("reuse", build_tools())
    tools = build_tools()
    assert get_tool_index("reuse", tools[::-1]).search("parcel", 1)[0] is tools[1]
    assert len(built) == 1
    get_tool_index("other", tools)
    tools[1] = build_tool("ship", "Send a parcel.", pallet={})
    assert get_tool_index("reuse", tools).search("pallet", 1) == [tools[1]]
    assert len(built) == 3


def test_the_cache_holds_no_reference_to_a_tool():
    tools = build_tools()
    reference = weakref.ref(tools[0])
    get_tool_index("alive", tools)
    del tools
    gc.collect()
    assert reference() is None
