"""The forms of get that load whole values."""

import time
from collections.abc import Callable, Sequence

from kvferry import Error, NotFoundError
from kvferry._native import Location, Memory
from kvferry._results import fetch
from kvferry._steps import run
from mooncake import _codes, _host
from mooncake._connection import Connection
from mooncake._host import BufferHandle

_Ints = Sequence[int]


class Gets(Connection):
    def get(self, key: str, /) -> bytes:
        [value] = self._fetch([key])
        return value if isinstance(value, bytes) else _codes.values([value])[0] or b""

    def get_batch(self, keys: Sequence[str], /) -> list[bytes]:
        return [value or b"" for value in _codes.values(self._fetch(keys))]

    def get_buffer(self, key: str, /) -> BufferHandle | None:
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Sequence[str], /) -> list[BufferHandle | None]:
        return _codes.values(
            _codes.outcomes(keys, lambda: self._load(keys, time.monotonic() + self._timeout))
        )

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(self, keys: Sequence[str], buffer_ptrs: _Ints, sizes: _Ints) -> list[int]:
        return self._get(keys, lambda: Memory.at(buffer_ptrs, sizes))

    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Sequence[_Ints],
        all_sizes: Sequence[_Ints],
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        return self._get(keys, lambda: Memory.scattered(all_buffer_ptrs, all_sizes))

    def _get(self, keys: Sequence[str], memory: Callable[[], Memory]) -> list[int]:
        def get() -> "list[int | Error | None]":
            return self._core().get_into(keys, memory(), None, "lease").wait(self._timeout)

        return _codes.for_each(keys, get, _codes.OBJECT_NOT_FOUND)

    def _fetch(self, keys: Sequence[str]) -> Sequence[bytes | Error | None]:
        return _codes.outcomes(keys, lambda: run(fetch(self._core(), keys, "lease", self._timeout)))

    def _load(self, keys: Sequence[str], deadline: float) -> list[BufferHandle | Error | None]:
        def left() -> float:
            return max(0.0, deadline - time.monotonic())

        client = self._core()
        results: list[BufferHandle | Error | None] = [None] * len(keys)
        indexes, locations = list(range(len(keys))), client.locate(keys, "lease").wait(left())
        while True:
            found = {}
            for index, location in zip(indexes, locations, strict=True):
                if isinstance(location, Location):
                    found[index] = location
                else:
                    results[index] = location
            handles = [_host.allocate(location.size, BufferHandle) for location in found.values()]
            get = client.get_located([keys[n] for n in found], Memory.of(handles), None, list(found.values()))
            for index, handle, outcome in zip(found, handles, get.wait(left()), strict=True):
                results[index] = handle if isinstance(outcome, int) else outcome
            # These were replaced after their lookup, perhaps by values of another size.
            if not (indexes := [index for index in found if isinstance(results[index], NotFoundError)]):
                return results
            locations = client.locate([keys[n] for n in indexes], "lease").wait(left())
