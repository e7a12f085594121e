"""What the scheduler's and the workers' halves of the connector tell each other."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Introduction(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From each worker, once."""

    key_prefix: str
    sender: str | None


@dataclass(frozen=True)
class Handoff:
    name: str
    prompt: str
    #: One for each worker of the prefill server, in the order of their ranks.
    senders: tuple[str, ...] = ()


@dataclass
class Load:
    request: str
    #: The place of `blocks[0]` in the prompt.
    first: int
    blocks: list[int]
    #: A hand-off, or the blocks' hashes in the store.
    source: Handoff | list[str]


@dataclass
class Save:
    job: int
    blocks: list[int]
    hashes: list[str]


@dataclass
class Chunk:
    """Blocks of a hand-off that are complete once this step has run."""

    job: int
    first: int
    blocks: list[int]


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Load] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    declined: list[Handoff] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    offered: dict[int, Handoff] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    withdrawn: dict[int, str] = field(default_factory=dict)


@dataclass
class Released(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """For each job, how many workers have newly finished with its blocks."""

    jobs: Counter[int]

    def aggregate(self, other: "Released") -> "Released":
        return Released(self.jobs + other.jobs)
