"""Calls to a peer that has been paused with SIGSTOP."""

import math
import time

import pytest

import kvferry
from support import LOOPBACK, MIB, eventually, noise, promptly, unread_bytes


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("call", ["read", "write"])
def test_an_engine_call_ends_by_its_deadline_and_the_next_works(engine, target, call, connected):
    if connected:
        engine.write(target.address, bytes(target.size), target.base)
    target.pause()
    with promptly(), pytest.raises(kvferry.DeadlineError, match=target.address):
        getattr(engine, call)(target.address, bytearray(b"\1") * target.size, target.base, timeout=0.2)
    target.resume()
    engine.write(target.address, noise(target.size), target.base)
    assert target("memory") == noise(target.size)


def test_the_objects_timeout_is_the_default(target):
    target.pause()
    with kvferry.Engine(LOOPBACK, timeout=0.1) as engine, promptly():
        with pytest.raises(kvferry.DeadlineError):
            engine.write(target.address, b"x", target.base)
        with pytest.raises(kvferry.DeadlineError):
            engine.start_write(target.address, b"x", target.base).wait()


def test_every_store_call_ends_when_the_master_is_paused(store, master):
    store.put("key", b"value")
    with kvferry.Store(master.address, timeout=0.05) as hasty:
        master.pause()
        for call in (
            lambda: hasty.put("new", b"value"),
            lambda: hasty.get("key"),
            lambda: hasty.get_into("key", bytearray(5)),
            lambda: hasty.exists("key"),
            lambda: hasty.locate("key"),
            lambda: hasty.remove("absent"),
        ):
            with promptly(), pytest.raises(kvferry.DeadlineError, match=master.address):
                call()
    master.resume()
    assert store.get("key") == b"value"


def test_a_get_that_timed_out_never_touches_its_memory_again(store, node):
    store.put("key", noise(MIB))
    node.pause()
    room = bytearray(MIB)
    with promptly(), pytest.raises(kvferry.DeadlineError, match=node.address):
        store.get_into("key", room, timeout=0.5)
    node.resume()
    assert store.get("key") == noise(MIB)
    assert not any(room)


def test_a_put_that_timed_out_never_stores_later_bytes(store, node):
    store.put("first", b"value")
    node.pause()
    value = bytearray(b"\1") * (16 * MIB)
    with promptly(), pytest.raises(kvferry.DeadlineError):
        store.put("key", value, timeout=0.3)
    value[:] = bytes(len(value))
    node.resume()
    store.put("key", b"\1" * len(value))
    assert store.get("key") == b"\1" * len(value)


def test_timeouts_may_be_infinite():
    with kvferry.Store(timeout=math.inf, connect_timeout=math.inf) as store:
        store.put("key", b"value")
        assert store.get("key") == b"value"


def test_a_client_that_wakes_does_not_blame_a_node_that_answered_meanwhile(processes, store, node):
    store.put("key", noise(4 * MIB))
    python = processes.python(KVFERRY_SHARDS="1")
    python("import asyncio; store, back = kvferry.Store(master), bytearray(4 * MIB)", master=store.master)
    # Several connections, so that their shard has more to do than one turn takes.
    python(
        "async def gets(): return await asyncio.gather(*(store.get_into_async('key', back) for _ in 'abcd'))"
    )
    python("asyncio.run(gets())")
    node.pause()
    python.send("asyncio.run(gets())")
    eventually(lambda: unread_bytes(node.address))
    time.sleep(0.1)
    python.pause()
    node.resume()
    # Longer than a node may be silent.
    time.sleep(4.2)
    python.resume()
    assert python.receive() == [4 * MIB] * 4
    assert "silent" not in python.log
