"""What a worker knows of its weights: the digest of its host's checkpoint, and its adapters' versions."""

from concurrent.futures import Future
from typing import Any

from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.worker_base import WorkerBase

from kvferry._checkpoint import CheckpointError
from kvferry.vllm._adapters import Adapters
from kvferry.vllm._callers import enclosing
from kvferry.vllm._identity import checkpoint_in_background
from kvferry.vllm._messages import Adapter, AdapterVersion

_log = init_logger("vllm.kvferry")


class WorkerWeights:
    def __init__(self, config: Any) -> None:
        worker = next(enclosing(WorkerBase), None)
        self._adapters = None
        if worker is not None and config.lora_config is not None:
            self._adapters = Adapters(worker.model_runner.lora_manager)
        self._hashing: Future[str] | None = None
        # Hosts can have different files at one path, so the first worker of each host hashes them.
        world = get_world_group()
        if world.local_rank == 0 or world.rank_in_group % config.parallel_config.local_world_size == 0:
            self._hashing = _hash_files(config, worker and worker.get_model())
            self._hashing.add_done_callback(_log_failure)

    def checkpoints(self) -> list[str | None] | None:
        """None while the files are being hashed, and empty if another worker hashes them.

        Otherwise it holds their digest, or None if the files do not show which weights were loaded.
        """
        if self._hashing is None:
            return []
        if not self._hashing.done():
            return None
        return [None if self._hashing.exception() else self._hashing.result()]

    def adapter_version(self, request: Any) -> AdapterVersion | None:
        return None if self._adapters is None else self._adapters.version_for(request)

    def is_current(self, adapter: Adapter | None) -> bool:
        """Whether this worker still has the adapter that a request began with."""
        return adapter is None or (self._adapters is not None and self._adapters.is_current(adapter))


def _hash_files(config: Any, model: Any) -> "Future[str]":
    if getattr(model, "secondary_weights", None) or getattr(model, "allow_patterns_overrides", None):
        failed: Future[str] = Future()
        failed.set_exception(CheckpointError("this model also loads files from other places"))
        return failed
    return checkpoint_in_background(config)


def _log_failure(hashing: "Future[str]") -> None:
    if (error := hashing.exception()) is not None:
        _log.info("kvferry: the weights are named by the parameters in memory, since %s", error)
