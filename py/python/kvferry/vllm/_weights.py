"""The name under which a server's weights share KV, kept true while the server runs.

Weights that came from files are named by the digest of those files, which is the same for any parallel
layout. Once they may have been changed, the workers hash the parameters on their devices. If those differ
from what was loaded, or there were no files, the parameters' digest is part of the name.
"""

import uuid
from collections.abc import Collection

from vllm.logger import init_logger

from kvferry._cache import fingerprint
from kvferry.vllm._engine_core import Engine
from kvferry.vllm._parameters import hash_parameters

_log = init_logger("vllm.kvferry")

#: The workers' methods that are known to leave the weights alone. Some are called for each readiness probe.
_READ_ONLY_CALLS = frozenset(
    """compute_weight_checksums flush_aux_output get_model_inspection has_incomplete_weight_update
    init_weight_transfer_engine notify_kv_cache_ready release_late_interaction_query_cache
    shutdown_weight_transfer_engine synchronize_device update_max_model_len""".split()  # noqa: SIM905
)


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
        self._sleep_discards = False
        engine.before("collective_rpc", self._before_call)
        engine.before("sleep", self._before_sleep)
        engine.before("wake_up", self._before_waking)
        if engine.shares_model:
            engine.before("reset_prefix_cache", lambda *_, **__: self.may_change())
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
        self._hash_as_loaded()
        self._may_differ = True

    def refresh(self) -> None:
        """Brings `name` and `generation` up to date. Call it only while the weights are mapped."""
        if self._loaded is None and self._is_hashed and self._checkpoint is None:
            self._hash_as_loaded()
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

    def _before_call(self, method: object, *_: object, **__: object) -> None:
        if not (isinstance(method, str) and method in _READ_ONLY_CALLS):
            self._may_be_rewritten()

    def _before_sleep(self, level: int = 1, *_: object, **__: object) -> None:
        # A call could come while the weights are unmapped.
        self._hash_as_loaded()
        self._sleep_discards |= level >= 2

    def _before_waking(self, *_: object, **__: object) -> None:
        if self._sleep_discards:
            self._may_be_rewritten()
        self._sleep_discards = False

    def _may_be_rewritten(self) -> None:
        self.may_change()
        self._unseen = uuid.uuid4().hex

    def _hash_as_loaded(self) -> None:
        if self._loaded is None:
            self._loaded = self._current = self._hash_parameters()

    def _hash_parameters(self) -> str:
        answers = self._engine.ask_workers(hash_parameters)
        if not answers:
            return uuid.uuid4().hex
        if not all(it.is_complete for it in answers) and self._unseen:
            _log.warning_once(
                "kvferry: this server shares KV with no other, since its workers cannot hash all of the "
                "weights in memory. Start it on files of these weights, or set 'weights_id'"
            )
            return self._unseen
        return fingerprint([it.digest for it in answers])
