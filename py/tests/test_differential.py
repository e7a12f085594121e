"""The same seeded calls through Mooncake's own wheel and through our package."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import transcript
from support import Processes, eventually, run

SEEDS = os.environ.get("KVFERRY_TEST_SEEDS", "8")
PORT = "50051"


def transcript_of(scripts, output):
    """Runs the master and the calls of one environment, in a network namespace that has only loopback."""
    with Processes() as processes:
        # No lease ends during the test, however slow the machine.
        flags = f"--rpc_port={PORT}", "--default_kv_lease_ttl=3600000", "--client_ttl=600"
        in_namespace = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
        master = processes.start(*in_namespace, f"{scripts}/mooncake_master", *flags)
        namespace = Path(f"/proc/{master.popen.pid}/ns/net")
        eventually(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
        beside = "nsenter", f"--net={namespace}"
        eventually(lambda: run(*beside, "ss", "-Hltn", f"sport = {PORT}").stdout)
        words = f"{scripts}/python", transcript.__file__, PORT, SEEDS, output
        result = run(*beside, *words, timeout=240, MC_FORCE_TCP="1")
        assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(output.read_text())


@pytest.fixture(scope="module")
def transcripts(tmp_path_factory):
    if not (venv := os.environ.get("KVFERRY_TEST_MOONCAKE")):
        pytest.skip("KVFERRY_TEST_MOONCAKE does not name a venv with mooncake-transfer-engine-non-cuda")
    if (
        not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss")))
        or run("unshare", "--net", "true").returncode
    ):
        pytest.skip(
            "Mooncake listens everywhere, and its network namespace needs root, util-linux and iproute2"
        )
    folder = tmp_path_factory.mktemp("transcripts")
    return transcript_of(f"{venv}/bin", folder / "theirs"), transcript_of(
        Path(sys.executable).parent, folder / "ours"
    )


@pytest.mark.timeout(600)
def test_every_result_and_every_byte_is_the_same(transcripts):
    theirs, ours = (it["rows"] for it in transcripts)
    assert len(theirs) == int(SEEDS) * transcript.CALLS
    for their_row, our_row in zip(theirs, ours, strict=True):
        assert our_row == their_row
        # Both would agree on a call that is misspelt.
        assert not str(our_row[2]).endswith("Error")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("call", transcript.DIFFERENCES)
def test_the_differences_on_purpose(transcripts, call):
    assert tuple(it["differences"][call] for it in transcripts) == transcript.DIFFERENCES[call]
