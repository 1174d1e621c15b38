"""The prompts that each gateway gets, and the simulator's reply."""

import uuid
from collections.abc import Iterator

from benchmarks.gateway.protocols import Prompt, ToolRound
from benchmarks.peers.timed import generate_text
from benchmarks.speed.workload import INSTRUCTIONS, SCHEMAS
from runtime.simulator import Conversation, Say

# 40 words. The simulator streams each as one chunk.
ANSWER = " ".join(["The order left the warehouse on Monday and arrives tomorrow."] * 4)
# Without a delay, a gateway would read many chunks from its socket at once, which a real provider does not allow.
_CHUNK_DELAY_SECONDS = 0.001
# With the 60 tool schemas, this many rounds make a request of about 100 KB.
_ROUND_COUNT = 13
_GROWTH_ROUND_COUNT = 4
_QUESTION = "Which orders are delayed?"


def build_reply(_: Conversation) -> Say:
    return Say(ANSWER, chunk_delay=_CHUNK_DELAY_SECONDS)


def generate_small_prompts() -> Iterator[Prompt]:
    while True:
        yield Prompt("Be brief.", f"Where is order {uuid.uuid4().hex}?")


def generate_growing_prompts() -> Iterator[Prompt]:
    """Add one new round to each prompt, and return to the first rounds periodically so that the size is bounded."""
    first_rounds = _generate_rounds(_ROUND_COUNT - _GROWTH_ROUND_COUNT // 2)
    while True:
        rounds = first_rounds
        for _ in range(_GROWTH_ROUND_COUNT):
            rounds = rounds + _generate_rounds(1)
            yield Prompt(INSTRUCTIONS, _QUESTION, SCHEMAS, rounds)


def generate_unseen_prompts() -> Iterator[Prompt]:
    """Repeat only the instructions, the question and the tools."""
    while True:
        yield Prompt(INSTRUCTIONS, _QUESTION, SCHEMAS, _generate_rounds(_ROUND_COUNT))


def _generate_rounds(count: int) -> list[ToolRound]:
    return [
        ToolRound(f"call_{uuid.uuid4().hex}", SCHEMAS[0]["name"], {"page": page, "pages": 20}, generate_text())
        for page in range(1, count + 1)
    ]


WORKLOADS = {"small": generate_small_prompts, "growing": generate_growing_prompts, "unseen": generate_unseen_prompts}
