"""A store's life, from `setup` to `close`."""

import mmap
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvferry import ClosedError, InvalidArgumentError, _native
from mooncake import _client, _codes, _settings
from mooncake._config import ReplicateConfig
from mooncake._registered import RegisteredBuffers
from mooncake._setup import Setup


@dataclass
class Draft:
    """The value of a put session so far."""

    value: mmap.mmap
    config: ReplicateConfig
    group: str


@dataclass
class Connected:
    """All that `close` ends."""

    setup: Setup
    client: _native.Client
    node: _native.Node | None
    buffers: RegisteredBuffers
    #: The value that each key's read session began with.
    sessions: dict[str, _native.Location] = field(default_factory=dict)
    drafts: dict[str, Draft] = field(default_factory=dict)
    #: Each mounted segment's node, start and end.
    segments: dict[str, tuple[_native.Node, int, int]] = field(default_factory=dict)


class Connection:
    def __init__(self) -> None:
        self._connected: Connected | None = None
        self._hostname = ""
        self._timeout = _settings.timeout()
        # A signal's handler may call `close` on the thread that holds it.
        self._lock = threading.RLock()

    def setup(self, *args: Any, **kwargs: Any) -> int:
        """Connects to the master and lends a segment. Takes one dict, or these arguments:

        local_hostname, metadata_server, global_segment_size, local_buffer_size, protocol, rdma_devices,
        master_server_addr, engine=None, enable_ssd_offload=False, ssd_offload_path="", tenant_id="default",
        enable_client_http_server=False, client_http_port=9300
        """
        config = args[0] if len(args) == 1 and not kwargs else kwargs.get("config")
        return self._connect(
            lambda: Setup.from_mapping(config) if isinstance(config, Mapping) else Setup(*args, **kwargs)
        )

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the pool of the `mooncake_client` at that address. The sizes are not needed."""
        return self._connect(lambda: _client.setup_from(server_address))

    def close(self) -> int:
        with self._lock:
            connected, self._connected = self._connected, None
            if connected is not None:
                connected.client.close()
                if connected.node is not None:
                    connected.node.close()
                for node, _, _ in connected.segments.values():
                    node.close()
        return _codes.OK

    def get_hostname(self) -> str:
        return self._hostname

    def health_check(self) -> int:
        """0 if the master answers, 1 if the store is not set up, and otherwise 2."""
        if self._connected is None:
            return 1
        return 2 if _codes.for_one(lambda: len(self._core().nodes().wait(self._timeout))) < 0 else 0

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        return _codes.for_one(lambda: self._state().buffers.add(buffer_ptr, size))

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return _codes.for_one(lambda: self._state().buffers.remove(buffer_ptr))

    def _connect(self, settings: Callable[[], Setup]) -> int:
        def connect() -> None:
            setup = settings()
            with self._lock:
                if self._connected is not None:
                    raise InvalidArgumentError("the store is already set up; close it first")
                client, node = setup.connect()
                self._connected = Connected(setup, client, node, RegisteredBuffers(client))
                if setup.engine is not None:
                    setup.engine._regions.share_with(self._connected.buffers)
                self._hostname = node.address if node else setup.local_hostname

        return _codes.for_one(connect)

    def _state(self) -> Connected:
        connected = self._connected
        if connected is None:
            raise ClosedError("the store is not set up, or has been closed")
        return connected

    def _core(self) -> _native.Client:
        return self._state().client
