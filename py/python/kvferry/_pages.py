"""Where the blocks of a paged KV cache lie in memory. What is inside a block is opaque."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry._errors import InvalidArgumentError
from kvferry._native import Pointer


class Lane(NamedTuple):
    """Block `n` has `size` bytes at `base + n * stride`. Most layers are one lane."""

    base: int
    stride: int
    size: int


@dataclass(frozen=True)
class Pages:
    layers: Sequence[Sequence[Lane]]
    #: The allocations that the lanes lie in.
    regions: Sequence[Pointer]

    @property
    def block_bytes(self) -> int:
        return sum(lane.size for layer in self.layers for lane in layer)

    def block(self, block: int) -> list[Pointer]:
        return [Pointer(base + block * stride, size) for layer in self.layers for base, stride, size in layer]


def lanes_of(base: int, shape: Sequence[int], strides: Sequence[int], item: int, blocks: int) -> list[Lane]:
    """The lanes of a strided array whose first axis is split evenly among `blocks`. Strides are in bytes."""
    if not shape or shape[0] % blocks:
        raise InvalidArgumentError(f"a layer of shape {tuple(shape)} does not begin with its {blocks} blocks")
    split = shape[0] // blocks
    axes = sorted(zip(strides, [split, *shape[1:]], strict=True))
    size, starts = item, [base]
    for stride, length in axes:
        if length == 1:
            continue
        if stride == size and len(starts) == 1:
            size *= length
        else:
            starts = [start + index * stride for index in range(length) for start in starts]
    return [Lane(start, strides[0] * split, size) for start in starts]


def runs_of(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Joins pairs of blocks that follow each other on both sides, as (one side, the other, how many)."""
    runs: list[tuple[int, int, int]] = []
    for one, other in pairs:
        if runs and (one, other) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1] = (runs[-1][0], runs[-1][1], runs[-1][2] + 1)
        else:
            runs.append((one, other, 1))
    return runs
