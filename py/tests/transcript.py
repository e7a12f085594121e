"""Makes calls on whichever `mooncake` package this interpreter has, and writes down every result.

Usage: transcript.py MASTER_PORT SEEDS OUTPUT. A call is a line of Python, which depends on the seed alone.
Mooncake listens everywhere, so this must run in a network namespace of its own.
"""

import ctypes
import json
import os
import random
import sys
import time
import zlib

from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator, ReplicateConfig

CALLS = 400
#: A call's buffers are in different slots, since pieces that overlap have no order.
SLOT, SLOTS = 8192, 32
KEYS = [*(f"model@{n}" for n in range(10)), "ключ", "a b/c", "k" * 300]
SIZES = [1, 7, 64, 65, 1000, 4096, SLOT]

#: It comes last, since Mooncake then evicts some key at a time of its own choosing.
TOO_LARGE = "a.batch_put_session_start(['vast'], [65 << 20]), a.batch_put_session_end(['vast'])"
#: Calls on which the two differ on purpose, with Mooncake's result and ours. `ten` has ten bytes.
DIFFERENCES = {
    "a.put('large', bytes(5 << 20))": (-600, 0),
    "a.batch_get_into_multi_buffers(['ten'], [[at]], [[11]])": ([-800], [10]),
    "a.put_from('twice', at, 64), a.get_batch(['twice'] * 2) == [near[:64]] * 2": ([0, False], [0, True]),
    TOO_LARGE: ([[-200], [-600]], [[0], [-200]]),
    "a.get_batch([])": ([repr(b"")], []),
    "a.put_from_with_metadata('bare', at, at, 0, 3), a.get_size('bare')": ([0, -704], [0, 3]),
    "a.get_into_ranges([far], [['ten']], [[[0]]], [[[0]]], [[[2]]])": ([[[-600]]], [[[2]]]),
    "memoryview(a.get_buffer('ten')).format": ("b", "B"),
    "MooncakeHostMemAllocator().alloc(0)": ("RuntimeError", 0),
    "a.is_exist('ten'), a.upsert('ten', bytes(10)), a.remove('ten')": ([1, 0, -706], [1, 0, 0]),
}


def config(**fields):
    made = ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def data(size, seed):
    return random.Random(seed).randbytes(size)


def end_of(engine, batch):
    while (status := engine.transfer_check_status(batch)) == 0:
        time.sleep(0.001)
    return status


def notes_of(engine, count):
    notes, deadline = engine.get_notifies(), time.monotonic() + 20
    while len(notes) < count and time.monotonic() < deadline:
        notes += engine.get_notifies()
    return [(note.name, note.msg) for note in notes]


def described(replicas):
    return [
        (
            int(it.status),
            it.is_memory_replica(),
            it.is_disk_replica(),
            it.get_memory_descriptor().buffer_descriptor.size,
        )
        for it in replicas
    ]


def contents(handle):
    return None if handle is None else (len(handle), handle.size(), bytes(handle))


def brief(value):
    return repr(value) if len(value) < 16 else f"{len(value)} bytes, {zlib.crc32(value)}"


class Text(str):
    """Appears in a call as it is."""

    __repr__ = str.__str__


