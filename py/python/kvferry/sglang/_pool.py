"""Moves pages between one of SGLang's host pools and the store."""

import time
from collections.abc import Sequence
from typing import Any

from kvferry._cache import Cache
from kvferry._errors import InvalidArgumentError
from kvferry._native import Pointer
from kvferry._types import Buffers
from kvferry.sglang._namespace import Namespace
from kvferry.sglang._stats import Stats


class Pool:
    """A page is one value, however many pieces it has in memory."""

    def __init__(
        self, cache: Cache, namespace: Namespace, stats: Stats, host: Any, kind: str, *, hollow: bool
    ) -> None:
        self._cache = cache
        self._namespace = namespace
        self._stats = stats
        self._host = host
        self._kind = kind
        self.hollow = hollow
        if hasattr(host, "get_hybrid_pool_buffer"):
            buffers = host.get_hybrid_pool_buffer()
        else:
            buffers = [getattr(host, "kv_buffer", None)]
        tensors = [it for each in buffers for it in (each if isinstance(each, list | tuple) else [each])]
        storages = {it.data_ptr(): it for it in (t.untyped_storage() for t in tensors if t is not None)}
        for address, storage in storages.items():
            if storage.nbytes():
                cache.register(Pointer(address, storage.nbytes()))

    def find(self, pages: Sequence[str]) -> list[bool]:
        keys = self._keys(pages)
        return self._cache.find(keys) if keys else [False] * len(pages)

    def save(self, pages: Sequence[str], indices: Any) -> list[bool]:
        if self.hollow or not pages:
            return [True] * len(pages)
        return self.save_from(pages, *self._pieces(len(pages), indices))

    def load(self, pages: Sequence[str], indices: Any) -> list[bool]:
        if self.hollow or not pages:
            return [True] * len(pages)
        return self.load_into(pages, *self._pieces(len(pages), indices))

    def save_from(self, pages: Sequence[str], values: Sequence[Buffers], sizes: Sequence[int]) -> list[bool]:
        if not (keys := self._keys(pages, wait=True)):
            return [False] * len(pages)
        start = time.perf_counter()
        saved = self._cache.save(keys, values, sizes)
        self._stats.saves.add(start, sizes, saved)
        return saved

    def load_into(self, pages: Sequence[str], buffers: Sequence[Buffers], sizes: Sequence[int]) -> list[bool]:
        if not (keys := self._keys(pages)):
            return [False] * len(pages)
        start = time.perf_counter()
        loaded = self._cache.load(keys, buffers, sizes)
        self._stats.loads.add(start, sizes, loaded)
        return loaded

    def _keys(self, pages: Sequence[str], *, wait: bool = False) -> list[str]:
        """Empty if the weights are not identified."""
        prefix = self._namespace.prefix(wait=wait)
        return [prefix + self._kind + page for page in pages] if prefix else []

    def _pieces(self, count: int, indices: Any) -> tuple[list[list[Pointer]], list[int]]:
        """The pieces of each page, and its size."""
        span = getattr(self._host, "storage_page_span", None)
        span = span or (getattr(self._host, "page_size", 1) or 1) * (getattr(self._host, "dcp_size", 1) or 1)
        if len(indices) != count * span:
            raise InvalidArgumentError(f"{count} pages of {span} tokens came with {len(indices)} indexes")
        addresses, sizes = map(_flat, self._host.get_page_buffer_meta(indices))
        pieces = [Pointer(address, size) for address, size in zip(addresses, sizes, strict=True)]
        each = len(pieces) // count
        pages = [pieces[start : start + each] for start in range(0, len(pieces), each)]
        return pages, [sum(piece.size for piece in page) for page in pages]


def _flat(entries: Sequence[int | Sequence[int]]) -> list[int]:
    """A pool that keeps scales apart from values gives a list for each entry."""
    return [number for entry in entries for number in (entry if isinstance(entry, Sequence) else [entry])]
