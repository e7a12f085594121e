"""Lending memory that the caller has allocated, such as a GPU's."""

import uuid
from collections.abc import Sequence
from typing import TypedDict

from kvferry import Error, InvalidArgumentError
from kvferry._native import Memory
from mooncake import _codes
from mooncake._connection import Connection


class Mounted(TypedDict):
    ret: int
    segment_ids: list[str]


class Segments(Connection):
    def mount_segment(self, ptr: int, size: int, protocol: str = "tcp", location: str = "") -> Mounted:
        """Lends host or GPU memory, which must stay allocated until it is unmounted or the store is closed.

        The store's own protocol is used, and the pointer tells the location.
        """
        try:
            if isinstance(ptr, str):
                raise InvalidArgumentError("a segment is mounted by its pointer; map the file first")
            with self._lock:
                state, name = self._state(), uuid.uuid4().hex
                if any(ptr < end and start < ptr + size for _, start, end in state.segments.values()):
                    raise InvalidArgumentError(f"{size} bytes at {ptr:#x} overlap a mounted segment")
                state.segments[name] = state.setup.node_on(Memory.at([ptr], [size])), ptr, ptr + size
        except Error as error:
            return {"ret": _codes.report(error), "segment_ids": []}
        return {"ret": _codes.OK, "segment_ids": [name]}

    def unmount_segment(self, segment_ids: Sequence[str], grace_period_seconds: int = 0) -> int:
        """Drops their values. On return nothing touches their memory, so there is no grace to wait for."""

        def unmount() -> None:
            with self._lock:
                segments = self._state().segments
                if unknown := [name for name in segment_ids if name not in segments]:
                    raise InvalidArgumentError(f"no mounted segment has the id {unknown[0]!r}")
                for name in set(segment_ids):
                    segments.pop(name)[0].close()

        return _codes.for_one(unmount)
