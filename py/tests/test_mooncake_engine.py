"""The engine's forms beyond lists of pointers: arrays, probes, notifications and managed buffers."""

import array
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest

from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode
from support import LOOPBACK, MIB, address_of, eventually, initialized, noise, promptly

P2P = "P2PHANDSHAKE"


@pytest.fixture
def peer():
    """An engine with its `name`, and 8 bytes at `base`."""
    engine = initialized()
    engine.name, engine.base = f"{LOOPBACK}:{engine.get_rpc_port()}", engine.allocate_managed_buffer(8)
    return engine


@pytest.mark.parametrize(
    "packed",
    [
        lambda numbers: np.array(numbers, np.uint64),
        lambda numbers: np.array(numbers, np.int64).repeat(2)[::2],
        lambda numbers: array.array("Q", numbers),
        lambda numbers: (ctypes.c_uint64 * len(numbers))(*numbers),
    ],
    ids=["uint64", "strided", "array", "ctypes"],
)
def test_arrays_in_place_of_lists(initiator, target, packed):
    room, peer, base = bytearray(b"abc..."), target.address, target.base
    at, remote, lengths = address_of(room), packed([base + 2, base]), packed([1, 2])
    assert initiator.batch_transfer_sync_write_arrays(peer, packed([at, at + 1]), remote, lengths) == 0
    assert target("memory[:4]") == b"bca\0"
    assert initiator.batch_transfer_sync_read_arrays(peer, packed([at + 5, at + 3]), remote, lengths) == 0
    assert room == b"abcbca"
    write = initiator.batch_transfer_async_write_arrays(peer, packed([at + 1, at + 4]), remote, lengths)
    assert initiator.get_batch_transfer_status([write]) == 0
    read = initiator.batch_transfer_async_read_arrays(peer, packed([at, at + 1]), remote, lengths)
    assert (initiator.get_batch_transfer_status([read]), room) == (0, b"bcabca")


def test_bad_arrays_change_nothing(initiator, target):
    room = bytearray(b"data")
    local, remote = np.array([address_of(room)]), np.array([target.base])
    for lengths in ([4, 4], [[4]], [4.0], [-4], np.array([4, 0], np.int32), np.array([4], ">u8")):
        assert (
            initiator.batch_transfer_sync_write_arrays(target.address, local, remote, np.array(lengths)) == -1
        )
    with pytest.raises(TypeError, match="list"):
        initiator.batch_transfer_sync_write_arrays(target.address, local, remote, [4])
    assert not target("any(memory)")


def test_the_forms_with_an_opcode(initiator, peer):
    room, name, base = bytearray(b"abcd...."), peer.name, peer.base
    at, read, write = address_of(room), TransferOpcode.Read, TransferEngine.TransferOpcode.Write
    assert initiator.transfer_sync(name, at, base, 1, write) == 0
    assert initiator.batch_transfer_sync(name, [at + 1], [base + 1], [1], write) == 0
    batches = [
        initiator.batch_transfer_async(name, [at + 2], [base + 2], [1], write),
        initiator.transfer_submit_write(name, at + 3, base + 3, 1),
    ]
    assert initiator.get_batch_transfer_status(batches) == 0
    assert initiator.transfer_sync(name, at + 4, base, 4, read) == 0
    assert room == b"abcdabcd"
    with pytest.raises(TypeError, match="TransferOpcode"):
        initiator.transfer_sync(name, at, base, 1, "write")


def test_probes(initiator, target, refusing, taken, master, monkeypatch):
    assert initiator.send_probe(target.address) == 0
    assert initiator.send_probe(refusing) == -102
    assert initiator.send_probe("no port") == initiator.send_probe(master.address) == -1
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "0.2")
    with promptly():
        assert initialized().send_probe(taken) == -102


def test_a_notification_comes_only_after_its_bytes(initiator, peer):
    room = bytearray(b"data")

    def write(offset, note):
        return initiator.transfer_sync(
            peer.name, address_of(room), peer.base + offset, 4, TransferOpcode.Write, note
        )

    assert write(6, TransferNotify("outside", "")) == write(0, TransferNotify("long", "x" * MIB)) == -1
    assert (peer.get_notifies(), peer.read_bytes_from_buffer(peer.base, 8)) == ([], bytes(8))
    notes = [TransferNotify("first", "é\0"), TransferNotify(), TransferNotify()]
    assert [write(0, note) for note in notes] == [0, 0, 0]
    assert (peer.get_notifies(), peer.read_bytes_from_buffer(peer.base, 4)) == (notes, b"data")
    assert peer.get_notifies() == initiator.get_notifies() == TransferEngine().get_notifies() == []


