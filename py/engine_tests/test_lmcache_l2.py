"""The L2 adapter in LMCache's real servers, with its real clients."""

import contextlib

import pytest

import lmcache_server
from cpu_lab import wait_until
from lmcache_server import status
from remote import Remote

#: Three chunks.
TOKENS = list(range(768))
FP8 = {"type": "fp8"}


@pytest.fixture(scope="module")
def clients(lab):
    with Remote("in_lmcache_client", lab.environment("kvferry")) as remote:
        yield remote


@pytest.fixture
def client(clients):
    with contextlib.ExitStack() as stack:

        def client(server, *args, **kwargs):
            it = stack.enter_context(clients.fork())
            it.connect(server.ready("/status").client_port, *args, **kwargs)
            return it

        yield client


def store(client, server, tokens, **options):
    """Waits until the chunks have gone on from L1 to the store."""
    before = status(server)["saved_bytes"]
    stored = client.store(tokens, **options)
    wait_until(lambda: status(server)["saved_bytes"] > before, "a save", 30)
    return stored


def test_chunks_outlive_their_server_and_a_dead_store_is_a_miss(lab, client):
    master = lab.master()
    node = lab.node(master, "64MiB")
    ids = {"model": "a", "same": "a", "same in float16": "a", "other": "b"}
    first, second = (lmcache_server.start(lab, master, weights_ids=ids) for _ in range(2))
    writer = client(first)
    stored = store(writer, first, TOKENS)
    salted = store(writer, first, TOKENS, salt="salt")
    store(writer, first, TOKENS[::-1])
    client(first, "unnamed").store(TOKENS)
    wait_until(lambda: "the store is not used for unnamed" in first.log, "the reason in the log", 30)
    assert status(first)["saved_bytes"] == 3 * len(stored)

    lmcache_server.stop(first)
    assert "MPCacheServer closed" in first.log
    assert "Traceback" not in first.log

    reader = client(second, "same")
    assert reader.retrieve([*TOKENS, *range(256)]) == stored
    assert reader.retrieve(TOKENS, salt="salt") == salted != stored
    assert reader.retrieve(TOKENS, salt="pepper") == b""
    assert status(second)["loaded_bytes"] == 2 * len(stored)
    assert client(second, "other").retrieve(TOKENS) == b""
    assert client(second, "unnamed").retrieve(TOKENS) == b""
    assert client(second, "same in float16", "float16").retrieve(TOKENS) == b""
    assert "saved with another shape or dtype" in second.log

    node.kill()
    assert reader.retrieve(TOKENS[::-1]) == b""
    master.kill()
    assert reader.retrieve(TOKENS[::-1]) == b""
    assert reader.store(TOKENS[::-1]) == reader.retrieve(TOKENS[::-1])
    wait_until(lambda: "the save of 3 keys failed" in second.log, "the failure in the log", 30)
    second.kill()


def test_a_serde_must_be_named(lab, client):
    master = lab.master()
    lab.node(master, "64MiB")
    settings = {"serde": FP8, "weights_ids": {"model": "a"}}
    named = lmcache_server.start(lab, master, serde_id="fp8", **settings)
    unnamed = lmcache_server.start(lab, master, **settings)
    it = client(named)
    stored = store(it, named, TOKENS)
    named.post("/cache/clear")
    assert it.retrieve(TOKENS) == stored
    assert status(named)["loaded_bytes"] == len(stored) // 2

    client(unnamed).store(TOKENS)
    wait_until(lambda: "the setting 'serde_id'" in unnamed.log, "the reason in the log", 30)
    assert status(unnamed)["saved_bytes"] == 0
    for server in (named, unnamed):
        server.kill()
