"""Cuts a batch of any length into calls that stay within the store's limits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvferry._types import Buffers

#: A quarter of the limit on a batch's keys. It also bounds the Python objects that exist at once.
ROUND_PIECES = 1 << 16
#: Each round has a timeout of its own, so a batch's deadline grows by one timeout for this many bytes.
ROUND_BYTES = 1 << 30


class Round(NamedTuple):
    keys: Sequence[str]
    values: Sequence[Buffers]
    timeout: float


def key_rounds(keys: Sequence[str], timeout: float) -> Iterator[Round]:
    for start in range(0, len(keys), ROUND_PIECES):
        yield Round(keys[start : start + ROUND_PIECES], (), timeout)


def value_rounds(
    keys: Sequence[str], values: Iterable[Buffers], sizes: Sequence[int], timeout: float
) -> Iterator[Round]:
    """Takes from `values` only as each round is needed."""
    taken: list[Buffers] = []
    pieces = size = 0
    for end, (value, value_size) in enumerate(zip(values, sizes, strict=True), 1):
        taken.append(value)
        pieces += len(value) if isinstance(value, list | tuple) else 1
        size += value_size
        if pieces >= ROUND_PIECES or size >= ROUND_BYTES or end == len(keys):
            yield Round(keys[end - len(taken) : end], taken, timeout * max(1.0, size / ROUND_BYTES))
            taken, pieces, size = [], 0, 0
