"""A small value is read from where it last was during its lookup. The master has the last word."""

import pytest

import kvferry
from support import eventually, noise, promptly, unread_bytes

SMALL = noise(4096)


def test_the_node_is_asked_before_the_master_has_answered(processes, master, node):
    client = processes.python()
    client("store = kvferry.Store(master); store.put('key', value)", master=master.address, value=SMALL)
    master.pause()
    node.pause()
    client.send("store.get('key')")
    eventually(lambda: unread_bytes(node.address))
    node.resume()
    master.resume()
    assert client.receive() == SMALL


def test_the_nodes_word_alone_is_not_enough(master, store):
    store.put("key", SMALL)
    master.pause()
    with pytest.raises(kvferry.DeadlineError):
        store.get("key", timeout=0.3)


@pytest.mark.parametrize("size", [1, 4096, 1 << 20])
def test_what_another_client_replaced_or_removed_is_not_given(master, store, size):
    with kvferry.Store(master.address) as other:
        store.put("key", SMALL)
        other.put("key", noise(size, 1), replace=True)
        assert [store.get("key") for _ in range(3)] == [noise(size, 1)] * 3
        other.remove("key", force=True)
        assert store.get_batch(["key"]) == [None]


def test_a_failed_node_leaves_the_get_to_another(processes, master, node, store, blow):
    processes.node(master.address)
    store.put("key", SMALL, replicas=2, prefer=[node.address])
    node.strike(blow)
    with promptly():
        assert store.get("key") == SMALL
