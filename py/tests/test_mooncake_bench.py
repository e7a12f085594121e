"""`transfer_engine_bench`, with Mooncake's command lines."""

import re

import pytest

from namespaces import pair
from support import LOOPBACK, command, run

BENCH = command("transfer_engine_bench")
SMALL = ["--block_size=16384", "--batch_size", "4", "--threads=2", "--buffer_size=1048576", "--duration=1"]
RESULT = r"Test completed: duration 1\.00, batch count (\d+), throughput (\d+\.\d{3}) (\w+)/s\n"


def bytes_per_unit(result):
    assert result.returncode == 0, result.stderr
    batches, rate, _ = re.search(RESULT, result.stdout).groups()
    return int(batches) * 4 * 16384 / float(rate)


def test_mooncakes_two_lines_work_across_hosts_with_no_metadata_server(processes):
    with pair() as (near, far):
        common = ["--metadata_server=etcd://192.0.2.99:2379", "--protocol=tcp", "--report_precision=3"]
        target = [BENCH, "--mode=target", f"--local_server_name={far.ip}", "--buffer_size=1048576", *common]
        processes.listening(*far.prefix, *target)
        result = run(*near.prefix, BENCH, f"--segment_id={far.ip}", "--report_unit=Mb", *common, *SMALL)
    assert bytes_per_unit(result) == pytest.approx(125_000, rel=0.02)
    assert f"tcp to {far.ip}:50060" in result.stdout


def test_a_named_port_is_used_and_flags_without_meaning_are_named(processes, spare_port):
    address = f"{LOOPBACK}:{spare_port}"
    assert processes.listening(BENCH, "--mode", "target", "--local_server_name", address).address == address
    flags = ["--operation=write", "--report_unit=MiB", "--report_precision=3", "--nic_priority_matrix=x"]
    result = run(BENCH, f"--segment_id={address}", "--use_vram", *flags, *SMALL)
    assert bytes_per_unit(result) == pytest.approx(1 << 20, rel=0.02)
    assert "nic_priority_matrix" in result.stderr
    assert "host memory" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--segment_id"),
        ("--mode=both", "--mode"),
        ("--protocol=nvlink", "--protocol"),
        ("--segment_id={refusing} --operation=erase", "--operation"),
        ("--segment_id={refusing} --threads=0", "--threads"),
        ("--segment_id={refusing} --report_unit=TB", "--report_unit"),
        ("--segment_id={refusing} --buffer_size=1 --batch_size=1", "{refusing}"),
    ],
)
def test_a_bad_line_names_its_cause(line, message, refusing):
    result = run(BENCH, *line.format(refusing=refusing).split())
    assert result.returncode == 1
    assert message.format(refusing=refusing) in result.stderr
    assert "Traceback" not in result.stderr
