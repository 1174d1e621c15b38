"""The tools and the scripted model that every framework gets."""

import re

from benchmarks.peers.timed import ANSWER, read_page
from runtime.simulator import Call, Conversation, Say
from runtime.tools.base import Effect, Tool

LOOP_PROVIDER, LOOP_MODEL = "openai", "gpt-5.6-terra"
INSTRUCTIONS = "You look after the orders of a wholesaler. Check the records before you answer, and be brief. " * 20
POLICY = {"loop": {"model": LOOP_MODEL}, "efficiency": {"tool_schemas": "all"}}

_PARAMETERS = {
    "type": "object",
    "properties": {
        "page": {"type": "integer", "description": "The page to read, counted from 1."},
        "pages": {"type": "integer", "description": "How many pages the report has."},
        "status": {"type": "string", "enum": ["open", "shipped", "returned"], "description": "Only these records."},
        "search": {"type": "string", "description": "Words that a record must hold."},
    },
    "required": ["page", "pages"],
}
SCHEMAS = [
    {
        "name": f"{verb}_{noun}",
        "description": f"{verb.title()} the wholesaler's {noun}, a page at a time, with their totals and notes.",
        "parameters": _PARAMETERS,
    }
    for verb in ("list", "search", "audit", "export", "review", "compare")
    for noun in "orders invoices refunds parcels customers carriers payments returns quotes accounts".split()  # noqa: SIM905
]
# External reads: each call is checked against its schema and runs on another thread, under a timeout.
TOOLS = [Tool(**schema, run=lambda arguments, _: read_page(arguments), effect=Effect.READ) for schema in SCHEMAS]


def build_reply(conversation: Conversation) -> Say:
    """Request the next page, or answer after the last one."""
    latest = conversation.turns[-1]
    page_match = re.search(r"page (\d+) of (\d+)", latest.results[-1] if latest.results else latest.text)
    page_number, page_count = map(int, page_match.groups()) if page_match else (0, 0)
    names = [name for name in conversation.tools if not name.startswith("kernel")]
    if page_number == page_count or not names:
        return Say(ANSWER)
    return Say(calls=[Call(names[page_number % len(names)], {"page": page_number + 1, "pages": page_count})])
