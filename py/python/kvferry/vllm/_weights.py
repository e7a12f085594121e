"""The name under which a server's weights share KV, kept true while the server runs.

Weights that came from files are named by the digest of those files, which is the same for any parallel
layout. Once they may have been changed, the workers hash the parameters on their devices. If those differ
from what was loaded, or there were no files, the parameters' digest is part of the name.
"""

import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.logger import init_logger

from kvferry._cache import fingerprint
from kvferry.vllm import _tensors
from kvferry.vllm._engine_core import Engine

_log = init_logger("vllm.kvferry")


class Parameters(NamedTuple):
    digest: str
    #: False if the model keeps some weights elsewhere, so that the digest could miss a change.
    is_complete: bool


class Weights:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: Rises with each change, so that KV from before it can be told apart.
        self.generation = 0
        #: None while the checkpoint is being hashed.
        self.name: str | None = None
        self._is_hashed = False
        self._checkpoint: str | None = None
        #: The parameters' digests, which are not taken until something could change the parameters.
        self._loaded: str | None = None
        self._current: str | None = None
        self._may_differ = False
        #: Stands for the weights that no digest covers.
        self._unseen = ""
        engine.before_weights_may_change(self._before_call)
        if engine.shares_model:
            self.may_change()

    def loaded_from(self, checkpoints: Collection[str | None]) -> None:
        """Takes each host's digest of its files, which is None where the files do not show the weights."""
        self._is_hashed = True
        if len(set(checkpoints)) == 1:
            (self._checkpoint,) = set(checkpoints)
        else:
            _log.warning("kvferry: this server's hosts have different checkpoints at the model's path")
        if self._checkpoint is None:
            self._unseen = uuid.uuid4().hex
            self._may_differ = self._loaded is not None

    def may_change(self) -> None:
        """Call it before the change, and while the weights are mapped."""
        if self._loaded is None:
            self._loaded = self._current = self._hash_parameters()
        self._may_differ = True

    def refresh(self) -> None:
        """Brings `name` and `generation` up to date. Call it only while the weights are mapped."""
        if self._loaded is None and self._is_hashed and self._checkpoint is None:
            self._loaded = self._current = self._hash_parameters()
        elif self._may_differ:
            before, self._current = self._current, self._hash_parameters()
            self.generation += self._current != before
        elif self.name is not None:
            return
        self._may_differ = False
        if not self._is_hashed:
            return
        is_unchanged = self._checkpoint is not None and self._current == self._loaded
        name = self._checkpoint if is_unchanged else fingerprint(self._checkpoint, self._current)
        if name != self.name:
            self.name = name
            _log.info("kvferry: this server shares KV with those whose weights are %s", name)

    def _before_call(self) -> None:
        self.may_change()
        self._unseen = uuid.uuid4().hex

    def _hash_parameters(self) -> str:
        answers = self._engine.ask_workers(hash_parameters)
        if not answers:
            return uuid.uuid4().hex
        if not all(it.is_complete for it in answers) and self._unseen:
            _log.warning_once(
                "kvferry: some of this model's weights are not among its parameters, so a change to them "
                "cannot be seen. This server now shares KV with no other"
            )
            return self._unseen
        return fingerprint([it.digest for it in answers])


def hash_parameters(worker: Any) -> Parameters:
    """Runs in a worker, where an exception would end the engine."""
    try:
        draft = getattr(worker, "get_draft_model", lambda: None)()
        states = [model.state_dict() for model in (worker.get_model(), draft) if model is not None]
        # A CPU packs weights into objects of its own, and offloading by prefetch lets layers share buffers.
        is_complete = worker.vllm_config.offload_config.prefetch.offload_group_size == 0 and all(
            tensor.numel() for state in states for name, tensor in state.items() if name.endswith("weight")
        )
        return Parameters(_tensors.digest(states), is_complete)
    except Exception:
        _log.exception("kvferry: the weights cannot be hashed, so this server now shares KV with no other")
        return Parameters(uuid.uuid4().hex, True)
