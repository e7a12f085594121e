import argparse
import os
import platform
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import versus
from common import BenchError, above_zero, folder_with, processor, temporary_user_folders
from versus import drivers, hosts, latency, peers, plot, threads, tls
from versus.lab import Plan
from versus.libraries import MOONCAKE, NIXL, OURS, Library
from versus.results import Results


class _Part(Protocol):
    def measure(self, plan: Plan, results: Results) -> None: ...
    def markdown(self, results: Results) -> list[str]: ...
    def misses(self, results: Results) -> Iterator[str]: ...


_PARTS: dict[str, _Part] = {
    "peers": peers,
    "drivers": drivers,
    "threads": threads,
    "latency": latency,
    "tls": tls,
}
_ON_THE_WIRE_ONLY = "drivers", "tls"
_MISSED = 3


def _parse() -> argparse.Namespace:
    epilog = f"Needs root. Exits with {_MISSED} if a target is missed, and 1 for a failed call or wrong byte."
    parser = argparse.ArgumentParser("versus", description=versus.__doc__, epilog=epilog)
    add, places = parser.add_argument, "; ".join(f"{name} is {what}" for name, what in hosts.PLACES.items())
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)} (all)")
    add("--place", choices=hosts.PLACES, help=f"{places} (both)")
    add("--rounds", type=above_zero(int), default=3, help="to take the medians of (3)")
    add("--seconds", type=above_zero(float), default=1.0, help="for each case in each round (1)")
    add("--shrink", type=int, choices=[1, 4, 16], default=1, help="divides memory and batches, for a dry run")
    add("--mooncake", type=folder_with("mooncake"), help="a folder in which the real Mooncake is installed")
    add("--nixl", type=folder_with("nixl_cu12"), help="a folder in which NIXL is installed")
    add("--out", type=Path, default=Path("target/versus"), help="for the JSON and the log (%(default)s)")
    add("--svg", type=Path, help="draw the bandwidths of the part `peers` in this file")
    add("--saved", action="store_true", help="measure nothing, and show the results that are in --out")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.parts if name not in _PARTS]:
        parser.error(f"{unknown[0]} is no part; choose from {', '.join(_PARTS)}")
    every = [name for name in _PARTS if name not in _ON_THE_WIRE_ONLY or options.place != "local"]
    if unfit := [name for name in options.parts if name not in every]:
        parser.error(f"the part {unfit[0]} runs on the wire only")
    options.parts = options.parts or every
    if options.svg and "peers" not in options.parts:
        parser.error("--svg draws the part `peers`")
    return options


def _machine() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    kernel = platform.release().partition("-")[0]
    return f"{processor()}, {memory:.0f} GiB, Linux {kernel}, Python {platform.python_version()}"


def _method(plan: Plan) -> str:
    rounds = f"Medians of {plan.rounds} rounds." if plan.rounds > 1 else "One round."
    shrunk = f" Memory and batches are 1/{plan.shrink} of their size, so the figures mean nothing."
    return rounds + shrunk if plan.shrink > 1 else rounds


def _measure(name: str, options: argparse.Namespace) -> Results:
    mooncake = {MOONCAKE: options.mooncake}
    folders = {"peers": mooncake | {NIXL: options.nixl}, "tls": mooncake}.get(name, {})
    plan = Plan(
        peers=[Library(peer, folder) for peer, folder in folders.items() if folder],
        places=[options.place] if options.place else list(hosts.PLACES),
        rounds=options.rounds,
        seconds=options.seconds,
        shrink=options.shrink,
        log=options.out / "last.log",
    )
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(_machine(), _method(plan), {it.name: it.version() for it in [OURS, *plan.peers]})
    _PARTS[name].measure(plan, results)
    return results


def _run(name: str, options: argparse.Namespace) -> list[str]:
    """Returns the targets that were missed."""
    part, path = _PARTS[name], options.out / f"{name}.json"
    if options.saved:
        results = Results.load(path)
    else:
        results = _measure(name, options)
        results.save(path)
        print(f"Wrote {path}", file=sys.stderr)
    versions = ", ".join(" ".join(it) for it in results.versions.items())
    heading = [f"## {part.__doc__}", f"{versions} on {results.machine}. {results.method}"]
    print(*heading, *part.markdown(results), sep="\n\n", end="\n\n", flush=True)
    if name == "peers" and options.svg:
        plot.draw(results, options.svg)
        print(f"Wrote {options.svg}", file=sys.stderr)
    return list(part.misses(results))


@temporary_user_folders()
def main() -> None:
    options = _parse()
    try:
        misses = [miss for name in options.parts for miss in _run(name, options)]
    except (BenchError, OSError) as error:
        sys.exit(f"versus: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    for miss in misses:
        print(f"Missed, {miss}", file=sys.stderr)
    sys.exit(_MISSED if misses else 0)


main()
