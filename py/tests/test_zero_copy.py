"""Large TCP payloads, whose pages the kernel reads for as long as they are on their way."""

import os

import pytest

import kvferry
from confine import confined
from support import MIB, eventually, noise, unread_bytes

SIZE = 16 * MIB
COMPLAINT = "take a further copy"


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    monkeypatch.setenv("KVFERRY_TRANSPORT", "tcp")


def client_of(python, master):
    python("store, value = kvferry.Store(master), bytearray(noise(size))", master=master.address, size=SIZE)
    return python


def pipes_of(python):
    folder = f"/proc/{python.popen.pid}/fd"
    return sum(os.readlink(f"{folder}/{name}").startswith("pipe:") for name in os.listdir(folder))


@pytest.mark.parametrize("denied", ["vmsplice", "splice", "pipe2"])
@pytest.mark.parametrize(("setting", "complaints"), [("1", 1), ("0", 0)])
def test_where_splicing_is_denied_the_bytes_are_copied(processes, master, store, denied, setting, complaints):
    python = client_of(processes.python(confined(denied), KVFERRY_TCP_ZERO_COPY=setting), master)
    for key in "ab":
        python("store.put(key, value)", key=key)
        assert store.get(key) == noise(SIZE)
    assert python.log.count(COMPLAINT) == complaints


def test_a_put_leaves_no_pipe_open(processes, master, node):
    python = client_of(processes.python(), master)
    before = pipes_of(python)
    python("store.put('key', value)")
    assert pipes_of(python) == before
    assert COMPLAINT not in python.log


def test_a_host_that_dies_of_sigpipe_is_never_spliced_from(processes, master, node):
    python = client_of(processes.python(confined("vmsplice")), master)
    python("import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)")
    python("store.put('key', value)")
    assert COMPLAINT not in python.log


def test_what_a_buffer_holds_after_its_put_timed_out_is_never_stored(node, store):
    value = bytearray(noise(SIZE))
    store.put("warm", value)
    node.pause()
    with pytest.raises(kvferry.DeadlineError):
        store.put("key", value, timeout=0.3)
    value[:] = b"!" * SIZE
    node.resume()
    store.put("key", noise(SIZE))
    assert store.get("key") == noise(SIZE)


def test_a_reader_that_wakes_gets_nothing_that_a_region_held_after_it_was_unregistered(processes):
    target, reader = processes.target(SIZE), processes.python()
    target("memory[:] = noise(size)")
    reader("engine, back = kvferry.Engine(LOOPBACK), bytearray(size)", size=SIZE)
    reader("engine.read(peer, back, base)", peer=target.address, base=target.base)
    target.pause()
    reader.send("engine.read(peer, back, base)")
    eventually(lambda: unread_bytes(target.address))
    reader.pause()
    target.resume()
    eventually(lambda: not unread_bytes(target.address))
    target("engine.unregister(base); memory[:] = b'!' * size", base=target.base)
    reader.resume()
    with pytest.raises(kvferry.OutOfRangeError):
        reader.receive()