def store_call(rng):
    pick, slots = rng.choice, iter(rng.sample(range(SLOTS), SLOTS))

    def place():
        return Text(f"at + {next(slots) * SLOT}")

    def value():
        return Text(f"data({pick([0, *SIZES * 3])}, {rng.randrange(99)})")

    store, key, keys = pick("ab"), pick(KEYS), rng.sample(KEYS, rng.randrange(1, 5))
    asked = rng.choices([*KEYS, ""], k=rng.randrange(5))
    force, size, put = rng.random() < 0.6, pick(SIZES), pick(["put", "put", "upsert"])
    options = pick(
        [{}] * 6
        + [{"replica_num": n} for n in (0, 2)]
        + [{"with_hard_pin": True}, {"preferred_segment": "x"}]
    )
    how = Text(f"config(**{options})")
    groups = Text(
        f"config(group_ids={[pick(['', 'g', 'h']) for _ in range(len(keys) + (rng.random() < 0.1))]})"
    )
    places, sizes = [place() for _ in keys], [pick([0, *SIZES * 3]) for _ in keys]
    lengths = [[pick(SIZES[:5]) for _ in range(rng.randrange(1, 4))] for _ in keys]
    pieces = [[place() for _ in row] for row in lengths]
    offsets = [[pick([0, 0, 1, 60]) for _ in row] for row in lengths]
    into = [[next(slots) * SLOT for _ in row] for row in lengths]
    short = slice(1 if rng.random() < 0.1 else 0, None)
    backwards = [[sum(row[n + 1 :]) for n in range(len(row))] for row in lengths]
    cut = int(rng.random() < 0.2)
    ranges = f"{store}.batch_get_into_multi_buffer_ranges{keys, pieces, lengths, offsets}"
    call = pick(
        [
            f"{store}.{put}{key, value(), how}",
            f"{store}.{put}_parts({key!r}, {value()}, memoryview({value()}), b'!', config={how})",
            f"{store}.{put}_batch{keys, [value() for _ in keys][short], how}",
            f"{store}.{put}_from{key, places[0], size, how}",
            f"{store}.batch_{put}_from{keys, places, sizes[short], how}",
            f"{store}.batch_put_from{[key, key], [places[0]] * 2, [size] * 2}",
            f"{store}.batch_put_from_multi_buffers{keys, pieces[short], lengths, pick([how, groups])}",
            f"{store}.put_from_with_metadata{key, places[0], pieces[0][0], size, 16}",
            f"{store}.get({key!r})",
            f"{store}.get_batch({keys})",
            f"{store}.get_size({key!r})",
            f"contents({store}.get_buffer({key!r}))",
            f"[contents(handle) for handle in {store}.batch_get_buffer({keys})]",
            f"{store}.get_into{key, places[0], size}",
            f"{store}.batch_get_into{keys, places, [pick(SIZES[3:]) for _ in keys][short]}",
            # The two pieces together are never longer than the value.
            f"(n := {store}.get_size({key!r})) > 1 and {store}.batch_get_into_multi_buffers("
            f"[{key!r}], [[at, at + 16 * {SLOT}]], [[n // 2, n - n // 2 - {cut}]])",
            f"{store}.get_into_ranges{[Text('at')], [keys], [into], [offsets], [lengths]}",
            f"{store}.batch_get_session_start({keys[short]}), {ranges}, "
            f"{store}.batch_get_session_end({keys})",
            f"{store}.batch_put_session_start{keys, [sum(row) for row in lengths], how}, "
            f"{store}.batch_put_from_multi_buffer_ranges{keys, pieces, lengths, backwards}, "
            f"{store}.batch_put_session_{pick(['end', 'end', 'revoke'])}({keys})",
            f"{store}.is_exist({key!r})",
            f"{store}.batch_is_exist({asked})",
            f"described({store}.get_replica_desc({key!r}))",
            f"sorted((key, described(it)) for key, it in {store}.batch_get_replica_desc({keys}).items())",
            f"{store}.remove{key, force}",
            f"{store}.batch_remove{keys, force}",
            f"{store}.remove_by_regex{pick(['@[0-3]$', '^k+$', 'b/', 'none', '(']), force}",
            f"{store}.remove_all({force and rng.random() < 0.5})",
            f"{store}.register_buffer(far + {pick([0, 32, 64])}, {pick([32, 64])})",
            f"{store}.unregister_buffer(far + {pick([0, 32, 64])})",
        ]
    )
    # Only Mooncake lets a lease outlast an upsert, so both get a new one.
    return f"{call}, {store}.batch_is_exist({[key, *keys]})" if "upsert" in call else call


