"""The L2 adapter for LMCache's multiprocess server."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import lmcache
from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from kvferry._background import Background
from kvferry._cache import Cache, Settings, fingerprint, require
from kvferry._errors import Error, InvalidArgumentError
from kvferry._native import Pointer
from kvferry.lmcache._namespace import Prefixes
from kvferry.lmcache._tasks import Tasks

_log = init_logger("kvferry.lmcache")


class KVFerryL2Adapter(L2AdapterInterface):  # type: ignore[misc]
    """Its settings are `adapter_params` in `--l2-adapter`.

    A value is a digest of a chunk's shapes and dtypes, and then the chunk, which moves between L1 and the
    store without a copy. The store evicts by itself, so LMCache is given no capacity and no usage to manage.
    """

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: L1MemoryDesc | None = None) -> None:
        super().__init__()
        settings = Settings.parse(params, others=("weights_ids", "serde_id"))
        self._serde_id = params.get("serde_id", "")
        require("serde_id", self._serde_id, "text", str)
        self._prefixes = Prefixes(params, "KVFerryLMCacheMPConnector", _log)
        self._root = f"lmcache-mp/{fingerprint(lmcache.__version__, self._serde_id)}"
        self._cache = Cache(settings, _log)
        if l1_memory_desc is not None and l1_memory_desc.ptr and l1_memory_desc.size:
            self._cache.register(Pointer(l1_memory_desc.ptr, l1_memory_desc.size))
        self._saved_bytes = 0
        self._loaded_bytes = 0
        self._background = Background()
        self._stores: Tasks[L2StoreResult] = Tasks(self._background, self._not_stored)
        self._lookups: Tasks[Bitmap] = Tasks(self._background, functools.partial(self._missed, "lookup"))
        self._loads: Tasks[Bitmap] = Tasks(self._background, functools.partial(self._missed, "load"))

    def get_store_event_fd(self) -> int:
        return self._stores.fileno()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fileno()

    def get_load_event_fd(self) -> int:
        return self._loads.fileno()

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._stores.submit(len(keys), self._store(list(keys), list(objects)))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: object = None) -> int:
        return self._lookups.submit(len(keys), self._look_up(list(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A lookup protects its keys from eviction with a lease, which ends by itself."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._loads.submit(len(keys), self._load(list(keys), list(objects)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.DRAM, MemoryResidency.REMOTE)

    def delete(self, keys: list[ObjectKey]) -> None:
        names = list(self._names(keys).values())
        try:
            self._cache.store.remove_batch(names, force=True)
        except Error as error:
            self._cache.salvage("removal", error, names)

    def report_status(self) -> dict[str, object]:
        # The server is healthy while the store is down, since every failure is a miss.
        return {
            "is_healthy": True,
            "type": "kvferry",
            "saved_bytes": self._saved_bytes,
            "loaded_bytes": self._loaded_bytes,
        }

    def close(self) -> None:
        """On return nothing uses L1's memory."""
        self._background.close()
        self._cache.close()
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()

    async def _store(self, keys: Sequence[ObjectKey], objects: Sequence[MemoryObj]) -> L2StoreResult:
        names = self._names(keys)
        chunks = [objects[index] for index in names]
        # A serde can fill less than the buffer, and a load is given the whole buffer.
        values = [[self._header(it), it.byte_array, bytes(_capacity(it) - it.get_size())] for it in chunks]
        sizes = [sum(map(len, value)) for value in values]
        saved = await self._cache.save_async(list(names.values()), values, sizes)
        moved = sum(chunk.get_size() for chunk in compress(chunks, saved))
        self._saved_bytes += moved
        return L2StoreResult(all(saved), moved)

    async def _look_up(self, keys: Sequence[ObjectKey]) -> Bitmap:
        names = self._names(keys)
        return _bitmap(len(keys), compress(names, await self._cache.find_async(list(names.values()))))

    async def _load(self, keys: Sequence[ObjectKey], objects: Sequence[MemoryObj]) -> Bitmap:
        names = self._names(keys)
        expected = {index: self._header(objects[index]) for index in names}
        headers = {index: bytearray(len(header)) for index, header in expected.items()}
        buffers = [[headers[index], objects[index].byte_array] for index in names]
        sizes = [sum(map(len, pieces)) for pieces in buffers]
        whole = list(compress(names, await self._cache.load_async(list(names.values()), buffers, sizes)))
        loaded = [index for index in whole if headers[index] == expected[index]]
        if len(loaded) < len(whole):
            self._cache.report(
                "load", len(whole) - len(loaded), "they were saved with another shape or dtype"
            )
        self._loaded_bytes += sum(objects[index].get_size() for index in loaded)
        return _bitmap(len(keys), loaded)

    def _names(self, keys: Sequence[ObjectKey]) -> dict[int, str]:
        """The store's key for each of these that it may have, by index."""
        return {
            index: f"{self._root}/{prefix}/{key.kv_rank:x}/{key.object_group_id}/{key.chunk_hash.hex()}"
            for index, key in enumerate(keys)
            if (prefix := self._prefixes.of(key.model_name, key.cache_salt))
        }

    def _header(self, chunk: MemoryObj) -> bytes:
        shapes = [tuple(shape) for shape in chunk.get_shapes()]
        # LMCache does not tell an adapter about its serde, but only a serde makes flat chunks.
        if not self._serde_id and all(len(shape) == 1 for shape in shapes):
            raise InvalidArgumentError(
                "two serdes can give unlike bytes of one size, so name this one with the setting 'serde_id'"
            )
        return fingerprint(shapes, chunk.get_dtypes()).encode()

    def _not_stored(self, count: int, error: Exception) -> L2StoreResult:
        self._cache.report("save", count, error)
        return L2StoreResult(False, 0)

    def _missed(self, stage: str, count: int, error: Exception) -> Bitmap:
        self._cache.report(stage, count, error)
        return Bitmap(count)


def _capacity(chunk: MemoryObj) -> int:
    layouts = zip(chunk.get_shapes(), chunk.get_dtypes(), strict=True)
    return sum(shape.numel() * dtype.itemsize for shape, dtype in layouts)


def _bitmap(size: int, indexes: Iterable[int]) -> Bitmap:
    bitmap = Bitmap(size)
    bitmap.batched_set(list(indexes))
    return bitmap
