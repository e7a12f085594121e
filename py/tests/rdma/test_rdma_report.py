"""A report to Mooncake: "transport retry counter exceeded" across hosts, whose files also disagreed."""

import json
import re

import pytest

import reports
from reports import Diagnosis
from rigs import SIZE, checksum_of, packets_of
from support import eventually

# The lab's devices have other names.
FILES = [config | {"device_name": "rxe0"} for config in (reports.PIPE_ON_ONE_HOST, reports.PIPE_ON_TWO_HOSTS)]
CONFIG = FILES[1]
WRONG_GID = {"MC_GID_INDEX": "2"}
START = """
from mooncake.engine import TransferEngine
engine, region = TransferEngine(), memory(size, seed)
assert engine.initialize(*(config[key] for key in (end, "metadata_server", "protocol", "device_name"))) == 0
assert engine.register_memory(address_of(region), size) == 0
"""
WRITE = "timed(engine.transfer_sync_write, config['decode_url'], address_of(region), base, size)"
DOCTOR = """
paths = [f"{os.environ['TMPDIR']}/host-{number}.json" for number in range(len(texts))]
for path, text in zip(paths, texts):
    with open(path, "w") as file:
        file.write(text)
status = kvferry._native.run_kvferry(["kvferry", "doctor", "--json", *words, *paths], [])
"""


@pytest.fixture
def metadata_server(hosts, decoy):
    # It comes after the decoy's address, which so keeps its GID.
    hosts[1].shell("ip address add 192.0.2.9/32 dev lo")
    server = hosts[1].python()
    server(
        "from mooncake import _http, _records; serving = _http.serving('192.0.2.9', 8999, _records.Records())"
    )
    server("serving.__enter__()")
    yield
    hosts[1].shell("ip address del 192.0.2.9/32 dev lo")


def start(hosts, **settings):
    prefill, decode = (host.python(**settings) for host in hosts)
    prefill(START, config=CONFIG, end="prefill_url", size=SIZE, seed=1)
    decode(START, config=CONFIG, end="decode_url", size=SIZE, seed=2)
    prefill("None", base=decode("address_of(region)"))
    return prefill, decode


def doctor(host, configs, *words, **settings):
    python = host.python(**settings)
    # Emulated hosts are many times slower than real ones.
    python(DOCTOR, texts=[json.dumps(config) for config in configs], words=["--timeout=30s", *words])
    return Diagnosis(python("status"), re.search(r"(?ms)^\{$.*^\}$", python.log)[0])


def test_the_gid_that_works_is_found_and_named(hosts, metadata_server):
    prefill, decode = start(hosts)
    assert prefill(WRITE)[1] == 0
    eventually(lambda: "rxe0 GID 1 (192.0.2.1) to rxe0 GID 1 (192.0.2.2)" in prefill.log)
    with packets_of(hosts[0]) as moved:
        assert prefill(WRITE)[1] == 0
    assert moved[0] >= SIZE
    assert decode("checksum(region)") == checksum_of(1)

    healthy = doctor(hosts[0], [CONFIG])
    assert healthy.said("fault") == healthy.said("warning") == ""
    assert re.search(r"rxe0:1 is active .* MTU 4096: .*GID 1 \(192.0.2.1\)", healthy.said("ok", "rdma"))
    assert "over RDMA" in healthy.said("ok", "engines")
    assert "disagree on decode_url" in doctor(hosts[0], FILES, "--offline").said("fault")
    absent = doctor(hosts[0], [reports.PIPE_ON_TWO_HOSTS]).said("warning", "rdma")
    assert 'there is no RDMA device ["mlx5_1"]; this host has rxe0, rxe1' in absent


def test_a_wrong_gid_fails_with_the_one_that_works(hosts, metadata_server):
    prefill, _ = start(hosts, **WRONG_GID)
    seconds, code = prefill(WRITE)
    assert code == -1
    assert seconds < 5
    remedy = r"nset it on both hosts, or use GIDs that work: rxe0 GID 1 \(192.0.2.1\) here"
    assert re.search(f"transport retry counter exceeded.*{remedy}", prefill.log)
    faults = doctor(hosts[0], [CONFIG], **WRONG_GID).said("fault")
    assert re.fullmatch(f".*MC_GID_INDEX pins.*transport retry counter exceeded.* => u{remedy}.*\n", faults)
    assert "MC_GID_INDEX=3 is empty" in doctor(hosts[0], [CONFIG], MC_GID_INDEX="3").said("fault", "rdma")
