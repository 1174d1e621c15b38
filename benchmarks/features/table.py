"""The results as Markdown. `results` maps a database and a scale to the cases by name."""

import os
from collections import defaultdict


def _format_cells(runs):
    """Return one database's CPU and query cells, with a value for each scale."""
    if not all(run and "cpu" in run for run in runs):
        return ["failed", ""]
    times = " → ".join(f"{run['cpu'] * 1000:,.{0 if run['cpu'] >= 0.001 else 1}f}" for run in runs)
    return [times, " → ".join(dict.fromkeys(f"{run['queries']:,}" for run in runs))]


def _select_rows(results, show_all):
    """Yield a title and case name for each feature, and for each other group's median and slowest case.

    Cases are ranked by CPU at the largest scale.
    """
    largest = max(scale for _, scale in results)
    groups, cost = defaultdict(dict), defaultdict(float)
    for (_, scale), cases in results.items():
        for name, run in cases.items():
            groups[run["group"]][name] = None
            cost[name] += run.get("cpu", 0) if scale == largest else 0
    for group, names in groups.items():
        if show_all or group == "Feature":
            yield from ((name, name) for name in names)
        else:
            ranked = sorted(names, key=cost.get)
            yield f"{group}: median of {len(ranked)}", ranked[len(ranked) // 2]
            yield f"{group}: slowest, `{ranked[-1]}`", ranked[-1]


def format_table(results, show_all):
    databases, scales = (list(dict.fromkeys(part)) for part in zip(*results, strict=True))
    yield "| Case | " + " | ".join(f"{database}, ms | Queries" for database in databases) + " | Memory, MB |"
    yield "|---" * (2 + 2 * len(databases)) + "|"
    for title, name in _select_rows(results, show_all):
        cells = [
            cell
            for database in databases
            for cell in _format_cells([results[database, scale].get(name) for scale in scales])
        ]
        memory = max(cases.get(name, {}).get("memory", 0) for cases in results.values())
        yield f"| {title} | {' | '.join(cells)} | {memory:,.0f} |"


def format_notes(results):
    runs = [run for cases in results.values() for run in cases.values() if "cpu" in run]
    if loads := [run["load"] for run in runs]:
        yield f"Load average: {min(loads):.1f} to {max(loads):.1f} on {os.cpu_count()} cores"
    # On SQLite a transaction blocks every other writer.
    on_sqlite = [run for (database, _), cases in results.items() if database == "SQLite" for run in cases.values()]
    if transactions := [(run["longest transaction"], run["name"]) for run in on_sqlite if "cpu" in run]:
        yield "Longest transaction on SQLite: {:.1f} s of CPU ({})".format(*max(transactions))
