"""Engines and stores across the two guests."""

import contextlib
import zlib

from inside import pattern
from support import MIB, eventually, port_of

SIZE = 4 * MIB
_MTU = 4096


def checksum_of(seed, size=SIZE):
    return zlib.crc32(pattern(size, seed))


@contextlib.contextmanager
def packets_of(guest):
    """Gives a list that afterwards has each device's share of the bytes, by its packet counters."""
    before, moved = guest.packets(), []
    yield moved
    moved += [_MTU * (after - count) for after, count in zip(guest.packets(), before, strict=True)]


class Engines:
    """`near` calls, and `far` has the `region`. `near`'s `source` and `back` may be registered."""

    def __init__(self, hosts, *, registered=True, options=None, near=None, far=None):
        self.hosts = hosts
        self.far = hosts[1].python(**far or {})
        self.serve(self.far)
        self.near = hosts[0].python(**near or {})
        self.near("engine = kvferry.Engine(**options)", options=options or {})
        self.near("source, back = memory(size), memory(size)", size=SIZE)
        if registered:
            self.near("engine.register(source), engine.register(back)")
        self.aim()

    def serve(self, process, port=0):
        process("engine, region = kvferry.Engine(f':{port}'), memory(size)", port=port, size=SIZE)
        address, self.base = process("engine.address, engine.register(region)")
        self.far, self.port = process, port_of(address)

    def aim(self):
        self.near("None", peer=f"{self.hosts[1].ips[0]}:{self.port}", base=self.base)

    def join(self, rails=2):
        self.near("engine.read(peer, back[:1], base)")
        eventually(lambda: f"{rails} of {rails} RDMA rails" in self.near.log)
        return self

    def fill(self, seed):
        self.near("source[:] = pattern(len(source), seed); back[:] = bytes(len(back))", seed=seed)

    WRITE = "engine.write(peer, source, base)"
    READ = "engine.read(peer, back, base)"

    def round_trip(self, seed):
        self.fill(seed)
        self.near(self.WRITE)
        assert self.far("checksum(region)") == checksum_of(seed)
        self.near(self.READ)
        assert self.near("checksum(back)") == checksum_of(seed)


class Stores:
    """`far` has the master and lends its memory. `near` is a client, with `source` and `back` as above."""

    def __init__(self, hosts, *, registered=True, near=None, far=None):
        self.far = hosts[1].python(**far or {})
        self.far("store = kvferry.Store(address='0.0.0.0', lend='64 MiB')")
        master = f"{hosts[1].ips[0]}:{port_of(self.far('store.master'))}"
        self.near = hosts[0].python(**near or {})
        self.near("store = kvferry.Store(master, connect_timeout=20)", master=master)
        self.near("source, back = memory(size), memory(size)", size=SIZE)
        if registered:
            self.near("store.register(source), store.register(back)")

    def join(self):
        self.near("store.put('first', source)")
        eventually(lambda: "2 of 2 RDMA rails" in self.near.log)
        return self

    def fill(self, seed):
        self.near("source[:] = pattern(len(source), seed); back[:] = bytes(len(back))", seed=seed)
        self.near("keys = [f'{seed}/{n}' for n in range(len(source) // MIB)]")

    WRITE = "store.put_batch(keys, pieces(source, MIB))"
    READ = "store.get_into_batch(keys, pieces(back, MIB))"

    def round_trip(self, seed):
        self.fill(seed)
        self.near(self.WRITE)
        assert self.near(self.READ) == [MIB] * (SIZE // MIB)
        assert self.near("checksum(back)") == checksum_of(seed)
