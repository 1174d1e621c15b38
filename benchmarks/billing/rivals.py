"""Finds the rival for a workload: the cheapest correct configuration of any peer."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.billing.contestants import Contestant, InvalidRun
from benchmarks.billing.measurement import Bill, BillExceeded
from benchmarks.billing.workload import Workload
from runtime.text.strings import compute_digest, dump_compact_json

_MAX_ERROR_CHARACTERS = 300


@dataclass(frozen=True)
class Trial:
    """One configuration's run. Without a `bill`, `outcome` says why it was stopped or is invalid."""

    name: str
    bill: Bill | None = None
    outcome: str = ""


_TRIALS = TypeAdapter(list[Trial])


def run_trials(
    contestants: list[Contestant], measure: Callable[[Contestant, Decimal | None], Bill], *, stop_early: bool
) -> list[Trial]:
    """Run each of `contestants`. With `stop_early`, stop one as soon as its bill exceeds the cheapest so far."""
    trials: list[Trial] = []
    for contestant in contestants:
        rival = select_rival(trials)
        max_usd = rival.bill.usd if rival and stop_early else None
        try:
            trials.append(Trial(contestant.name, measure(contestant, max_usd)))
        except BillExceeded:
            trials.append(Trial(contestant.name, outcome=f"stopped above {max_usd:.3f}"))
        except InvalidRun as error:
            trials.append(Trial(contestant.name, outcome=f"INVALID: {str(error)[:_MAX_ERROR_CHARACTERS]}"))
    return trials


def select_rival(trials: list[Trial]) -> Trial | None:
    return min((trial for trial in trials if trial.bill), key=lambda trial: trial.bill.usd, default=None)


def build_trials_path(directory: Path, workload: Workload, protocol: str, contestants: list[Contestant]) -> Path:
    """Return the file for these trials. Its name depends on the workload's input, but not on the scripted model."""
    inputs = [workload.instructions, workload.tools, workload.conversations, [entry.name for entry in contestants]]
    return directory / f"{workload.name}-{protocol}-{compute_digest(dump_compact_json(inputs), length=12)}.json"


def load_or_run_trials(path: Path, run: Callable[[], list[Trial]]) -> list[Trial]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_TRIALS.dump_json(run(), indent=1))
    return _TRIALS.validate_json(path.read_bytes())
