"""Remembers which weights computed each block of the GPU's cache.

vLLM keeps its own prefix cache when weights or an adapter are replaced, unless it is told to reset it. What a
request computes on top of such blocks belongs to neither the old weights nor the new, and must not be shared.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvferry.vllm._messages import Adapter


class Origin(NamedTuple):
    #: `Weights.generation`.
    generation: int
    adapter: Adapter | None


class Provenance:
    def __init__(self) -> None:
        self._origins: dict[int, Origin | None] = {}

    def record(self, blocks: Iterable[int], origin: Origin | None) -> None:
        """None is for blocks that no single set of weights would compute."""
        self._origins.update(dict.fromkeys(blocks, origin))

    def all_from(self, blocks: Iterable[int], origin: Origin | None) -> bool:
        return all(self._origins.get(block) == origin for block in blocks)
