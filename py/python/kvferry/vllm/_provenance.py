"""Remembers which weights computed each block of the GPU's cache.

vLLM keeps its prefix and encoder caches when weights or an adapter are replaced, unless it is told to reset
them. What a request computes from those belongs to neither the old weights nor the new, so it is not shared.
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
        #: The generation of the oldest media embeddings that the encoder's cache may hold.
        self._media_generation: int | None = None

    def record(self, blocks: Iterable[int], origin: Origin | None) -> None:
        """None is for blocks that no single set of weights would compute."""
        self._origins.update(dict.fromkeys(blocks, origin))

    def all_from(self, blocks: Iterable[int], origin: Origin | None) -> bool:
        return all(self._origins.get(block) == origin for block in blocks)

    def encodes_media(self, generation: int) -> bool:
        """Notes a request with media. Returns whether all cached embeddings are of these weights."""
        if self._media_generation is None:
            self._media_generation = generation
        return self._media_generation == generation

    def forget_media(self, *_: object, **__: object) -> None:
        self._media_generation = None
