"""`MooncakeDistributedStore`. Failures are negative codes, and their causes go to the log."""

import bisect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvferry import ClosedError, Error, InvalidArgumentError, _native
from kvferry._native import Memory
from kvferry._results import fetch
from kvferry._steps import run
from kvferry._types import Buffer, Intent
from mooncake import _codes, _settings
from mooncake._codes import OBJECT_NOT_FOUND, OK
from mooncake._config import ReplicateConfig, SoftPinAction, pin_of, preferred_by
from mooncake._setup import Setup

__all__ = ["MooncakeDistributedStore", "ReplicateConfig", "SoftPinAction"]

_Ints = Sequence[int]
_DEFAULT = ReplicateConfig()


class MooncakeDistributedStore:
    def __init__(self) -> None:
        self._connected: _native.Client | None = None
        self._node: _native.Node | None = None
        self._hostname = ""
        self._timeout = _settings.timeout()
        self._lock = threading.Lock()
        #: The start and end of each registered buffer, in order.
        self._registered: list[tuple[int, int]] = []

    def setup(self, *args: Any, **kwargs: Any) -> int:
        """Connects to the master and lends a segment. Takes one dict, or these arguments:

        local_hostname, metadata_server, global_segment_size, local_buffer_size, protocol, rdma_devices,
        master_server_addr, engine=None, enable_ssd_offload=False, ssd_offload_path="", tenant_id="default",
        enable_client_http_server=False, client_http_port=9300
        """
        config = args[0] if len(args) == 1 and not kwargs else kwargs.get("config")
        try:
            setup = Setup.from_mapping(config) if isinstance(config, Mapping) else Setup(*args, **kwargs)
            with self._lock:
                if self._connected is not None:
                    raise InvalidArgumentError("the store is already set up; close it first")
                self._connected, self._node = setup.connect()
                self._hostname = self._node.address if self._node else setup.local_hostname
        except Error as error:
            return _codes.report(error)
        return OK

    def close(self) -> int:
        with self._lock:
            for part in (self._connected, self._node):
                if part is not None:
                    part.close()
            self._connected, self._node, self._registered = None, None, []
        return OK

    def get_hostname(self) -> str:
        return self._hostname

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """TCP needs no registration, so this only keeps Mooncake's rules."""
        with self._lock:
            at = bisect.bisect_left(self._registered, (buffer_ptr + size, 0))
            overlaps = at > 0 and self._registered[at - 1][1] > buffer_ptr
            if self._connected is None or overlaps or not 0 < buffer_ptr < buffer_ptr + size < 1 << 64:
                cause = (
                    "the store is not set up"
                    if self._connected is None
                    else "it is invalid or overlaps another"
                )
                return _codes.report(
                    InvalidArgumentError(f"cannot register {size} bytes at {buffer_ptr:#x}: {cause}")
                )
            self._registered.insert(at, (buffer_ptr, buffer_ptr + size))
        return OK

    def unregister_buffer(self, buffer_ptr: int) -> int:
        with self._lock:
            at = bisect.bisect_left(self._registered, (buffer_ptr, 0))
            if at == len(self._registered) or self._registered[at][0] != buffer_ptr:
                return _codes.report(InvalidArgumentError(f"no registered buffer starts at {buffer_ptr:#x}"))
            del self._registered[at]
        return OK

    def put(self, key: str, value: Buffer, config: ReplicateConfig = _DEFAULT) -> int:
        return self._put([key], lambda: Memory.of([value]), config)[0]

    def put_parts(self, key: str, *parts: Buffer, config: ReplicateConfig = _DEFAULT) -> int:
        return self._put([key], lambda: Memory.of([parts]), config)[0]

    def put_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig = _DEFAULT) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0]

    def batch_put_from(
        self, keys: Sequence[str], buffer_ptrs: _Ints, sizes: _Ints, config: ReplicateConfig = _DEFAULT
    ) -> list[int]:
        return self._put(keys, lambda: Memory.at(buffer_ptrs, sizes), config)

    def batch_put_from_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Sequence[_Ints],
        all_sizes: Sequence[_Ints],
        config: ReplicateConfig = _DEFAULT,
    ) -> list[int]:
        return self._put(keys, lambda: Memory.scattered(all_buffer_ptrs, all_sizes), config)

    def upsert(self, key: str, value: Buffer, config: ReplicateConfig = _DEFAULT) -> int:
        return self._put([key], lambda: Memory.of([value]), config, replace=True)[0]

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig = _DEFAULT) -> int:
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self, keys: Sequence[str], buffer_ptrs: _Ints, sizes: _Ints, config: ReplicateConfig = _DEFAULT
    ) -> list[int]:
        return self._put(keys, lambda: Memory.at(buffer_ptrs, sizes), config, replace=True)

    def get(self, key: str, /) -> bytes:
        try:
            value = run(fetch(self._client(), [key], "lease", self._timeout))[0]
        except Error as error:
            value = error
        if isinstance(value, Error):
            _codes.report(value)
        return value if isinstance(value, bytes) else b""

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

    def is_exist(self, key: str, /) -> int:
        # LMCache takes any code but 0 for a hit.
        return max(0, self._exists([key], "lease")[0])

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        return self._exists(keys, "lease")

    def batch_probe_key(self, keys: Sequence[str]) -> list[int]:
        return self._exists(keys, "probe")

    def remove(self, key: str, force: bool = False) -> int:
        return self.batch_remove([key], force)[0]

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        found = _codes.for_each(
            len(keys), lambda: self._client().remove(keys, bool(force)).wait(self._timeout), OK
        )
        return [OK if code == 1 else code or OBJECT_NOT_FOUND for code in found]

    def remove_all(self, force: bool = False) -> int:
        try:
            return self._client().remove_all(bool(force)).wait(self._timeout)
        except Error as error:
            return _codes.report(error)

    def _client(self) -> _native.Client:
        client = self._connected
        if client is None:
            raise ClosedError("the store is not set up, or has been closed")
        return client

    def _put(
        self,
        keys: Sequence[str],
        memory: Callable[[], Memory],
        config: ReplicateConfig,
        replace: bool = False,
    ) -> list[int]:
        if not isinstance(config, ReplicateConfig):
            raise TypeError(f"config must be a ReplicateConfig, not {type(config).__name__}")
        how = (replace, config.replica_num, pin_of(config), preferred_by(config))
        return _codes.for_each(
            len(keys), lambda: self._client().put(keys, memory(), *how).wait(self._timeout), OK
        )

    def _get(self, keys: Sequence[str], memory: Callable[[], Memory]) -> list[int]:
        def get() -> list[int | Error | None]:
            return self._client().get_into(keys, memory(), None, "lease").wait(self._timeout)

        return _codes.for_each(len(keys), get, OBJECT_NOT_FOUND)

    def _exists(self, keys: Sequence[str], intent: Intent) -> list[int]:
        return _codes.for_each(len(keys), lambda: self._client().exists(keys, intent).wait(self._timeout), 0)
