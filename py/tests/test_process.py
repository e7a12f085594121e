"""Ctrl-C, fork and the interpreter's exit."""

import signal

import pytest

import kvferry
from support import PATIENCE, eventually, promptly, run, script, unread_bytes

# The child ends when the test closes its input. It must not read any, since that is meant for its parent.
FORK = """
import select
if os.fork() == 0:
    os.write(2, b"forked")
    closed = select.poll()
    closed.register(0, select.POLLHUP)
    closed.poll()
    os._exit(0)
"""


@pytest.fixture
def caller(processes, target):
    """An interpreter with an `engine`, and with `peer` and `base` naming the target."""
    caller = processes.python()
    caller("import asyncio, signal, threading; engine = kvferry.Engine(LOOPBACK)")
    # A shell starts its background jobs with SIGINT ignored.
    caller("_ = signal.signal(signal.SIGINT, signal.default_int_handler)")
    caller("engine.write(peer, b'1', base)", peer=target.address, base=target.base)
    return caller


def interrupt(caller, target, statement):
    """Presses Ctrl-C once the statement's call has reached the paused target."""
    target.pause()
    caller.send(f"interrupted = False\ntry: {statement}\nexcept KeyboardInterrupt: interrupted = True")
    eventually(lambda: unread_bytes(target.address))
    caller.popen.send_signal(signal.SIGINT)
    try:
        with promptly():
            caller.receive()
    finally:
        target.resume()
    return caller("interrupted")


@pytest.mark.parametrize(
    "call",
    [
        "engine.write(peer, b'2', base)",
        "engine.start_write(peer, b'2', base).wait()",
        "asyncio.run(engine.write_async(peer, b'2', base))",
    ],
)
def test_ctrl_c_interrupts_a_call_and_the_next_works(caller, target, call):
    assert interrupt(caller, target, call)
    caller("engine.write(peer, b'3', base)")
    assert target("memory[:1]") == b"3"


def test_a_transfer_is_cancelled_after_ctrl_c(caller, target):
    target.pause()
    caller("""
        transfer = engine.start_write(peer, b'2', base)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            transfer.wait()
        except KeyboardInterrupt:
            pass
    """)
    with promptly(), pytest.raises(kvferry.CancelledError):
        caller("transfer.wait()")


def test_a_ctrl_c_handler_may_close_the_engine(caller, target):
    caller("_ = signal.signal(signal.SIGINT, lambda *_: engine.close())")
    with pytest.raises(kvferry.CancelledError):
        interrupt(caller, target, "engine.write(peer, b'2', base)")
    with pytest.raises(kvferry.ClosedError):
        caller("engine.write(peer, b'3', base)")


def test_a_signal_handler_may_close_a_mooncake_store_during_its_setup(processes, master):
    python = processes.python()
    python("import signal, mooncake.store; store, codes = mooncake.store.MooncakeDistributedStore(), []")
    python("_ = signal.signal(signal.SIGTERM, lambda *_: codes.append(store.close()))")
    master.pause()
    python.send("store.setup(LOOPBACK, 'P2PHANDSHAKE', 0, MIB, 'tcp', '', master)", master=master.address)
    eventually(lambda: unread_bytes(master.address))
    python.popen.send_signal(signal.SIGTERM)
    master.resume()
    assert (python.receive(), python("codes")) == (0, [0])


def test_a_forked_child_needs_its_own_objects_and_spares_the_parents():
    source = """
        import asyncio, os, sys, kvferry, pytest
        store, engine, memory = kvferry.Store(), kvferry.Engine("127.0.0.1"), bytearray(2)
        base = engine.register(memory)
        asyncio.run(store.put_async("parent", b"1"))
        transfer = engine.start_write(engine.address, b"p", base)
        if os.fork() == 0:
            pytest.raises(kvferry.ClosedError, store.get, "parent").match("fork")
            pytest.raises(kvferry.ClosedError, engine.register, bytearray(1)).match("fork")
            pytest.raises(kvferry.ClosedError, transfer.wait).match("fork")
            store.close()
            with kvferry.Store(store.master) as own, kvferry.Engine("127.0.0.1") as own_engine:
                own.put("child", asyncio.run(own.get_async("parent")) + b"2")
                own_engine.write(engine.address, b"c", base + 1)
            sys.exit()
        transfer.wait()
        print(os.wait()[1], store.get("child").decode(), memory.decode())
    """
    result = run(*script(source))
    assert result.stdout == "0 12 pc\n", result.stderr


def test_forks_while_other_threads_are_in_calls():
    source = """
        import os, threading, kvferry
        store, stop = kvferry.Store(), threading.Event()
        def churn():
            while not stop.is_set():
                store.put("busy", bytes(1 << 20), replace=True)
        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads:
            thread.start()
        for n in range(10):
            if os.fork() == 0:
                store.close()
                kvferry.Store(store.master).put(str(n), b"x")
                os._exit(0)
            os.wait()
        stop.set()
        print(sum(store.exists_batch([str(n) for n in range(10)])))
    """
    result = run(*script(source))
    assert (result.returncode, result.stdout) == (0, "10\n"), result.stderr
    assert "Traceback" not in result.stderr


def test_a_forked_child_does_not_keep_its_parents_port(caller):
    address = caller("engine.address")
    caller(FORK)
    caller.expect("forked")
    caller("engine.close()")
    with kvferry.Engine(address) as successor:
        assert successor.address == address


def test_a_forked_child_does_not_keep_a_killed_parents_connections(engine, target):
    engine.write(target.address, b"1", target.base)
    target(FORK)
    target.expect("forked")
    target.stop()
    with pytest.raises(kvferry.UnreachableError):
        engine.write(target.address, b"2", target.base, timeout=PATIENCE)


@pytest.mark.parametrize(
    "call",
    [
        "threading.Thread(target=engine.read, args=(peer, bytearray(MIB), base), daemon=True).start()",
        "transfer = engine.start_read(peer, bytearray(MIB), base)",
    ],
)
def test_the_interpreter_exits_during_a_stalled_call(caller, target, call):
    target.pause()
    caller(call)
    eventually(lambda: unread_bytes(target.address))
    caller.popen.stdin.close()
    assert caller.popen.wait(PATIENCE) == 0
    assert "panic" not in caller.log


def test_the_interpreter_exits_while_daemon_threads_move_bytes():
    source = """
        import sys, threading, kvferry
        store, engine, busy = kvferry.Store(), kvferry.Engine("127.0.0.1"), threading.Barrier(5)
        base = engine.register(bytearray(4 << 20))
        store.put("key", bytes(4 << 20))
        def repeat(call):
            call()
            busy.wait()
            while True:
                call()
        calls = [lambda: store.get("key"), lambda: engine.write(engine.address, bytes(4 << 20), base)]
        for call in calls * 2:
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        busy.wait()
        store.get("key")
        sys.exit(7)
    """
    for _ in range(3):
        result = run(*script(source))
        assert result.returncode == 7, result.stderr
        assert "panic" not in result.stderr