def engine_call(rng):
    pick, count = rng.choice, rng.randrange(1, 5)
    local, remote = (
        [Text(f"{base} + {n * SLOT}") for n in rng.sample(range(SLOTS), count)] for base in ("at", "base")
    )
    lengths, way = [pick(SIZES) for _ in local], pick(["read", "write"])
    peer, opcode = Text("peer"), Text(f"TransferOpcode.{way.title()}")
    one, many = (peer, local[0], remote[0], lengths[0]), (peer, local, remote, lengths)
    note, spare = Text(f"TransferNotify('name', '{rng.random()}')"), f"far + {pick([0, 32, 64])}"
    return pick(
        [
            f"e.transfer_sync_{way}{one}",
            f"e.transfer_sync{(*one, opcode)}",
            f"e.transfer_sync{(*one, opcode, note)}, notes_of(f, 1)",
            f"e.batch_transfer_sync_{way}{many}",
            f"e.batch_transfer_sync_{way}{peer, local, remote, lengths[1:]}",
            f"e.batch_transfer_sync_{way}(peer, [], [], [])",
            f"e.batch_transfer_sync{(*many, opcode)}",
            f"e.get_batch_transfer_status([e.batch_transfer_async_{way}{many}])",
            f"e.get_batch_transfer_status([e.batch_transfer_async{(*many, opcode)}])",
            f"e.batch_transfer_async_{way}{peer, local, remote[1:], lengths}",
            f"end_of(e, e.transfer_submit_write{one})",
            f"e.write_bytes_to_buffer({local[0]}, data({SLOT}, {rng.randrange(99)}), {lengths[0]})",
            f"f.read_bytes_from_buffer({remote[0]}, {lengths[0]})",
            f"e.register_memory({spare}, {pick([0, 32, 64])})",
            f"e.unregister_memory({spare})",
            f"e.batch_register_memory([{spare}], [32])",
            f"e.batch_unregister_memory([{spare}])",
            "e.get_first_buffer_address(peer) - base",
            "e.send_probe(peer), e.send_probe('127.0.0.1:1')",
            f"(m := e.allocate_managed_buffer({lengths[0]})) > 0, e.free_managed_buffer(m, {lengths[0]})",
        ]
    )


def main(port, seeds, output):
    near, distant, spare = (
        ctypes.create_string_buffer(data(SLOT * SLOTS, n), SLOT * SLOTS) for n in range(3)
    )
    at, base, far = map(ctypes.addressof, (near, distant, spare))
    a, b, e, f = MooncakeDistributedStore(), MooncakeDistributedStore(), TransferEngine(), TransferEngine()
    for store, segment in ((a, 64 << 20), (b, 0)):
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", segment, 4 << 20, "tcp", "", f"127.0.0.1:{port}") == 0
        assert store.register_buffer(at, len(near)) == 0
    for engine, start in ((e, at), (f, base)):
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert engine.register_memory(start, len(near)) == 0
    scope = globals() | locals() | {"peer": f"127.0.0.1:{f.get_rpc_port()}"}
    scope |= {it.__name__: it for it in (TransferNotify, TransferOpcode, MooncakeHostMemAllocator)}

    def result_of(call):
        try:
            return eval(call, scope)
        except Exception as error:
            return type(error).__name__

    assert a.put("ten", b"0123456789") == 0
    differences = {call: result_of(call) for call in DIFFERENCES if call != TOO_LARGE}
    rows = []
    for seed in range(int(seeds)):
        rng = random.Random(seed)
        ctypes.memmove(at, data(len(near), seed), len(near))
        a.remove_all(True)
        for _ in range(CALLS):
            call = (store_call if rng.random() < 0.75 else engine_call)(rng)
            rows.append([seed, call, result_of(call), zlib.crc32(near), zlib.crc32(distant)])
    differences[TOO_LARGE] = result_of(TOO_LARGE)
    with open(output, "w") as file:
        json.dump({"rows": rows, "differences": differences}, file, default=brief)
    # Mooncake takes many seconds to exit in good order.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