def test_managed_buffers_are_open_until_they_are_freed(initiator, peer):
    data = noise(3 * MIB)
    local, remote = initiator.allocate_managed_buffer(len(data)), peer.allocate_managed_buffer(len(data))
    assert initiator.write_bytes_to_buffer(local, data, len(data)) == 0
    assert initiator.transfer_sync_write(peer.name, local, remote, len(data)) == 0
    assert peer.read_bytes_from_buffer(remote, len(data)) == data
    assert initiator.get_first_buffer_address(peer.name) == peer.base
    assert peer.free_managed_buffer(peer.base, 8) == 0
    assert initiator.get_first_buffer_address(peer.name) == remote
    assert [peer.free_managed_buffer(remote, len(data)) for _ in range(2)] == [0, -1]
    assert initiator.transfer_sync_write(peer.name, local, remote, 1) == -1
    assert initiator.get_first_buffer_address(peer.name) == 0
    assert peer.allocate_managed_buffer(1 << 62) == TransferEngine().allocate_managed_buffer(8) == 0


def test_the_byte_helpers_refuse_stray_pointers(initiator):
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        at = address_of(page)
        assert initiator.write_bytes_to_buffer(at, "é", 2) == 0
        assert initiator.write_bytes_to_buffer(at, b"abc", 4) == -1
        assert initiator.read_bytes_from_buffer(at, 3) == b"\xc3\xa9\0"
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(at), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        for address in (at, 0, -1, 1 << 64):
            assert initiator.write_bytes_to_buffer(address, b"abc", 3) == -1
            assert initiator.read_bytes_from_buffer(address, 3) == b""


def test_an_engine_keeps_to_its_range_of_ports(spare_port, monkeypatch):
    monkeypatch.setenv("MC_MIN_RPC_PORT", str(spare_port))
    for bad in ("many", "65536", str(spare_port - 1)):
        monkeypatch.setenv("MC_MAX_PRC_PORT", bad)
        assert TransferEngine().initialize(LOOPBACK, P2P, "tcp", "") == -1
    monkeypatch.setenv("MC_MAX_RPC_PORT", str(spare_port))
    engine = initialized()
    assert engine.get_rpc_port() == spare_port
    assert TransferEngine().initialize(LOOPBACK, P2P, "tcp", "") == -1
    del engine
    eventually(lambda: TransferEngine().initialize(LOOPBACK, P2P, "tcp", "") == 0)


def test_meaningless_variables_give_one_warning(processes, master):
    python = processes.python(MC_MAX_WR="4", MC_SLICE_SIZE="x", MC_FORCE_TCP="1", MC_GID_INDEX="3")
    python("from mooncake.store import MooncakeDistributedStore")
    python("engines = [initialized() for _ in range(3)]")
    assert (
        python("MooncakeDistributedStore().setup(LOOPBACK, '', 0, 0, 'tcp', '', at)", at=master.address) == 0
    )
    assert python.log.count("MC_MAX_WR") == python.log.count("MC_SLICE_SIZE") == 1
    assert "MC_FORCE_TCP" not in python.log
    assert "MC_GID_INDEX" not in python.log


def test_a_batch_is_under_way_while_other_threads_wait_for_it(initiator, target):
    room = bytearray(b"data")
    target.pause()
    batch = initiator.batch_transfer_async_write(target.address, [address_of(room)], [target.base], [4])
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(initiator.get_batch_transfer_status, [batch]) for _ in range(2)]
        wait(waiters, timeout=0.5)
        meanwhile = initiator.transfer_check_status(batch)
        target.resume()
    assert [meanwhile, *(waiter.result() for waiter in waiters)] == [0, 0, 0]
    assert initiator.transfer_check_status(batch) == -1


def test_a_notification_gets_only_the_time_that_its_transfer_has_left(initiator, peer, monkeypatch):
    monkeypatch.setattr("mooncake._transfers.time", Mock(monotonic=Mock(side_effect=[0, 3600])))
    room, note = bytearray(b"data"), TransferNotify("late", "")
    assert (
        initiator.transfer_sync(peer.name, address_of(room), peer.base, 4, TransferOpcode.Write, note) == -1
    )
    assert (peer.get_notifies(), peer.read_bytes_from_buffer(peer.base, 4)) == ([], b"data")
