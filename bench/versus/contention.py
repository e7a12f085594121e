"""Small gets, and the bulk transfer that competes with them. Both work on a client of the store."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from versus.store import Client, SmallValues
from versus.workload import PAGED_VALUES

_KEYS = 64
#: Without a pause, the gets would mostly sample the moments at which they are fast.
_PAUSE_SECONDS = 0.0005


def probe(client: Client) -> dict[str, float]:
    """Percentiles of a 4 KiB get, in milliseconds."""
    values = SmallValues(client.store)
    for number in range(_KEYS):
        values.put(number)
        values.get(number)
    times: list[float] = []
    deadline = time.perf_counter() + client.job.seconds
    while not times or time.perf_counter() < deadline:
        time.sleep(_PAUSE_SECONDS)
        start = time.perf_counter()
        values.get(len(times) % _KEYS)
        times.append(1000 * (time.perf_counter() - start))
    return {f"p{rank}": float(np.percentile(times, rank, method="higher")) for rank in (50, 99)}


class _Bulk:
    """A thread that gets or puts batches until it is stopped."""

    def __init__(self, client: Client, verb: str) -> None:
        self._batches, self._verb = client.batches(PAGED_VALUES), verb
        self._count = len(self._batches.keys)
        for batch in range(self._count):
            self._batches.put(batch)
        self._batches.verify_puts(self._count)
        self._stop = threading.Event()
        self._steps: Future[int] = ThreadPoolExecutor(1).submit(self._repeat)
        self._start = time.perf_counter()

    def _repeat(self) -> int:
        steps = 0
        while not (steps and self._stop.is_set()):
            batch = steps % self._count
            if self._verb == "get":
                self._batches.get(batch)
            else:
                # A put of a key that exists would move nothing.
                self._batches.remove(batch)
                self._batches.put(batch)
            steps += 1
        return steps

    def finish(self) -> float:
        self._stop.set()
        steps = self._steps.result()
        rate = steps * self._batches.shape.size / (time.perf_counter() - self._start) / 1e9
        if self._verb == "get":
            self._batches.verify_gets(min(steps, self._count))
        else:
            self._batches.verify_puts(self._count)
        for batch in range(self._count):
            self._batches.remove(batch)
        return rate


_running: list[_Bulk] = []


def start_bulk(client: Client, verb: str) -> None:
    _running.append(_Bulk(client, verb))


def finish_bulk(client: Client) -> float:
    """Returns its GB/s."""
    return _running.pop().finish()
