"""Scripts with known counts, read back through Prometheus's own parser."""

import json
import re
from pathlib import Path

import pytest

import kvferry
from namespaces import pair
from support import KIB, LOOPBACK, MIB, PAGES, command, eventually, http, run

parser = pytest.importorskip("prometheus_client.parser")

ROOT = Path(__file__).parents[2]
VALUE = 256 * KIB


def samples(text):
    """By name without its prefix, and then the labels' values in the order of their names."""
    return {
        (sample.name.removeprefix("kvferry_"), *dict(sorted(sample.labels.items())).values()): sample.value
        for family in parser.text_string_to_metric_families(text)
        for sample in family.samples
    }


def counts(text):
    """All that is not zero and does not depend on the clock."""
    timed = ("_bucket", "_sum")
    return {key: value for key, value in samples(text).items() if value and not key[0].endswith(timed)}


def scrape(address):
    status, text = http(address, "GET", "/metrics")
    assert status == 200
    return text.decode()


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_scripted_store_is_counted_exactly_by_client_node_and_master(processes, monkeypatch, transport):
    monkeypatch.setenv("KVFERRY_TRANSPORT", transport)
    master = processes.watched_master()
    node, client = processes.node(master.address, "1MiB", "--admin-port=0"), processes.python()
    client(
        """
        store = kvferry.Store(master)
        for key in "abcd":
            store.put(key, noise(size))
        store.put("d", noise(size))
        store.put("evicts-a", noise(size))
        assert store.exists_batch(["a", "b", "c"]) == [False, True, True]
        assert store.get("b") == noise(size) and store.get_batch(["a"]) == [None]
        assert store.get_into_batch(["a", "c"], [bytearray(1000), bytearray(size)]) == [None, size]
        assert store.remove_batch(["a", "b"]) == [False, True]
        """,
        master=master.address,
        size=VALUE,
    )
    with pytest.raises(kvferry.NoSpaceError):
        client("store.put('huge', bytes(2 * MIB))")
    with pytest.raises(kvferry.BufferTooSmallError):
        client("store.get_into('c', bytearray(1))")

    assert counts(client("kvferry.metrics()")) == {
        ("call_seconds_count", "put"): 7,
        ("call_seconds_count", "get"): 4,
        ("call_seconds_count", "lookup"): 1,
        ("call_seconds_count", "remove"): 1,
        ("call_failures_total", "put", "no_space"): 1,
        ("call_failures_total", "get", "buffer_too_small"): 1,
        ("client_keys_total", "put", "stored"): 5,
        ("client_keys_total", "put", "duplicate"): 1,
        ("client_keys_total", "get", "hit"): 2,
        ("client_keys_total", "get", "miss"): 2,
        ("client_keys_total", "lookup", "hit"): 2,
        ("client_keys_total", "lookup", "miss"): 1,
        ("client_keys_total", "remove", "hit"): 1,
        ("client_keys_total", "remove", "miss"): 1,
        ("client_bytes_total", "put", "stored"): 5 * VALUE,
        ("client_bytes_total", "put", "duplicate"): VALUE,
        ("client_bytes_total", "get", "hit"): 2 * VALUE,
        ("client_bytes_total", "get", "miss"): 1000,
        ("transport_bytes_total", "sent", "client", transport): 5 * VALUE,
        ("transport_bytes_total", "received", "client", transport): 2 * VALUE,
    }
    # The master's check of the node's address is a request too, and so is the duplicate's of its holder.
    eventually(lambda: ("request_seconds_count", "node") in counts(scrape(node.expect(PAGES)[1])))
    assert counts(scrape(node.expect(PAGES)[1])) == {
        ("request_seconds_count", "node"): 9,
        ("transport_bytes_total", "received", "node", transport): 5 * VALUE,
        ("transport_bytes_total", "sent", "node", transport): 2 * VALUE,
    }
    events = {"stored": 5, "duplicate": 1, "evicted": 1, "removed": 1}
    assert counts(scrape(master.pages)) == {
        ("master_leads",): 1,
        ("master_keys",): 3,
        ("master_nodes", "serving"): 1,
        ("master_node_capacity_bytes", node.address): MIB,
        ("master_node_used_bytes", node.address): 3 * VALUE,
        ("master_tenant_used_bytes", "default"): 3 * VALUE,
        ("master_tenant_share_bytes", "default"): MIB,
        ("master_lookup_keys_total", "check", "hit"): 2,
        ("master_lookup_keys_total", "check", "miss"): 1,
        ("master_lookup_keys_total", "get", "hit"): 3,
        ("master_lookup_keys_total", "get", "miss"): 2,
        ("master_prompt_blocks_total", "evicted_recently", "default"): 1,
        ("master_prompt_blocks_total", "after_gap", "default"): 2,
        ("master_hit_bytes_total", "check"): 2 * VALUE,
        ("master_hit_bytes_total", "get"): 3 * VALUE,
        **{("master_values_total", event): count for event, count in events.items()},
        **{("master_value_bytes_total", event): count * VALUE for event, count in events.items()},
        ("master_values_total", "refused"): 1,
        ("master_value_bytes_total", "refused"): 2 * MIB,
        # 7 claims, 5 commits, 5 lookups and a removal.
        ("request_seconds_count", "master"): 18,
    }
    assert not re.search("WARN|ERROR", master.log + node.log + client.log)


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_scripted_engine_is_counted_exactly_at_both_ends(processes, monkeypatch, refusing, transport):
    monkeypatch.setenv("KVFERRY_TRANSPORT", transport)
    target, initiator = processes.target(MIB), processes.python()
    initiator(
        """
        engine = kvferry.Engine(LOOPBACK)
        engine.write(peer, noise(100_000), base)
        engine.write(peer, noise(10), base)
        engine.read(peer, bytearray(70_000), base)
        """,
        peer=target.address,
        base=target.base,
    )
    with pytest.raises(kvferry.OutOfRangeError):
        initiator("engine.read(peer, bytearray(2), base + MIB - 1)")
    with pytest.raises(kvferry.UnreachableError):
        initiator("engine.write(nobody, b'x', base)", nobody=refusing)
    assert counts(initiator("kvferry.metrics()")) == {
        ("call_seconds_count", "write"): 3,
        ("call_seconds_count", "read"): 2,
        ("call_failures_total", "read", "out_of_range"): 1,
        ("call_failures_total", "write", "unreachable"): 1,
        ("transport_bytes_total", "sent", "initiator", transport): 100_010,
        ("transport_bytes_total", "received", "initiator", transport): 70_000,
    }
    assert counts(target("kvferry.metrics()")) == {
        ("request_seconds_count", "engine"): 3,
        ("request_failures_total", "out_of_range", "engine"): 1,
        ("transport_bytes_total", "received", "target", transport): 100_010,
        ("transport_bytes_total", "sent", "target", transport): 70_000,
    }


