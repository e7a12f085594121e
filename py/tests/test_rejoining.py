"""A node between two masters."""

import socket
import time

import frames
import kvferry
from support import LOOPBACK, PATIENCE, connect, port_of

TTL = 2


def answer_one_request(port, master):
    """Stands at the port for a master that dies after its hello and one reply."""
    with socket.create_server((LOOPBACK, port)) as listener:
        listener.settimeout(PATIENCE)
        node, _ = listener.accept()
    with node, connect(master.address) as upstream:
        for _ in range(2):
            upstream.sendall(frames.receive(node))
            node.sendall(frames.receive(upstream))


def test_a_node_that_is_paused_between_attempts_to_join_comes_back_empty(processes, monkeypatch):
    monkeypatch.setenv("KVFERRY_TRANSPORT", "tcp")
    first = processes.master(f"--node-ttl={TTL}s")
    node, port = processes.node(first.address), port_of(first.address)
    with kvferry.Store(first.address) as store:
        store.put("key", b"removed")
    first.stop()
    answer_one_request(port, processes.master())
    time.sleep(0.3)
    node.pause()
    remover = processes.master(f"--node-ttl={TTL}s", port=port)
    with kvferry.Store(first.address) as store:
        store.remove("key")
    remover.stop()
    time.sleep(TTL)
    last = processes.master(f"--node-ttl={TTL}s", port=port)
    node.resume()
    last.expect("joins")
    with kvferry.Store(first.address) as store:
        assert store.get_batch(["key"]) == [None]
    assert "paused for longer than its TTL" in node.log
