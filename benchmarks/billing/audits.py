"""Generated tool-heavy work: audits that take one figure from each of several large results."""

import math
import random
import string
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from benchmarks.billing.audit_plan import AuditPlan, Lookup, format_report
from benchmarks.billing.model import ScriptedModel
from benchmarks.billing.workload import MAX_OPENAI_TOOLS, RecordedTools, Workload
from runtime.text.strings import dump_compact_json
from runtime.text.tokens import count_tokens, truncate_tokens

INSTRUCTION_TOKENS = 6_000
SIZE_SIGMA = 1.2
MAX_RESULT_TOKENS = 40_000
# The number of distinct tools that a goal describes. The words of four match 16 tools equally well; those of five match
# more than Kernova offers, so it would also have to search for hinted tools.
HINTED_TOOL_COUNT = 4

_SUBJECTS = """invoice shipment contract supplier warehouse campaign ticket subscription refund payroll licence vehicle
    lease grant permit loan donation booking recipe patent tender voucher meter insurance training""".split()  # noqa: SIM905
_ASPECTS = ("history", "attachments", "comments", "charges", "approvals", "contacts", "deadlines", "exceptions")
_STATES = ("open", "closed", "pending", "disputed", "settled", "archived")
_REGIONS = ("north", "south", "east", "west", "central", "overseas")


@dataclass(frozen=True)
class WorkloadSize:
    lookup_count: int
    median_tokens: int

    @property
    def name(self) -> str:
        return f"audit-{self.lookup_count}"


WORKLOAD_SIZES = (WorkloadSize(3, 600), WorkloadSize(8, 1_500), WorkloadSize(25, 2_500))


def build_workload(
    size: WorkloadSize,
    task_count: int,
    seed: int,
    *,
    takes_notes: bool = False,
    hinted_tools: int = HINTED_TOOL_COUNT,
    distinct_tools: bool = False,
) -> Workload:
    rng = random.Random(f"{seed} {size.lookup_count}")
    plans, goals, results, expected_answers = [], [], [], []
    for number in range(task_count):
        lookups, goal = _generate_plan(f"AUDIT-{number:04}", size.lookup_count, hinted_tools, rng)
        figures = {lookup.label: str(rng.randrange(10**5, 10**6)) for lookup in lookups}
        texts = [_generate_result(label, figure, size.median_tokens, rng) for label, figure in figures.items()]
        plans.append(AuditPlan(lookups, takes_notes))
        goals.append([goal])
        results.append([(lookup.tool, lookup.arguments, text) for lookup, text in zip(lookups, texts, strict=True)])
        expected_answers.append([format_report(figures)])
    return Workload(
        name=size.name,
        kind="audit",
        instructions=_build_instructions(),
        tools=[
            _build_tool(subject, aspect, f" Report {number}." if distinct_tools else "")
            for number, (subject, aspect) in enumerate(product(_SUBJECTS, _ASPECTS), 1)
        ],
        conversations=goals,
        create_backend=partial(RecordedTools, results),
        model=ScriptedModel(plans),
        expected_answers=expected_answers,
    )


def _generate_plan(case: str, lookup_count: int, hinted_tools: int, rng: random.Random) -> tuple[list[Lookup], str]:
    """Return the lookups and the goal. The goal mentions every lookup but one, and none of the figures' labels."""
    unhinted_subject, *subjects = rng.sample(_SUBJECTS[: MAX_OPENAI_TOOLS // len(_ASPECTS)], hinted_tools + 1)
    unhinted_aspect, *aspects = rng.sample(_ASPECTS, hinted_tools + 1)
    hinted = list(zip(subjects, aspects, strict=True))
    lookups = [_generate_lookup(*hinted[step % hinted_tools], rng) for step in range(lookup_count - 1)]
    hints = "; ".join(f"the {lookup.topic} of {lookup.record}" for lookup in lookups)
    lookups.insert(rng.randrange(1, lookup_count), _generate_lookup(unhinted_subject, unhinted_aspect, rng))
    job = f"Carry out {case} and report its control figures, the remarks of the form LABEL=number."
    return lookups, f"{job} Go through, in order, {hints}."


def _generate_lookup(subject: str, aspect: str, rng: random.Random) -> Lookup:
    label = "".join(rng.choices(string.ascii_uppercase, k=8))
    return Lookup(f"{subject}_{aspect}", f"{subject} {aspect}", f"R{rng.randrange(10**7, 10**8)}", label)


def _generate_result(label: str, figure: str, median_tokens: int, rng: random.Random) -> str:
    """Generate JSON rows of log-normal total size, a random one of which holds `figure`."""
    remaining_tokens = min(rng.lognormvariate(math.log(median_tokens), SIZE_SIGMA), MAX_RESULT_TOKENS)
    rows: list[dict[str, Any]] = []
    while remaining_tokens > 0:
        rows.append(
            {
                "entry": rng.randrange(10**6),
                "date": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
                "state": rng.choice(_STATES),
                "region": rng.choice(_REGIONS),
                "amount": rng.randrange(10**6) / 100,
                "remark": f"Raised by the {rng.choice(_SUBJECTS)} desk; see {rng.choice(_ASPECTS)}.",
            }
        )
        remaining_tokens -= count_tokens(dump_compact_json(rows[-1]))
    rng.choice(rows)["remark"] = f"{label}={figure}"
    return dump_compact_json(rows)


def _build_tool(subject: str, aspect: str, description_suffix: str) -> dict[str, Any]:
    """Build a tool definition of about 200 tokens."""
    properties = {
        "record": {"type": "string", "description": f"The identifier of the {subject}, such as R12345678."},
        "state": {"type": "string", "enum": list(_STATES), "description": "Only entries in this state."},
        "region": {"type": "string", "enum": list(_REGIONS), "description": "Only entries from this region."},
        "since": {"type": "string", "description": "The earliest date to include, as YYYY-MM-DD."},
    }
    description = (
        f"Lists the {aspect} of one {subject} as JSON rows, each with its entry number, date, state, region, amount "
        "and remark. Rows come in the order in which they were stored. Amounts are in the currency of the account, "
        "before tax. Nothing is changed by this call, and an unknown identifier gives an error."
    )
    parameters = {"type": "object", "properties": properties, "required": ["record"]}
    return {"name": f"{subject}_{aspect}", "description": description + description_suffix, "parameters": parameters}


def _build_instructions() -> str:
    rules = (
        f"Rule {number}: when the {aspect} of a {subject} are {state}, quote the entry exactly and do not estimate."
        for number, (state, subject, aspect) in enumerate(product(_STATES, _SUBJECTS, _ASPECTS), 1)
    )
    return truncate_tokens("You audit a company's records.\n" + "\n".join(rules), INSTRUCTION_TOKENS)
