"""Plants bugs in a copy of the source, one at a time, and fails unless the simulator catches every one.

With arguments, it plants only the bugs whose names contain one of them.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target" / "planted"
SOURCES = ["Cargo.toml", "Cargo.lock", "core", "transports", "master", "py", "bench", "tools"]
SEEDS = 3600


class Bug(NamedTuple):
    name: str
    path: str
    #: Text that occurs once in the file, and what takes its place.
    edits: dict[str, str]
    #: How the simulator's verdict must begin.
    verdict: str
    #: The only kind of world that can show it, if there is just one.
    theme: str | None = None


BUGS = [
    Bug(
        "a dropped value keeps its record in the pool file",
        "core/node/src/table.rs",
        {"self.1 = None;": "std::mem::forget(self.1.take());"},
        "wrong bytes|came back|lost",
        "takeovers",
    ),
    Bug(
        "a pool file that returns loses what was upserted last",
        "master/src/directory/tombstones.rs",
        {" && it != spared.also": ""},
        "lost",
        "takeovers",
    ),
    Bug(
        "an extent is reused while a transfer holds it",
        "core/memory/src/pool/mod.rs",
        {
            "self.pool.lingering_bytes.fetch_add(": (
                "self.extents().for_each(|extent| self.pool.state.lock().allocator.free(extent));"
                "self.pool.lingering_bytes.fetch_add("
            ),
            "self.extents().for_each(|extent| self.pool.release(&mut state, extent));": (
                "if !*self.lingers.get_mut() {self.extents().for_each(|it| state.allocator.free(it)); }"
            ),
            # Otherwise a value that is promoted from a disk would be freed twice.
            "self.lingers.swap(false, Relaxed)": "false",
        },
        "wrong bytes",
    ),
    Bug(
        "a get does not follow a value that has moved",
        "core/client/src/get.rs",
        {"!self.tried.contains(&node.id)": "false"},
        "lost|failed read",
    ),
    Bug(
        "a removal does not wait for the value's holders",
        "master/src/directory/removal.rs",
        {"!held.awaited.are_dropped(&self.members)": "false"},
        "came back",
    ),
    Bug(
        "a new master forgets what it has removed",
        "master/src/directory/membership.rs",
        {"self.was_removed(slot, key, value.version)": "false"},
        "came back",
    ),
    Bug(
        "a node that missed a master's removals keeps its values",
        "master/src/directory/recovery.rs",
        {"start_of(came_from) < start_of(self.earlier_removal_epoch)": "false"},
        "came back",
    ),
    Bug(
        "a leader serves after its lease",
        "master/src/handle.rs",
        {"time >= end": "false"},
        "came back|lost",
    ),
    Bug(
        "a drain ends while its copies are on their way",
        "master/src/directory/repair.rs",
        {"safe < staying": "false"},
        "lost",
    ),
    Bug(
        "a dead writer's claim is never reclaimed",
        "master/src/directory/put.rs",
        {"claim.expires < self.now": "false", "self.writers.has_ended(claim.client, self.now)": "false"},
        "no progress",
    ),
    Bug(
        "a disk does not erase what was removed",
        "core/node/src/disk/erasing.rs",
        {"!positions.is_empty()": "false"},
        "came back",
    ),
    Bug(
        "a disk that was away brings back what was removed meanwhile",
        "master/src/directory/tombstones.rs",
        {"range(skipped as usize..)": "range(..0)"},
        "came back",
    ),
    Bug(
        "a master that has lost its state takes any disk back",
        "master/src/epochs.rs",
        {"listed.contains(&epoch)": "true"},
        "came back",
    ),
    Bug(
        "a disk that is slow to erase keeps its name",
        "core/node/src/disk/ledger.rs",
        {"(NodeId::random(), None, None)": "(self.disk, None, None)"},
        "came back",
    ),
    Bug(
        "a value that is slow to load is missing",
        "core/node/src/tier.rs",
        {"None if disk.has(key, value)": "None if false"},
        "lost",
    ),
    Bug(
        "a cancelled put keeps its room",
        "core/client/src/aborts.rs",
        {"state.waiting.len() < MOST_WAITING": "false"},
        "no progress",
    ),
    Bug(
        "a put trusts a dead node to have its key",
        "core/client/src/put.rs",
        {"Status::Exists if location.holders.is_empty()": "Status::Exists if true"},
        "unreadable",
    ),
    Bug(
        "every node is taken to have a host of its own",
        "master/src/directory/hosts.rs",
        {"hash_one(host_of(&join.node))": "hash_one(&join.node.address)"},
        "one host",
    ),
    Bug(
        "an engine lets a write that was given up land on a later one",
        "core/rpc/src/peer/exchange.rs",
        {"if link.connection.payload_in_flight": "if false"},
        "late write|wrong bytes",
        "engines",
    ),
    Bug(
        "an engine sends the stripes of one call to two processes",
        "core/rpc/src/peer/exchange.rs",
        {"expected != theirs.incarnation": "false"},
        "wrong bytes",
        "engines",
    ),
    Bug(
        "a hand-off is confirmed after its blocks were reused",
        "core/handoff/src/offers.rs",
        {"(Ending::Finished(by), step) if by.contains(&(claim, step))": "(_, HandoffStep::Confirm)"},
        "wrong bytes",
        "handoffs",
    ),
    Bug(
        "a hand-off that nobody reads never expires",
        "core/handoff/src/offers.rs",
        {"now - offer.renewed >= self.timeout": "false"},
        "no progress",
        "handoffs",
    ),
]


def verdict_on(bug: Bug) -> str:
    path, text = COPY / bug.path, (ROOT / bug.path).read_text()
    planted = text
    for old, new in bug.edits.items():
        if text.count(old) != 1:
            sys.exit(f"{bug.path} no longer has {old!r} exactly once; update the bug {bug.name!r}")
        planted = planted.replace(old, new)
    path.write_text(planted)
    build = ["cargo", "build", "--quiet", "--locked", "--profile", "simulation", "-p", "kvferry-simulator"]
    built = subprocess.run([*build, "--target-dir", "target"], cwd=COPY, capture_output=True, text=True)
    path.write_text(text)
    if built.returncode:
        sys.exit(built.stderr)
    simulate = [f"{COPY}/target/simulation/kvferry-simulator", f"--seeds={SEEDS}"]
    if bug.theme:
        simulate.append(f"--theme={bug.theme}")
    result = subprocess.run(simulate, capture_output=True, text=True)
    return (result.stdout or result.stderr).partition("\n")[0]


def main() -> int:
    COPY.mkdir(parents=True, exist_ok=True)
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.rmtree(COPY / name, ignore_errors=True)
            ignore = shutil.ignore_patterns("target", "corpus")
            shutil.copytree(ROOT / name, COPY / name, ignore=ignore, copy_function=shutil.copy)
        else:
            shutil.copy(ROOT / name, COPY / name)
    missed = 0
    for bug in (bug for bug in BUGS if any(words in bug.name for words in sys.argv[1:] or [""])):
        verdict = verdict_on(bug)
        is_caught = re.match(rf"seed \d+: ({bug.verdict})", verdict) is not None
        missed += not is_caught
        print(f"{'caught' if is_caught else 'MISSED'}: {bug.name}\n    {verdict}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
