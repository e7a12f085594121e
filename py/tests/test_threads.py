"""Many threads on one object, and closing it under them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry
from support import KIB, PATIENCE, eventually, noise, promptly, unread_bytes

THREADS = 32


@pytest.fixture
def pool():
    with ThreadPoolExecutor(THREADS) as pool:
        yield pool


def test_threads_share_a_store(store, pool):
    def work(thread):
        for turn in range(10):
            key, value = f"{thread}-{turn}", noise(1 + turn * 70 * KIB, thread)
            store.put(key, value)
            assert store.get(key) == value
            assert store.remove(key)

    list(pool.map(work, range(THREADS)))


def test_threads_share_an_engine(engine, target, pool):
    size = target.size // THREADS

    def work(thread):
        back, remote = bytearray(size), target.base + thread * size
        for turn in range(10):
            data = bytes([thread, turn]) * (size // 2)
            engine.write(target.address, data, remote)
            engine.read(target.address, back, remote)
            assert back == data

    list(pool.map(work, range(THREADS)))


def test_racing_puts_all_see_one_whole_value(store, pool):
    def work(thread):
        store.put("key", bytes([thread]) * (100 * KIB))
        return store.get("key")

    (value,) = set(pool.map(work, range(THREADS)))
    assert value == value[:1] * (100 * KIB)


def test_a_get_during_replacement_gives_a_whole_value(store, pool):
    values = [noise(size, size) for size in (10, 200 * KIB, 3 * KIB)]
    store.put("key", values[0])
    writer = pool.submit(lambda: [store.put("key", value, replace=True) for value in values * 60])
    seen = {store.get("key")}
    while not writer.done():
        seen.add(store.get("key"))
    writer.result()
    assert seen <= set(values)


WAITS = {
    "write": lambda engine, target: engine.write(target.address, b"x", target.base),
    "read": lambda engine, target: engine.read(target.address, bytearray(1), target.base),
    "wait": lambda engine, target: engine.start_write(target.address, b"x", target.base).wait(),
}


# Only this thread can resume the peer, so a call that kept the GIL would run into its deadline.
@pytest.mark.parametrize("call", WAITS)
def test_a_waiting_engine_releases_the_gil(engine, target, pool, call):
    target.pause()
    waiting = pool.submit(WAITS[call], engine, target)
    eventually(lambda: unread_bytes(target.address))
    assert not waiting.done()
    target.resume()
    waiting.result(PATIENCE)


@pytest.mark.parametrize("call", ["connect", "put", "exists"])
def test_a_waiting_store_releases_the_gil(master, pool, call):
    with kvferry.Store(master.address, lend="1 MiB" if call == "put" else 0) as store:
        calls = {
            "connect": lambda: kvferry.Store(master.address, connect_timeout=PATIENCE).close(),
            "put": lambda: store.put("key", b"value"),
            "exists": lambda: store.exists("key"),
        }
        master.pause()
        waiting = pool.submit(calls[call])
        eventually(lambda: waiting.running() and unread_bytes(master.address))
        assert not waiting.done()
        master.resume()
        waiting.result(PATIENCE)


def test_close_ends_an_engines_calls(engine, target, pool):
    target.pause()
    waiting = [pool.submit(call, engine, target) for call in [*WAITS.values()] * 8]
    eventually(lambda: unread_bytes(target.address))
    with promptly():
        engine.close()
    assert {type(call.exception(PATIENCE)) for call in waiting} == {kvferry.ClosedError}


def test_close_ends_a_stores_calls(store, node, pool):
    store.put("key", b"value")
    node.pause()
    waiting = [pool.submit(store.get, "key"), pool.submit(store.put, "other", b"value")]
    eventually(lambda: unread_bytes(node.address))
    with promptly():
        store.close()
    assert {type(call.exception(PATIENCE)) for call in waiting} == {kvferry.ClosedError}


def test_many_threads_close_a_busy_store(embedded, pool):
    def work(thread):
        while True:
            embedded.put(f"key-{thread}", bytes(600 * KIB), replace=True)

    workers = [pool.submit(work, thread) for thread in range(4)]
    eventually(lambda: "key-3" in embedded)
    for closing in [pool.submit(embedded.close) for _ in range(4)]:
        closing.result(PATIENCE)
    assert {type(worker.exception(PATIENCE)) for worker in workers} == {kvferry.ClosedError}


def test_one_thread_cancels_what_others_wait_for(engine, target, pool):
    target.pause()
    transfer = engine.start_write(target.address, b"x", target.base)
    waiting = [pool.submit(transfer.wait) for _ in range(3)]
    eventually(lambda: unread_bytes(target.address))
    transfer.cancel()
    assert {type(call.exception(PATIENCE)) for call in waiting} == {kvferry.CancelledError}
