"""Whether a real model answers look-up questions as accurately from the table encoding as from minified JSON.

python -m benchmarks.table_accuracy TAU_BENCH_DIRECTORY --base-url URL --model NAME
"""

import argparse
import json
import os
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any

from openai import OpenAI

from runtime.agent.result_encoding import encode_result
from runtime.text.strings import wrap_untrusted
from runtime.text.tokens import count_tokens

# The table passes if the 95% interval of its accuracy, less that of minified JSON, lies above this.
ACCEPTED_DIFFERENCE = -0.05
# With fewer results, a bootstrap interval is too narrow to accept the table.
MIN_RESULT_COUNT = 12
BOOTSTRAP_SAMPLE_COUNT = 10_000
ENCODINGS = ("minified", "table")
SYSTEM_PROMPT = "Answer from the JSON. Reply with the value only."

type Record = dict[str, Any]
# Whether the answer was correct from minified JSON, and from the table.
type PairedOutcome = tuple[bool, bool]


@dataclass(frozen=True)
class Question:
    text: str
    expected_answer: str
    # The column's other values. A reply that includes one of them is wrong.
    other_values: frozenset[str]

    def check_reply(self, reply: str) -> bool:
        def is_in_reply(value: str) -> bool:
            return bool(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", reply, re.IGNORECASE))

        distractors = (value for value in self.other_values if value not in self.expected_answer)
        return is_in_reply(self.expected_answer) and not any(map(is_in_reply, distractors))


def load_collections(directory: Path) -> list[list[Record]]:
    """Return users, order items and orders as flat records. A record's first field identifies it."""
    users, orders = (
        json.loads((directory / f"retail-{name}.json").read_text(encoding="utf-8")) for name in ("users", "orders")
    )
    return [
        [
            {"user_id": user_id} | {key: user["address"][key] for key in ("address1", "city", "state", "zip")}
            for user_id, user in users.items()
        ],
        [
            {"name": item["name"], "item_id": item["item_id"], "price": item["price"], "status": order["status"]}
            for order in orders.values()
            for item in order["items"]
        ],
        [
            {key: order[key] for key in ("order_id", "user_id", "status")}
            | {"city": order["address"]["city"], "amount": order["payment_history"][0]["amount"]}
            for order in orders.values()
        ],
    ]


def sample_records(collection: list[Record], row_count: int, generator: random.Random) -> list[Record]:
    records_by_id = {next(iter(record.values())): record for record in generator.sample(collection, len(collection))}
    return generator.sample(list(records_by_id.values()), row_count)


def iter_questions(records: list[Record]) -> Iterator[Question]:
    id_field, *fields = records[0]
    for record in records:
        for field in fields:
            yield Question(
                f'What is the "{field}" of {id_field} "{record[id_field]}"?',
                str(record[field]),
                frozenset(str(other[field]) for other in records),
            )


def ask_question(client: OpenAI, options: argparse.Namespace, result_text: str, question: Question) -> bool:
    """The question comes last, so that the server can cache the result."""
    completion = client.chat.completions.create(
        model=options.model,
        messages=[
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": f"{wrap_untrusted(result_text)}\n{question.text} Reply with the value only."},
        ],
        temperature=0,
        max_completion_tokens=options.max_output_tokens,
    )
    reply = completion.choices[0].message.content or ""
    print(json.dumps([question.text, question.expected_answer, reply]), file=sys.stderr, flush=True)
    return question.check_reply(reply)


def compute_interval(outcomes_by_result: list[list[PairedOutcome]]) -> tuple[float, float]:
    """Return the 95% bootstrap interval of the difference. Whole results are resampled: their questions correlate."""
    differences = [fmean(table - minified for minified, table in outcomes) for outcomes in outcomes_by_result]
    generator = random.Random(0)
    means = [fmean(generator.choices(differences, k=len(differences))) for _ in range(BOOTSTRAP_SAMPLE_COUNT)]
    low, *_, high = quantiles(means, n=40)
    return low, high


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="holds retail-users.json and retail-orders.json")
    parser.add_argument("--base-url", required=True, help="a Chat Completions API; its key is read from MODEL_API_KEY")
    parser.add_argument("--model", required=True)
    parser.add_argument("--results", type=int, default=MIN_RESULT_COUNT, help="the number of tool results")
    parser.add_argument("--rows", type=int, default=6, help="records in each result")
    parser.add_argument("--questions", type=int, default=10, help="questions about each result")
    parser.add_argument("--max-output-tokens", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    client = OpenAI(base_url=options.base_url, api_key=os.environ.get("MODEL_API_KEY", "unused"))
    collections, generator = load_collections(options.directory), random.Random(options.seed)
    outcomes_by_result: list[list[PairedOutcome]] = []
    token_counts = Counter[str]()
    for index in range(options.results):
        records = sample_records(collections[index % len(collections)], options.rows, generator)
        questions = generator.sample(list(iter_questions(records)), options.questions)
        outcomes = []
        for encoding in ENCODINGS:
            result_text = encode_result(json.dumps(records), encoding)
            token_counts[encoding] += count_tokens(result_text)
            outcomes.append([ask_question(client, options, result_text, question) for question in questions])
        outcomes_by_result.append(list(zip(*outcomes, strict=True)))
        print(f"Result {index + 1}: minified {sum(outcomes[0])}, table {sum(outcomes[1])}", flush=True)

    counts = Counter(outcome for outcomes in outcomes_by_result for outcome in outcomes)
    for index, encoding in enumerate(ENCODINGS):
        correct_count = sum(count for outcome, count in counts.items() if outcome[index])
        print(f"{encoding}: {correct_count} of {counts.total()} correct, {token_counts[encoding]} result tokens")
    print(f"Correct only from minified JSON: {counts[True, False]}; only from the table: {counts[False, True]}")
    if options.results < MIN_RESULT_COUNT:
        print(f"Inconclusive: the interval needs at least {MIN_RESULT_COUNT} results.")
        return 1
    low, high = compute_interval(outcomes_by_result)
    difference = (counts[False, True] - counts[True, False]) / counts.total()
    is_accepted = low > ACCEPTED_DIFFERENCE
    print(f"Difference: {difference:+.1%} (95% interval {low:+.1%} to {high:+.1%}); accepted: {is_accepted}")
    return 0 if is_accepted else 1


if __name__ == "__main__":
    sys.exit(main())
