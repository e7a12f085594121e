"""The harness of `make bench` works, at a size that says nothing about speed."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support import eventually, run

BENCH = str(Path(__file__).parents[2] / "bench")
VERSUS = [sys.executable, "-m", "versus", "--shrink", "16", "--rounds", "1", "--seconds", "0.01"]
#: With a missed target, which at this size is chance.
FINISHED = (0, 3)

#: Each runs in every process at its start.
FAULTS = {
    "the engine's": """
import ctypes
from mooncake.engine import TransferEngine

read = TransferEngine.batch_transfer_sync_read

def read_with_a_wrong_bit(self, peer, local, remote, lengths):
    code = read(self, peer, local, remote, lengths)
    ctypes.c_uint8.from_address(local[-1] + lengths[-1] - 1).value ^= 1
    return code

TransferEngine.batch_transfer_sync_read = read_with_a_wrong_bit
""",
    "the store's": """
from mooncake.store import MooncakeDistributedStore

def get_nothing(self, keys, addresses, lengths):
    return [sum(each) for each in lengths]

MooncakeDistributedStore.batch_get_into_multi_buffers = get_nothing
""",
}


@pytest.fixture
def namespaces():
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    if run("sh", "-c", "unshare --net --mount ip link add type veth").returncode:
        pytest.skip("needs `ip`, and leave to make network namespaces")


def versus(out, *words, **settings):
    return run(*VERSUS, "--out", out, *words, PYTHONPATH=os.pathsep.join([BENCH, str(out)]), **settings)


def test_the_cases_are_measured_and_drawn(namespaces, tmp_path):
    # Inherited, this setting would stop every process.
    result = versus(tmp_path, "peers", "--place", "wire", KVFERRY_DRIVER="none")
    assert result.returncode == 0, result.stderr
    plain, *cases = json.loads((tmp_path / "peers.json").read_text())["rows"]
    assert plain["samples"]["plain"][0] > 0
    assert len(cases) == 16
    assert all(f"| {case['case']} | {case['unit']} |" in result.stdout for case in cases)
    again = versus(tmp_path, "peers", "--saved", "--svg", tmp_path / "plot.svg")
    assert again.stdout == result.stdout, again.stderr
    assert cases[0]["case"] in (tmp_path / "plot.svg").read_text("utf-8")


def test_threads_and_latency_are_measured(namespaces, tmp_path):
    result = versus(tmp_path, "threads", "latency", "--place", "local")
    assert result.returncode in FINISHED, result.stderr
    assert "| Store get, 4 KiB |" in result.stdout
    assert "| Beside another process's puts |" in result.stdout


@pytest.mark.parametrize("case", FAULTS)
def test_wrong_bytes_fail_the_run(namespaces, tmp_path, case):
    (tmp_path / "sitecustomize.py").write_text(FAULTS[case])
    result = versus(tmp_path, "peers", "--place", "local")
    assert result.returncode == 1
    assert f"versus: kvferry, local: wrong bytes in {case}" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(("p99", "status"), [([1, 1.9, 9], 0), ([1, 2.1, 9], 3)])
def test_a_missed_target_is_in_the_status(tmp_path, p99, status):
    rows = [{"place": "wire", "case": "Alone", "unit": "ms", "samples": {"p99": p99}}]
    saved = {"machine": "", "method": "", "versions": {}, "rows": rows}
    (tmp_path / "latency.json").write_text(json.dumps(saved))
    result = versus(tmp_path, "latency", "--saved")
    assert result.returncode == status, result.stderr
    assert ("Missed, wire: Alone" in result.stderr) == bool(status)


def test_a_killed_run_leaves_no_process(namespaces, processes, tmp_path):
    harness = processes.start(*VERSUS, "latency", "--seconds", "60", "--out", tmp_path, PYTHONPATH=BENCH)

    def alive():
        """The parent of each process that is not yet a zombie."""
        rows = map(str.split, run("sh", "-c", "cat /proc/[0-9]*/stat").stdout.splitlines())
        return {int(row[0]): row[3] for row in rows if row[2] != "Z"}

    def children():
        return {pid for pid, parent in alive().items() if parent == str(harness.popen.pid)}

    # Two hosts, the master, the node and two clients.
    eventually(lambda: len(children()) == 6)
    started = children()
    harness.stop(signal.SIGKILL)
    eventually(lambda: not started & alive().keys())
