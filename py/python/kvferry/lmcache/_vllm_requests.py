"""Gives each of vLLM's requests its namespace. It runs in the scheduler's process."""

import functools
import uuid
from concurrent.futures import Future

from lmcache.logging import init_logger
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvferry.lmcache._namespace import private, shared
from kvferry.vllm._engine_core import Engine
from kvferry.vllm._identity import checkpoint_in_background, config_digest
from kvferry.vllm._prompt import names_media_by_counter
from kvferry.vllm._weights import Weights

_log = init_logger("kvferry.lmcache")


class Namespaces:
    """Make it while vLLM's engine is starting."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._server = uuid.uuid4()
        self._engine = Engine(config, is_saving=lambda: False)
        self._weights = Weights(self._engine)
        self._hashing: Future[str] | None = checkpoint_in_background(config)

    def generation(self) -> int:
        """Rises with each change of the weights, which outdates every namespace that was given before."""
        if self._hashing is not None and self._hashing.done():
            hashing, self._hashing = self._hashing, None
            if error := hashing.exception():
                _log.info("kvferry: the weights are named by the parameters in memory, since %s", error)
            self._weights.loaded_from([None if error else hashing.result()])
        if not self._engine.is_asleep:
            self._weights.refresh()
        return self._weights.generation

    def leave_idle(self) -> None:
        """Call it for a request that finds no other, since a program that holds the model ran meanwhile."""
        if self._engine.shares_model and not self._engine.is_asleep:
            self._weights.may_change()

    def of(self, request: Request) -> str:
        generation, adapter = self.generation(), request.lora_request
        if request.prompt_embeds is not None:
            _explain("prompts with prompt_embeds, which LMCache does not hash")
            return unique()
        if self._is_shared(request):
            return shared(self._weights.name, self._settings, request.cache_salt)
        if adapter is not None and adapter.load_inplace:
            return unique()
        lora = adapter and (adapter.lora_int_id, adapter.lora_name, adapter.lora_path)
        return private(self._server, generation, lora, request.cache_salt)

    def _is_shared(self, request: Request) -> bool:
        if self._weights.generation:
            # LMCache also saves blocks from vLLM's prefix cache, which may be older than the change.
            _explain("any request, because the weights have changed. Restart the server on the new ones")
        elif self._config.parallel_config.distributed_executor_backend == "external_launcher":
            _explain("any request, because with external_launcher the program can change the weights unseen")
        elif request.lora_request is not None:
            _explain("requests with a LoRA adapter. To share their KV, use KVFerryConnector of kvferry.vllm")
        elif request.mm_features and names_media_by_counter(self._config):
            _explain("media, which vLLM names by a counter. Set --mm-processor-cache-gb above 0")
        else:
            return self._weights.name is not None
        return False

    @functools.cached_property
    def _settings(self) -> tuple[object, ...]:
        """Read at the first request, because vLLM settles some of them after it has made a connector."""
        parallel = self._config.parallel_config
        # LMCache's keys have only the product of the parallel sizes.
        sizes = (parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        context = (parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)
        return (config_digest(self._config), sizes, context, self._config.device_config.device_type)


def unique() -> str:
    """A namespace that no other request has."""
    return private(uuid.uuid4())


@functools.cache
def _explain(what: str) -> None:
    _log.warning("kvferry: the store is not used for %s.", what)
