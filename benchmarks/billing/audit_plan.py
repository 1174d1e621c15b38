"""How the scripted model does an audit, with and without scripts."""

import re
from dataclasses import dataclass

from benchmarks.billing.dialects import Script
from benchmarks.billing.request_view import RequestView
from runtime.simulator import Call, Say

_ANSWER_PREFIX = "Control figures: "


@dataclass(frozen=True)
class Lookup:
    """Call `tool` for `record`, and find the figure that follows `label`."""

    tool: str
    # The tool in plain words.
    topic: str
    record: str
    label: str

    @property
    def arguments(self) -> dict[str, str]:
        return {"record": self.record}

    @property
    def python(self) -> str:
        return f'{self.tool}(record="{self.record}")'

    @property
    def javascript(self) -> str:
        return f'{self.tool}({{record: "{self.record}"}})'


def format_report(figures: dict[str, str]) -> str:
    return _ANSWER_PREFIX + ", ".join(f"{label}={figure}" for label, figure in figures.items())


class AuditPlan:
    answer_prefix = _ANSWER_PREFIX
    misnamed_field = ("remark", "remarks")

    def __init__(self, lookups: list[Lookup], takes_notes: bool) -> None:
        self._lookups, self._takes_notes = lookups, takes_notes
        self.required_fields = {lookup.tool: ("remark",) for lookup in lookups}
        python = '[row["remark"] for rows in results for row in rows if "=" in row["remark"]]'
        javascript = 'results.flat().filter(row => row.remark.includes("=")).map(row => row.remark)'
        self.script = _build_script(
            lookups, f'"{_ANSWER_PREFIX}" + ", ".join({python})', f'"{_ANSWER_PREFIX}" + {javascript}.join(", ")'
        )

    def build_sample_script(self, unseen_tools: list[str]) -> Script:
        lookups = [next(lookup for lookup in self._lookups if lookup.tool == tool) for tool in unseen_tools]
        return _build_script(lookups, "[rows[0] for rows in results]", "results.map(rows => rows[0])")

    def build_direct_reply(self, view: RequestView) -> Say:
        """Fetch every missing figure in one batch, and answer only when one request contains them all."""
        matches = {lookup.label: re.search(rf"{lookup.label}=(\d{{6}})", view.dialect.text) for lookup in self._lookups}
        figures = {label: match[1] for label, match in matches.items() if match}
        calls = [_build_fetch_call(view, lookup) for lookup in self._lookups if lookup.label not in figures]
        if not calls:
            return Say(format_report(figures))
        return Say(_build_note(view, figures) if self._takes_notes else "", calls)


def _build_script(lookups: list[Lookup], python_result: str, javascript_result: str) -> Script:
    python_calls = ", ".join(lookup.python for lookup in lookups)
    javascript_calls = ", ".join(lookup.javascript for lookup in lookups)
    return Script(
        list(dict.fromkeys(lookup.tool for lookup in lookups)),
        f"import asyncio\nresults = await asyncio.gather({python_calls})\n{python_result}",
        f"const results = await Promise.all([{javascript_calls}]);\n{javascript_result}",
    )


def _build_fetch_call(view: RequestView, lookup: Lookup) -> Call:
    """Return a search of the stored result of `lookup` if the request refers to one, or else its call."""
    call = view.build_call(lookup.tool, lookup.arguments)
    summary_lines = re.findall(rf'^e\d+ .*"record":"{lookup.record}"', view.dialect.text, re.M)
    searches = (view.dialect.build_result_search(text, "=") for text in [*view.list_results(call), *summary_lines])
    return next(filter(None, searches), call)


def _build_note(view: RequestView, figures: dict[str, str]) -> str:
    earlier_text = "\n".join(turn.text for turn in view.conversation.turns)
    return " ".join(f"{label}={figure}" for label, figure in figures.items() if f"{label}=" not in earlier_text)
