"""A client of the soak: `load.py MASTER TRANSPORT SEED`. After SIGTERM it prints its counts as JSON."""

import collections
import json
import random
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import kvferry

_T = TypeVar("_T")

_THREADS = 2
_KEYS = 3000
_MOST_BYTES = 1 << 20
_MOST_KEYS = 8
#: The shortest ends many calls in the midst of their bytes.
_TIMEOUTS = [0.002, 0.05, 1.0, 10.0]
#: For the scheduler and the GIL, with many processes on few cores.
SLACK_SECONDS = 0.25
_STAMP = struct.Struct("<Q")
_NOISE = memoryview(random.Random(0).randbytes(2 * _MOST_BYTES))
_SLOT_BYTES = _STAMP.size + _MOST_BYTES
_BLANK = memoryview(b"!" * _SLOT_BYTES)


def _value(stamp: int) -> bytes:
    """All of it follows from the stamp that it begins with. Sizes spread evenly over their logarithm."""
    size, offset = int(_MOST_BYTES ** (0.4 + stamp % 601 / 1000)), stamp % 1_000_003
    return _STAMP.pack(stamp) + _NOISE[offset : offset + size]


def _blank(buffers: list[memoryview]) -> None:
    for buffer in buffers:
        buffer[:] = _BLANK[: len(buffer)]


class Worker:
    """Has keys of its own, and so knows which values each may have.

    It blanks its buffers as soon as a put or a failed get returns, so that any later use of them shows.
    """

    def __init__(self, store: kvferry.Store, name: str) -> None:
        self._store, self._name, self._random = store, name, random.Random(name)
        self._allowed: dict[str, set[int]] = collections.defaultdict(set)
        self.counts: collections.Counter[str] = collections.Counter()
        self._slots = [memoryview(bytearray(_BLANK)) for _ in range(_MOST_KEYS)]
        #: The worst of the calls that returned in each second.
        self.overruns: dict[int, float] = collections.defaultdict(float)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            numbers = self._random.sample(range(_KEYS), self._random.randint(1, _MOST_KEYS))
            actions = [self._get_into, self._get, self._put, self._put_new, self._remove]
            (action,) = self._random.choices(actions, [7, 3, 5, 3, 1])
            action([f"{self._name}/{number}" for number in numbers], self._random.choice(_TIMEOUTS))

    def _get_into(self, keys: list[str], timeout: float) -> None:
        slots = self._slots[: len(keys)]
        sizes = self._call(lambda: self._store.get_into_batch(keys, slots, timeout=timeout), timeout)
        if sizes is None:
            self._check_left_alone(slots)
        for key, slot, size in zip(keys, slots, sizes or [], strict=False):
            self._check(key, None if size is None else bytes(slot[:size]))

    def _get(self, keys: list[str], timeout: float) -> None:
        values = self._call(lambda: self._store.get_batch(keys, timeout=timeout), timeout)
        for key, value in zip(keys, values or [], strict=False):
            self._check(key, value)

    def _check(self, key: str, value: bytes | None) -> None:
        self.counts["misses" if value is None else "hits"] += 1
        if value is not None:
            (stamp,) = _STAMP.unpack_from(value)
            self.counts["bytes checked"] += len(value)
            self.counts["wrong"] += value != _value(stamp) or stamp not in self._allowed[key]

    def _check_left_alone(self, slots: list[memoryview]) -> None:
        _blank(slots)
        time.sleep(_TIMEOUTS[0])
        self.counts["late writes"] += any(bytes(slot) != _BLANK.obj for slot in slots)

    def _put(self, keys: list[str], timeout: float) -> None:
        stamps = [self._random.getrandbits(63) for _ in keys]
        replace = self._random.random() < 0.5
        is_stored = self._write(keys, stamps, replace, timeout)
        for key, stamp in zip(keys, stamps, strict=True):
            self._allowed[key] = {stamp} | (set() if is_stored and replace else self._allowed[key])

    def _put_new(self, keys: list[str], timeout: float) -> None:
        """Keys that never recur, of which nothing may be left behind after their eviction."""
        stamps = [self._random.getrandbits(63) for _ in keys]
        self._write([f"once/{stamp}" for stamp in stamps], stamps, False, timeout)

    def _write(self, keys: list[str], stamps: list[int], replace: bool, timeout: float) -> bool:
        values, replicas = (
            [memoryview(bytearray(_value(stamp))) for stamp in stamps],
            self._random.randint(1, 2),
        )

        def put() -> bool:
            self._store.put_batch(keys, values, replace=replace, replicas=replicas, timeout=timeout)
            self.counts["bytes put"] += sum(map(len, values))
            return True

        is_stored = bool(self._call(put, timeout))
        _blank(values)
        return is_stored

    def _remove(self, keys: list[str], timeout: float) -> None:
        if self._call(lambda: self._store.remove_batch(keys, timeout=timeout), timeout):
            for key in keys:
                self._allowed[key].clear()

    def _call(self, call: Callable[[], _T], timeout: float) -> _T | None:
        deadline = time.monotonic() + timeout
        try:
            return call()
        except kvferry.Error:
            self.counts["failed calls"] += 1
            return None
        finally:
            self.counts["calls"] += 1
            now = time.monotonic()
            self.overruns[int(now)] = max(self.overruns[int(now)], now - deadline)


def main() -> None:
    master, transport, seed = sys.argv[1:]
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    # No call can return while its process is frozen.
    excused: set[int] = set()
    signal.signal(signal.SIGCONT, lambda *_: excused.update(int(time.monotonic()) + at for at in (-1, 0, 1)))
    store = kvferry.Store(master, transport="tcp" if transport == "tcp" else "local")
    workers = [Worker(store, f"{transport}-{seed}-{number}") for number in range(_THREADS)]
    with ThreadPoolExecutor(_THREADS) as pool:
        runs = pool.map(lambda worker: worker.run(stop), workers)
        # A signal's handler runs only when this thread does.
        while not stop.is_set():
            time.sleep(0.1)
        list(runs)
    counts = sum((worker.counts for worker in workers), collections.Counter[str]())
    overruns = [
        late for worker in workers for second, late in worker.overruns.items() if second not in excused
    ]
    print("\nresult", json.dumps([counts, max(overruns)]))


if __name__ == "__main__":
    main()