def test_a_slow_call_lands_in_a_slow_bucket(processes, master, node):
    client = processes.python()
    client("store = kvferry.Store(master)", master=master.address)
    master.pause()
    with pytest.raises(kvferry.DeadlineError):
        client("store.exists_batch(['a', 'b'], timeout=0.3)")
    seen = samples(client("kvferry.metrics()"))
    assert [seen["call_seconds_bucket", "lookup", bound] for bound in ("0.25", "30")] == [0, 1]
    assert seen["call_failures_total", "lookup", "timeout"] == 2


def test_a_lost_node_is_counted_with_what_it_took_and_what_was_copied(processes):
    master = processes.watched_master("--node-ttl=1s")
    lost, kept = (processes.node(master.address) for _ in range(2))
    with kvferry.Store(master.address) as store:
        store.put("single", bytes(100), prefer=[lost.address])
        store.put("double", bytes(200), replicas=2)
    processes.node(master.address)
    lost.stop()
    seen = eventually(
        lambda: ("master_values_total", "copied") in (it := counts(scrape(master.pages))) and it
    )
    assert [seen["master_value_bytes_total", event] for event in ("lost", "copied")] == [100, 200]
    assert (seen["master_expulsions_total",], seen["master_nodes", "serving"]) == (1, 2)
    assert ("master_node_used_bytes", kept.address) in seen


def test_each_rank_serves_its_metrics_on_a_port_of_the_range_and_none_fails_for_lack_of_one(processes):
    with pair() as (host, _):
        ranks = [processes.python(host.prefix, KVFERRY_METRICS=f"{LOOPBACK}:9400-9401") for _ in range(3)]
        for count, rank in enumerate(ranks, 1):
            rank("store = kvferry.Store(); store.exists_batch(['key'] * count)", count=count)
        for count, port in [(1, 9400), (2, 9401)]:
            text = ranks[2]("http(address, 'GET', '/metrics')[1].decode()", address=f"{LOOPBACK}:{port}")
            assert samples(text)["client_keys_total", "lookup", "miss"] == count
        assert ['every port of "9400-9401" is taken' in rank.log for rank in ranks] == [False, False, True]


def test_the_manual_and_the_dashboard_name_the_metrics_that_exist(processes):
    master, client = processes.watched_master(), processes.python()
    client("store = kvferry.Store(master, lend=MIB, address=LOOPBACK)", master=master.address)
    client("store.put('key', b'x'), store.exists('key')")
    client("store._client.report_prompt('model', [0, 16, 0, 0], [], 16).wait(20)")
    with pytest.raises(kvferry.Error):
        client("store.put('', b'x')")
    http(master.address, "GET", "/")
    real = set(re.findall(r"# TYPE (\w+)", scrape(master.pages) + client("kvferry.metrics()")))
    assert set(re.findall(r"`(kvferry_\w+)`", (ROOT / "docs/monitoring.md").read_text("utf-8"))) == real
    panels = json.loads((ROOT / "tools/deploy/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert {name.removesuffix("_bucket") for name in re.findall(r"kvferry_\w+", queries)} == real


def test_the_log_can_be_json_with_one_line_for_each_event(processes):
    words = command("kvferry-master"), "--host", LOOPBACK, "--port=0"
    master = processes.start(*words, KVFERRY_LOG_FORMAT="JSON")
    address = master.expect(r'listening on ([^"]+)')[1]
    for _ in range(50):
        http(address, "GET", "/")
    assert run(command("kvferry"), "status", "--master", address).returncode == 0
    events = [json.loads(line) for line in master.log.splitlines()]
    assert all({"timestamp", "level", "target", "message"} <= set(event) for event in events)
    assert 0 < sum(event["level"] == "WARN" for event in events) <= 15
