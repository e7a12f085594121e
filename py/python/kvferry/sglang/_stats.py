"""Samples for SGLang's histograms of storage traffic."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import compress

from sglang.srt.observability.metrics_collector import StorageMetrics

#: SGLang takes the samples only if its metrics are on.
_MOST_SAMPLES = 4096


class Samples:
    def __init__(self) -> None:
        self._samples: deque[tuple[int, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, start: float, sizes: Sequence[int], moved: Sequence[bool]) -> None:
        """Records a batch that began at `start`, a `time.perf_counter()`."""
        if any(moved):
            gib = sum(compress(sizes, moved)) / (1 << 30)
            self._samples.append((sum(moved), gib / (time.perf_counter() - start)))

    def take(self) -> tuple[list[int], list[float]]:
        """The pages and the GiB/s of each batch since the last call."""
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        return [pages for pages, _ in samples], [rate for _, rate in samples]


class Stats:
    def __init__(self) -> None:
        self.loads = Samples()
        self.saves = Samples()

    def take(self) -> StorageMetrics:
        metrics = StorageMetrics()
        metrics.prefetch_pgs, metrics.prefetch_bandwidth = self.loads.take()
        metrics.backup_pgs, metrics.backup_bandwidth = self.saves.take()
        return metrics
