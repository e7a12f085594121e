"""What counts as a buffer, and how long kvferry holds on to one."""

import array
import contextlib
import ctypes
import gc
import mmap

import numpy as np
import pytest

import kvferry
from support import address_of, eventually, noise

SIZE = 4096


def torch_tensor(dtype):
    torch = pytest.importorskip("torch")
    return torch.zeros(SIZE, dtype=torch.uint8).view(getattr(torch, dtype)).reshape(4, -1)


KINDS = {
    "bytearray": lambda: bytearray(SIZE),
    "memoryview": lambda: memoryview(bytearray(SIZE + 3))[3:],
    "array": lambda: array.array("d", bytes(SIZE)),
    "mmap": lambda: mmap.mmap(-1, SIZE),
    "ctypes": lambda: (ctypes.c_uint32 * (SIZE // 4))(),
    "numpy": lambda: np.zeros((2, 8, SIZE // 32), np.float16),
    "torch-float32": lambda: torch_tensor("float32"),
    "torch-bfloat16": lambda: torch_tensor("bfloat16"),
    "torch-float8": lambda: torch_tensor("float8_e4m3fn"),
}


def contents(buffer):
    return ctypes.string_at(buffer.data_ptr(), SIZE) if hasattr(buffer, "data_ptr") else bytes(buffer)


def can_resize(buffer):
    try:
        buffer.append(0)
    except BufferError:
        return False
    return True


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_loads_into_and_puts_from(embedded, kind):
    buffer = KINDS[kind]()
    embedded.put("first", noise(SIZE))
    assert embedded.get_into("first", buffer) == SIZE
    embedded.put("second", buffer)
    assert contents(buffer) == embedded.get("second") == noise(SIZE)


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_registers_reads_into_and_writes_from(engine, kind):
    region, local = KINDS[kind](), KINDS[kind]()
    base = engine.register(region)
    engine.write(engine.address, noise(SIZE), base)
    engine.read(engine.address, local, base)
    engine.write(engine.address, bytes(SIZE), base)
    engine.write(engine.address, local, base)
    assert contents(region) == contents(local) == noise(SIZE)


def test_pointers_mix_with_other_buffers(embedded, engine):
    memory = bytearray(b"abcdef")
    pointer = kvferry.Pointer(address_of(memory) + 1, 3)
    assert (pointer.address, pointer.size) == (address_of(memory) + 1, 3)
    embedded.put("key", [b"<", pointer, np.array([ord(">")], np.uint8)])
    assert embedded.get("key") == b"<bcd>"
    embedded.get_into("key", pointer, offset=2)
    assert memory == b"acd>ef"
    engine.write(engine.address, b"XYZ", engine.register(pointer))
    assert memory == b"aXYZef"


def test_the_rows_of_an_array_are_a_batch(embedded):
    rows, back = np.arange(12).reshape(3, 4), np.zeros((3, 4), int)
    embedded.put_batch(["a", "b", "c"], rows)
    embedded.get_into_batch(["c", "b", "a"], back)
    assert (back == rows[::-1]).all()


def test_addresses_may_be_numpy_integers(engine):
    memory = bytearray(4)
    remote = np.array([2, 0], np.uint64) + np.uint64(engine.register(memory))
    engine.write(engine.address, [b"a", b"b"], remote)
    engine.write(engine.address, b"c", remote[0] + np.uint64(1))
    assert memory == b"b\0ac"


def test_torch_slices_of_a_paged_cache(embedded):
    torch = pytest.importorskip("torch")
    cache = torch.randn(4, 8, 16, 32).to(torch.bfloat16)
    loaded = torch.zeros_like(cache)
    embedded.put("block", [torch.empty(0), *(layer[5] for layer in cache)])
    embedded.get_into("block", [layer[2] for layer in loaded])
    assert torch.equal(loaded[:, 2], cache[:, 5])
    assert not loaded[:, :2].any()
    assert not loaded[:, 3:].any()


def test_torch_tensors_must_be_contiguous_and_hold_bytes(embedded):
    torch = pytest.importorskip("torch")
    with pytest.raises(kvferry.InvalidArgumentError, match="contiguous"):
        embedded.put("key", torch.zeros(4, 4).T)
    with pytest.raises(kvferry.InvalidArgumentError, match="meta"):
        embedded.put("key", torch.zeros(4, device="meta"))
    assert "key" not in embedded


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("text", TypeError, "not str"),
        (7, TypeError, "not int"),
        (None, TypeError, "not NoneType"),
        ([[b"nested"]], TypeError, "not list"),
        (np.zeros((4, 4))[:, 1], kvferry.InvalidArgumentError, "contiguous"),
        (np.zeros((4, 4), order="F"), kvferry.InvalidArgumentError, "contiguous"),
        (memoryview(b"strided")[::2], kvferry.InvalidArgumentError, "contiguous"),
        (np.array([object()]), kvferry.InvalidArgumentError, "Python objects"),
    ],
)
def test_what_is_no_buffer_is_refused(embedded, value, error, message):
    with pytest.raises(error, match=message):
        embedded.put("key", value)
    assert "key" not in embedded


def test_a_read_only_buffer_is_never_filled(embedded, engine):
    embedded.put("key", b"data")
    base = engine.register(b"data")
    for frozen in (bytes(4), np.frombuffer(bytes(4), np.uint8), memoryview(bytearray(4)).toreadonly()):
        with pytest.raises(kvferry.InvalidArgumentError, match="read-only"):
            embedded.get_into("key", frozen)
        with pytest.raises(kvferry.InvalidArgumentError, match="read-only"):
            engine.read(engine.address, frozen, base)
        assert not any(frozen)


def test_a_region_is_held_until_unregister_or_close(engine):
    first, second = bytearray(8), bytearray(8)
    base = engine.register(first)
    engine.register(second)
    assert not can_resize(first)
    engine.unregister(base)
    assert can_resize(first)
    assert not can_resize(second)
    engine.close()
    assert can_resize(second)


FAILURES = {
    "put": lambda store, engine, buffer: store.put("", buffer),
    "get_into": lambda store, engine, buffer: store.get_into("key", buffer),
    "timeout": lambda store, engine, buffer: store.put("key", buffer, timeout=-1),
    "write": lambda store, engine, buffer: engine.write(engine.address, buffer, 8),
    "start_read": lambda store, engine, buffer: engine.start_read(engine.address, buffer, 8).wait(),
    "register": lambda store, engine, buffer: engine.close() or engine.register(buffer),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_traceback_does_not_hold_the_buffer(embedded, engine, failure):
    embedded.put("key", b"larger than the buffer")
    buffer = bytearray(4)
    with pytest.raises(kvferry.Error) as caught:
        FAILURES[failure](embedded, engine, buffer)
    assert caught.tb is not None
    assert can_resize(buffer)


@pytest.mark.parametrize("failure", FAILURES)
def test_a_view_is_freed_with_the_exception_and_needs_no_collection(embedded, engine, failure):
    embedded.put("key", b"larger than the buffer")
    buffer = bytearray(4)
    gc.disable()
    try:
        with contextlib.suppress(kvferry.Error):
            FAILURES[failure](embedded, engine, memoryview(buffer))
        assert can_resize(buffer)
    finally:
        gc.enable()


@pytest.mark.parametrize("ending", ["cancel", "wait", "done"])
def test_a_transfer_holds_its_buffer_until_it_ends(engine, target, ending):
    buffer = bytearray(4)
    target.pause()
    transfer = engine.start_read(target.address, buffer, target.base)
    assert not can_resize(buffer)
    target.resume()
    if ending == "done":
        eventually(transfer.done)
    else:
        getattr(transfer, ending)()
    assert can_resize(buffer)


def test_a_list_of_pointers_that_ends_before_its_length_is_refused():
    class Short(list):
        def __len__(self):
            return 2

    for addresses, sizes in [(Short([8]), [1, 1]), ([8, 16], Short([1]))]:
        with pytest.raises(kvferry.InvalidArgumentError):
            kvferry._native.Memory.at(addresses, sizes)
        with pytest.raises(kvferry.InvalidArgumentError):
            kvferry._native.Memory.scattered([addresses], [sizes])


@pytest.mark.parametrize("odd", [np.uint64(7), True, 2**63, 2**64 - 1])
def test_a_list_of_plain_numbers_may_have_another_kind_among_them(odd):
    addresses = [8] * 100 + [odd, 16]
    pieces = [(int(address), 1) for address in addresses]
    assert kvferry._native.Memory.at(addresses, [1] * 102).pieces() == pieces
    scattered = kvferry._native.Memory.scattered([[24], addresses, []], [[2], [1] * 102, []])
    assert scattered.pieces() == [(24, 2), *pieces]


@pytest.mark.parametrize("bad", [-1, 2**64])
def test_a_list_of_plain_numbers_names_the_one_that_is_no_address(bad):
    with pytest.raises(kvferry.InvalidArgumentError, match=f"{bad} is no address"):
        kvferry._native.Memory.at([8, bad], [1, 1])


def test_a_list_that_is_emptied_while_it_is_read_is_refused():
    class Emptying:
        def __index__(self):
            addresses.clear()
            return 8

    addresses = [*range(1, 64), Emptying(), *range(1000, 1100)]
    with pytest.raises(kvferry.InvalidArgumentError):
        kvferry._native.Memory.at(addresses, [1] * len(addresses))
