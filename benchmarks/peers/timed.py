"""Times one framework in its own process. Peers run this in their own environments: standard library only.

`python timed.py MODULE:FUNCTION JOB_FILE` reads a count from each line of stdin, runs that many conversations, and
prints the CPU seconds that they took, over all threads.
"""

import json
import pkgutil
import random
import sys
import time
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

RESULT_CHARACTERS = 4_096
CONVERSATION_CHARACTERS = 150_000
ANSWER = "All the pages are read."
CALLS_PER_TASK = 11

_WORDS = (
    "order customer invoice shipped pending warehouse refund address delivery payment the a of was and for with on "
    "delayed carrier replacement contacted confirmed quantity discount returned damaged parcel approved account"
)


@cache
def _build_corpus() -> str:
    rng, words = random.Random(0), _WORDS.split()
    rows = (
        {
            "id": rng.randrange(10**6),
            "total": rng.randrange(10**5) / 100,
            "note": " ".join(rng.sample(words, 20)),
        }
        for _ in range(1_000)
    )
    return "\n".join(map(json.dumps, rows))


def generate_text(heading: str = "") -> str:
    """Generate 4 KB of unique records, so that no cache has them."""
    start = random.randrange(len(_build_corpus()) - RESULT_CHARACTERS)
    return f"{heading} {uuid.uuid4().hex}\n{_build_corpus()[start : start + RESULT_CHARACTERS]}"[:RESULT_CHARACTERS]


def read_page(arguments: dict[str, Any]) -> str:
    """Return a tool result. Its heading gives the scripted model the page number, and the benchmark the CPU time."""
    return generate_text(f"page {arguments['page']} of {arguments['pages']} at {time.process_time():.6f}")


def generate_goal(call_count: int = CALLS_PER_TASK) -> str:
    return f"You have read page 0 of {call_count - 1} of report {uuid.uuid4().hex}. Read the rest."


def generate_earlier_turns() -> list[tuple[str, str]]:
    """Generate turns that, with one more text, make a conversation of 150 KB."""
    return [
        (role, generate_text()) for role in ("user", "assistant") * (CONVERSATION_CHARACTERS // RESULT_CHARACTERS // 2)
    ]


class _PageTools:
    def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        return read_page(arguments)

    def build_function(self, name: str) -> Callable[..., str]:
        return lambda **arguments: read_page(arguments)


def main() -> None:
    from job import Job  # Beside this script, and on the path only when it runs as one.

    target, job_file = sys.argv[1:]
    start_conversation = pkgutil.resolve_name(target)(Job(**json.loads(Path(job_file).read_text())), _PageTools())
    for line in sys.stdin:
        started = time.process_time()
        answers = {start_conversation()(generate_goal()) for _ in range(int(line))}
        if answers != {ANSWER}:
            sys.exit(f"{target} answered {answers}.")
        print(time.process_time() - started, flush=True)


if __name__ == "__main__":
    main()
