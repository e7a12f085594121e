"""`transfer_bench qualify` measures each rail by itself."""

import json
import shlex

import pytest

from rigs import packets_of
from support import command, eventually, port_of

#: Emulated guests on a busy host take seconds to make their first rail, and move about 1 MB/s.
QUALIFY = [command("transfer_bench"), "qualify", "--json", "--timeout=20s", "--slow-below=0%"]


def targets(hosts, first="None"):
    for host in hosts:
        process = host.python()
        process(first)
        process.send("kvferry._native.run_transfer_bench(['transfer_bench', 'target'], [])")
        eventually(lambda process=process: "listening" in process.log)
    return [host.ips[0] for host in hosts]


def nodes(hosts):
    first, second = (host.python() for host in hosts)
    first("store = kvferry.Store(address='0.0.0.0', lend='8 MiB')")
    master = f"{hosts[0].ips[0]}:{port_of(first('store.master'))}"
    second("store = kvferry.Store(master, lend='8 MiB', connect_timeout=20)", master=master)
    return ["--master", master]


def links_of(host, *words):
    """By the sender's number and the rail."""
    report = json.loads(host.shell(shlex.join([*QUALIFY, *words]) + " || true"))
    # pytest shows it if the test has failed.
    print(json.dumps(report, indent=1))
    return {(int(link["from"].partition(":")[0][-1]), link["rail"]): link for link in report["links"]}


def verdicts(links):
    return {name: link["verdict"] for name, link in links.items()}


@pytest.mark.parametrize("start", [targets, nodes])
def test_a_cut_rail_is_dead_both_ways_and_the_others_are_sound(hosts, start):
    words = start(hosts)
    hosts[1].cut(1)
    links = links_of(hosts[0], *words)
    due = {"tcp": "ok", "rxe0": "ok", "rxe1": "dead"}
    assert verdicts(links) == {(sender, rail): due[rail] for sender in (1, 2) for rail in due}
    assert links[1, "rxe0"]["path"].startswith("rxe0 GID 1 (192.0.2.1) to rxe0 GID 1 (192.0.2.2)")
    assert links[2, "rxe0"]["compared_bytes"] > 0
    eventually(lambda: hosts[0].queue_pairs() + hosts[1].queue_pairs() == 0)


def test_a_rail_that_is_slow_one_way_is_marked_and_only_its_own_device_is_used(hosts):
    words = targets(hosts)
    hosts[0].shell("tc qdisc add dev eth1 root netem rate 2mbit")
    with packets_of(hosts[0]) as moved:
        links = links_of(hosts[0], *words, "--rails=rxe1", "--slow-below=0.3MB/s")
    assert verdicts(links) == {(1, "rxe1"): "slow", (2, "rxe1"): "ok"}
    assert moved[0] == 0 < moved[1]


def test_a_gpu_that_its_port_refuses_is_dead(hosts):
    words = targets(hosts, "import gpu; cuda = gpu.Cuda()")
    links = links_of(hosts[0], *words, "--gpu", "--rails=rxe0/gpu0")
    assert verdicts(links) == {(1, "rxe0/gpu0"): "dead", (2, "rxe0/gpu0"): "dead"}
    assert "GPUDirect does not work" in links[1, "rxe0/gpu0"]["detail"]
