"""A 4 KiB get beside a bulk transfer to the same node"""

from collections.abc import Iterator

from versus import contention, lab, store
from versus.lab import Plan
from versus.results import Results, table, turns
from versus.workload import MIB, PAGED_VALUES, Sizes

_TARGET_MS = 2
_BULK = "Bulk, GB/s"
_SIZES = Sizes(stored=256 * MIB, pool=1024 * MIB)


def measure(plan: Plan, results: Results) -> None:
    for place in plan.places:
        for _, library in turns("latency", place, plan.rounds, {"store": plan.ours}):
            with lab.opened(plan, library, place, _SIZES) as it:
                client = it.store()
                rivals = {"thread": client, "process": it.start(it.near, store.Client, it.job)}
                cases = {"Alone": client.call(contention.probe)}
                for kind, rival in rivals.items():
                    for verb in ("get", "put"):
                        rival.call(contention.start_bulk, verb)
                        figures = client.call(contention.probe)
                        figures[_BULK] = rival.call(contention.finish_bulk)
                        cases[f"Beside another {kind}'s {verb}s"] = figures
            for case, figures in cases.items():
                for column, value in figures.items():
                    results.row(place, case, "ms").add(column, value)


def markdown(results: Results) -> list[str]:
    tables = [
        table(
            [place.title(), "p50, ms", "p99, ms", _BULK],
            ([row.case, *map(row.cell, ["p50", "p99", _BULK])] for row in rows),
            labels=1,
        )
        for place, rows in results.by_place().items()
    ]
    return [*tables, f"The bulk transfer moves batches of {PAGED_VALUES} without a pause."]


def misses(results: Results) -> Iterator[str]:
    for row in results.rows:
        if row["p99"] >= _TARGET_MS:
            yield f"{row.place}: {row.case}, a get's p99 is {row['p99']:.2f} ms, not under {_TARGET_MS} ms"
