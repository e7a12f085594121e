"""Where values go and how long they stay: eviction, leases, pins, replicas and preferred nodes."""

import pytest

import kvferry
from support import KIB, MIB, eventually

QUARTER = bytes(256 * KIB)


@pytest.fixture
def small():
    with kvferry.Store(lend=MIB) as store:
        yield store


def flood(store):
    for n in range(8):
        store.put(f"flood-{n}", QUARTER)


def test_a_full_pool_evicts_what_was_used_longest_ago(small):
    for key in "abcd":
        small.put(key, QUARTER)
    small.get("a")
    assert small.exists("b")
    small.put("e", QUARTER)
    assert small.exists_batch(["a", "b", "c", "d", "e"]) == [True, False, True, True, True]


@pytest.mark.parametrize("lookup", ["exists", "locate"])
def test_a_lease_keeps_a_key_from_eviction(small, lookup):
    small.put_batch(["leased", "probed"], [QUARTER] * 2)
    getattr(small, lookup)("leased", lease=True)
    getattr(small, lookup)("probed")
    flood(small)
    assert small.exists_batch(["leased", "probed"]) == [True, False]


def test_a_lease_yields_only_to_force(small):
    small.put_batch(["a", "b", "free"], [b"1", b"2", b"3"])
    small.exists_batch(["a", "b"], lease=True)
    with pytest.raises(kvferry.LeasedError):
        small.remove("a")
    assert small.clear() == 1
    assert small.remove("a", force=True)
    assert small.clear(force=True) == 1


def test_a_get_takes_no_lease(small):
    small.put("key", b"value")
    small.get("key")
    small.get_into("key", bytearray(5))
    assert small.remove("key")


def test_a_lease_runs_out(processes):
    with kvferry.Store(processes.master("--lease", "100ms").address, lend=MIB) as store:
        store.put("key", b"value")
        assert store.exists("key", lease=True)
        assert eventually(store.clear) == 1


def test_soft_pins_go_last_and_hard_pins_never(small):
    small.put("soft", QUARTER, pin="soft")
    small.put("hard", QUARTER, pin="hard")
    flood(small)
    assert small.exists_batch(["soft", "hard"]) == [True, True]
    small.put("rest", QUARTER * 3, pin="hard")
    assert small.exists_batch(["soft", "hard"]) == [False, True]
    with pytest.raises(kvferry.NoSpaceError):
        small.put("more", b"x")
    assert small.remove("hard")
    small.put("more", b"x")
    assert small.get("more") == b"x"


def test_a_value_larger_than_any_node_evicts_nothing(small):
    small.put("key", b"value")
    with pytest.raises(kvferry.NoSpaceError):
        small.put("huge", bytes(MIB + 1))
    assert small.get("key") == b"value"


def test_prefer_picks_the_node_and_ignores_unknown_ones(store, node, processes, refusing):
    second = processes.node(store.master)
    for preferred in (node.address, second.address):
        store.put(f"one-{preferred}", b"value", prefer=preferred)
        store.put(f"list-{preferred}", b"value", prefer=[refusing, preferred])
        locations = store.locate_batch([f"one-{preferred}", f"list-{preferred}"])
        assert [location.nodes for location in locations] == [[preferred]] * 2


@pytest.mark.parametrize("fault", ["stop", "pause"])
def test_a_replica_serves_when_the_first_node_fails(store, node, processes, fault):
    nodes = {process.address: process for process in (node, processes.node(store.master))}
    store.put("key", b"value", replicas=3)
    holders = store.locate("key").nodes
    assert sorted(holders) == sorted(nodes)
    getattr(nodes[holders[0]], fault)()
    assert store.get("key") == b"value"
