"""Where a value is, in Mooncake's terms."""

import enum
from dataclasses import dataclass
from typing import NoReturn

from kvferry._native import Location
from mooncake._setup import public_name


class ReplicaStatus(enum.IntEnum):
    UNDEFINED = 0
    INITIALIZED = 1
    PROCESSING = 2
    COMPLETE = 3
    REMOVED = 4
    FAILED = 5


@dataclass(frozen=True)
class Descriptor:
    size: int
    #: The node's address. With a metadata server, the node as its `get_hostname` gives it.
    transport_endpoint: str
    #: Always 0: a node does not expose its memory.
    buffer_address: int = 0


@dataclass(frozen=True)
class MemoryDescriptor:
    buffer_descriptor: Descriptor


@dataclass(frozen=True)
class ReplicaDescriptor:
    #: None if the replica is only on its node's disk.
    _memory: MemoryDescriptor | None
    status: ReplicaStatus = ReplicaStatus.COMPLETE

    def is_memory_replica(self) -> bool:
        return self._memory is not None

    def is_disk_replica(self) -> bool:
        """Mooncake means a file that every client can open, and kvferry has none."""
        return False

    def is_local_disk_replica(self) -> bool:
        return self._memory is None

    def get_memory_descriptor(self) -> MemoryDescriptor:
        if self._memory is None:
            raise RuntimeError("this replica is on its node's disk, and not in memory")
        return self._memory

    def get_disk_descriptor(self) -> NoReturn:
        raise RuntimeError("no replica of kvferry's is a file that clients can open")


def replicas_at(location: Location, by_name: bool) -> list[ReplicaDescriptor]:
    nodes = map(public_name, location.names, location.nodes) if by_name else location.nodes
    return [
        ReplicaDescriptor(None if is_on_disk else MemoryDescriptor(Descriptor(location.size, node)))
        for node, is_on_disk in zip(nodes, location.on_disk, strict=True)
    ]
