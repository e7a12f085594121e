"""Reading and writing a peer's memory."""

import gc

import pytest

import kvferry
from support import KIB, LOOPBACK, MIB, address_of, eventually, noise, promptly, unread_bytes


@pytest.mark.parametrize("size", [1, 4 * KIB, 7 * MIB + 3])
def test_a_write_is_in_the_target_on_return_and_reads_back(engine, target, size):
    data, back = noise(size), bytearray(size)
    engine.write(target.address, data, target.base + 5)
    assert target("memory") == bytes(5) + data + bytes(target.size - size - 5)
    engine.read(target.address, back, target.base + 5)
    assert back == data


def test_pieces_go_end_to_end_or_each_to_its_address(engine, target):
    engine.write(target.address, [b"ab", b"", b"cde"], target.base)
    engine.write(target.address, (b"X", b"YZ"), [target.base + 9, target.base + 6])
    assert target("memory[:11]") == b"abcde\0YZ\0X\0"
    pieces = [bytearray(2), bytearray(3)]
    engine.read(target.address, pieces, [target.base + 6, target.base + 1])
    assert pieces == [b"YZ", b"bcd"]


def test_41000_pieces_in_one_call(engine, target):
    pieces = [n.to_bytes(4, "little") * 16 for n in range(41_000)]
    remote = [target.base + 128 * n for n in range(41_000)]
    engine.write(target.address, pieces, remote)
    assert target("memory[: 128 * 41_000]") == b"".join(piece + bytes(64) for piece in pieces)
    back = [bytearray(64) for _ in pieces]
    engine.read(target.address, back, remote)
    assert back == pieces


def test_an_empty_batch_succeeds(engine, target):
    assert engine.write(target.address, [], []) is None
    assert engine.read(target.address, [], []) is None


def test_register_gives_the_address_and_keeps_the_memory_alive(engine):
    memory = bytearray(4)
    assert engine.register(memory) == address_of(memory)
    base, back = engine.register(bytearray(noise(MIB))), bytearray(MIB)
    gc.collect()
    engine.read(engine.address, back, base)
    assert back == noise(MIB)


def test_regions_come_and_go_while_connected(engine, target):
    engine.write(target.address, b"1", target.base)
    target("engine.unregister(base)", base=target.base)
    with pytest.raises(kvferry.OutOfRangeError):
        engine.write(target.address, b"2", target.base)
    target("engine.register(memory)")
    engine.write(target.address, b"3", target.base + 1)
    assert target("memory[:2]") == b"13"


@pytest.mark.parametrize(("kind", "options"), [(bytes, {}), (bytearray, {"writable": False})])
def test_a_read_only_region_refuses_writes(engine, kind, options):
    memory, back = kind(noise(16)), bytearray(16)
    base = engine.register(memory, **options)
    with pytest.raises(kvferry.OutOfRangeError, match="not open"):
        engine.write(engine.address, bytes(16), base)
    engine.read(engine.address, back, base)
    assert memory == back == noise(16)


def test_bad_registrations(engine):
    memory = bytearray(64)
    base = engine.register(memory)
    with pytest.raises(kvferry.OverlapError):
        engine.register(memoryview(memory)[32:])
    with pytest.raises(kvferry.NotFoundError):
        engine.unregister(base + 1)
    with pytest.raises(kvferry.InvalidArgumentError, match="empty"):
        engine.register(bytearray())
    with pytest.raises(TypeError, match="one buffer"):
        engine.register([bytearray(1)])
    engine.write(engine.address, b"ok", base)
    assert memory[:2] == b"ok"


def test_started_transfers_finish_by_themselves(engine, target):
    data, back = noise(MIB), bytearray(MIB)
    writes = [engine.start_write(target.address, data, target.base + n * MIB) for n in range(8)]
    eventually(lambda: all(write.done() for write in writes))
    assert target("memory") == data * 8
    read = engine.start_read(target.address, back, target.base)
    for transfer in (*writes, read, read):
        transfer.wait()
    assert back == data


def test_every_wait_raises_a_transfers_failure(engine, target):
    transfer = engine.start_write(target.address, b"x", target.base - 1)
    for _ in range(2):
        with pytest.raises(kvferry.OutOfRangeError):
            transfer.wait()


def test_a_cancelled_read_never_touches_its_memory_again(engine, target):
    engine.write(target.address, b"data", target.base)
    target.pause()
    into, later = bytearray(4), bytearray(4)
    transfer = engine.start_read(target.address, into, target.base)
    eventually(lambda: unread_bytes(target.address))
    assert not transfer.done()
    with promptly():
        transfer.cancel()
    assert transfer.done()
    with pytest.raises(kvferry.CancelledError):
        transfer.wait()
    target.resume()
    engine.read(target.address, later, target.base)
    assert (into, later) == (bytes(4), b"data")


def test_cancelling_a_finished_transfer_changes_nothing(engine, target):
    transfer = engine.start_write(target.address, b"data", target.base)
    eventually(transfer.done)
    transfer.cancel()
    transfer.wait()
    assert target("memory[:4]") == b"data"


def test_dropping_a_transfer_cancels_it(engine, target):
    target.pause()
    into = bytearray(4)
    with promptly():
        engine.start_read(target.address, into, target.base)
    into.clear()
    assert not into


def test_a_dead_peer_is_named_and_its_successor_is_reached(engine, target):
    engine.write(target.address, b"1", target.base)
    target.stop()
    with pytest.raises(kvferry.UnreachableError, match=target.address):
        engine.write(target.address, b"2", target.base)
    with kvferry.Engine(target.address) as successor:
        memory = bytearray(1)
        engine.write(target.address, b"3", successor.register(memory))
    assert memory == b"3"


def test_a_killed_engines_port_can_be_taken_at_once(processes):
    # On io_uring the kernel closes the listener some milliseconds after the process has ended.
    for _ in range(5):
        target = processes.target(1)
        target.stop()
        with kvferry.Engine(target.address) as successor:
            assert successor.address == target.address


def test_leaving_the_with_block_frees_the_port():
    with kvferry.Engine(LOOPBACK) as first:
        first.write(first.address, b"x", first.register(bytearray(1)))
    with kvferry.Engine(first.address) as second:
        assert second.address == first.address
