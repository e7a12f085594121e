"""Kills a node that has a pool file, and times how soon its successor serves every value."""

import argparse
import signal
import tempfile
import time
from statistics import median

import numpy as np

import kvferry
from common import BenchError, above_zero, temporary_user_folders
from servers import Cluster, Server

_BATCH = 1000


class Values:
    """Values of one size, with keys as long as vLLM's. Every word of each depends on its number."""

    def __init__(self, count: int, size: int) -> None:
        self.keys = [f"{number:0150}" for number in range(count)]
        self._pattern = np.random.default_rng(0).integers(0, 1 << 63, size // 8)
        self._into = np.ones((_BATCH, size // 8), np.int64)

    def _rows(self, start: int) -> np.ndarray:
        return self._pattern ^ np.arange(start, min(start + _BATCH, len(self.keys)))[:, None]

    def put(self, store: kvferry.Store) -> None:
        for start in range(0, len(self.keys), _BATCH):
            store.put_batch(self.keys[start : start + _BATCH], list(self._rows(start)))

    def read(self, store: kvferry.Store) -> float:
        """Compares every byte. Returns the seconds that the gets took, without the comparing."""
        seconds = 0.0
        for start in range(0, len(self.keys), _BATCH):
            keys, began = self.keys[start : start + _BATCH], time.perf_counter()
            self._into[:, 0] = -1
            store.get_into_batch(keys, list(self._into[: len(keys)]))
            seconds += time.perf_counter() - began
            if not np.array_equal(self._into[: len(keys)], self._rows(start)):
                raise BenchError(f"a value from number {start} on is missing or wrong")
        return seconds


def _restart(node: Server, store: kvferry.Store, values: Values) -> tuple[float, float, float]:
    """Returns the seconds from the successor's start until all keys are found, and those of the gets."""
    node.strike(signal.SIGKILL)
    began = time.perf_counter()
    node.start()
    node.expect("lends")
    joined = time.perf_counter() - began
    if not all(store.exists_batch(values.keys)):
        raise BenchError("a key is missing after the node has joined")
    return joined, time.perf_counter() - began, values.read(store)


@temporary_user_folders()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=above_zero(float), default=8, help="of values (%(default)s)")
    parser.add_argument("--values", type=above_zero(int), default=100_000, help="their number (%(default)s)")
    parser.add_argument(
        "--rounds", type=above_zero(int), default=5, help="to take the medians of (%(default)s)"
    )
    parser.add_argument("--folder", default="/dev/shm", help="on tmpfs or hugetlbfs (%(default)s)")
    options = parser.parse_args()
    size = -(-int(options.gib * (1 << 30)) // options.values // 64) * 64
    values, lend = Values(options.values, size), options.values * (size + 512)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, Cluster() as cluster:
        cluster.start_masters(is_elected=False)
        node = cluster.node(0, f"--lend={lend}", f"--pool-file={folder}/pool")
        with kvferry.Store(cluster.address) as store:
            values.put(store)
            before = values.read(store)
            rounds = [_restart(node, store, values) for _ in range(options.rounds)]
    print(
        f"{options.values} values of {size} bytes, every byte compared after each of {options.rounds} kills"
    )
    for name, seconds in zip(
        ("joined", "every key found", "reading all"), zip(*rounds, strict=True), strict=True
    ):
        print(f"  {name}: {median(seconds):.2f} s, at most {max(seconds):.2f}")
    print(f"  reading all before the first kill: {before:.2f} s")


if __name__ == "__main__":
    main()
