"""The arguments of `MooncakeDistributedStore.setup`, in both of its forms."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from kvferry import AddressInUseError, DeadlineError, Error, InvalidArgumentError, UnreachableError, _native
from mooncake import _settings
from mooncake._running import InnerTransferEngine

#: Engines start beside their master, and often before it.
CONNECT_SECONDS = 4.0


@dataclass
class Setup:
    local_hostname: str
    metadata_server: str  # Unused: the master knows where everything is.
    global_segment_size: int
    local_buffer_size: int  # Unused: bytes go straight to and from the caller's memory.
    protocol: str
    rdma_devices: str
    master_server_addr: str
    engine: InnerTransferEngine | None = None
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"
    enable_client_http_server: bool = False
    client_http_port: int = 9300

    def __post_init__(self) -> None:
        if not isinstance(self.engine, InnerTransferEngine | None):
            raise TypeError(f"engine must come from get_engine(), not be a {type(self.engine).__name__}")
        if self.engine is not None:
            # vLLM names no devices when it shares an engine.
            self.rdma_devices = self.rdma_devices or self.engine._devices

    @classmethod
    def from_mapping(cls, config: Mapping[str, object]) -> "Setup":
        def text(*names: str, default: str = "") -> str:
            return next((str(config[name]) for name in names if config.get(name) is not None), default)

        return cls(
            local_hostname=text("local_hostname"),
            metadata_server=text("metadata_server"),
            global_segment_size=_native.parse_size(text("global_segment_size", default="16 MiB")),
            local_buffer_size=0,
            protocol=text("protocol"),
            rdma_devices=text("rdma_devices", "device_name"),
            master_server_addr=text("master_server_addr", "master_server_address", default="127.0.0.1"),
            enable_ssd_offload=text("enable_ssd_offload").lower() in ("1", "true"),
            ssd_offload_path=text("ssd_offload_path"),
            tenant_id=text("tenant_id", default="default"),
            enable_client_http_server=text("enable_client_http_server").lower() in ("1", "true"),
        )

    def connect(self) -> tuple[_native.Client, _native.Node | None]:
        if 0 < self.global_segment_size < 1024:
            raise InvalidArgumentError(f"a segment of {self.global_segment_size} bytes is too small to lend")
        _settings.note_environment()
        if self.enable_client_http_server:
            _settings.warn_once(
                "enable_client_http_server is ignored: set KVFERRY_METRICS for /metrics and /health"
            )
        host, port = _native.parse_address(self.local_hostname)
        client = self.client()
        if self.global_segment_size == 0:
            return client, None
        # A shared engine has already bound the port in the name.
        return client, _settings.listen(host, 0 if self.engine else port, _settings.STORE_PORTS, self._node)

    def client(self) -> _native.Client:
        tenant = "" if self.tenant_id == "default" else self.tenant_id
        wish = _settings.wish(self.protocol, self.rdma_devices)
        return _native.Client(self.master_server_addr, tenant, CONNECT_SECONDS, wish)

    def node_on(self, memory: _native.Memory) -> _native.Node:
        host, _ = _native.parse_address(self.local_hostname)
        return _settings.listen(host, 0, _settings.STORE_PORTS, lambda address: self._node(address, memory))

    def _node(self, address: str, memory: _native.Memory | None = None) -> _native.Node:
        lent, wish = memory or self.global_segment_size, _settings.wish(self.protocol, self.rdma_devices)
        start = functools.partial(_native.Node, self.master_server_addr, address, lent, CONNECT_SECONDS, wish)
        if not self.enable_ssd_offload or memory is not None:
            return start()
        disk = self._disk()
        try:
            return start(disk)
        except (AddressInUseError, DeadlineError, UnreachableError):
            raise
        except Error as error:
            # The server is worth more than its disk. If that was not the cause, this fails too.
            node = start()
            _settings.warn_once(f"going on with memory alone: {error}")
            return node

    def _disk(self) -> tuple[str, int | None]:
        size = os.environ.get("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", "").strip()
        path = self.ssd_offload_path or os.environ.get("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", "")
        return path, _native.parse_size(size) if size else None
