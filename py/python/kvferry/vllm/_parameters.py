"""Hashes the weights that a worker holds in memory. This runs in the worker."""

import functools
import uuid
from typing import Any, NamedTuple

from vllm.logger import init_logger

from kvferry.vllm import _tensors
from kvferry.vllm._identity import draft_of

_log = init_logger("vllm.kvferry")

#: Buffers that every pass of an fp8 vision encoder rewrites.
_RUNNING_STATE = ("_fp8_q_scale", "_fp8_k_scale", "_fp8_v_scale")
_EXPERTS = ("w13_weight", "w2_weight")


class Parameters(NamedTuple):
    digest: str
    #: False if some of the model's weights are out of this worker's sight, so the digest could miss a change.
    is_complete: bool


def hash_parameters(worker: Any) -> Parameters:
    """It raises nothing, since that would end the engine."""
    try:
        config, models = worker.vllm_config, [worker.get_model()]
        if draft_of(config) is not None and (draft := worker.get_draft_model()) is not None:
            models.append(draft)
        states = [
            {name: it for name, it in model.state_dict().items() if not name.endswith(_RUNNING_STATE)}
            for model in models
        ]
        if _sees_all(config, models):
            return Parameters(_tensors.digest(states), True)
        return Parameters(_tensors.digest([states, _last_load(models[0])]), False)
    except Exception:
        _log.exception("kvferry: the weights cannot be hashed, so this server now shares KV with no other")
        return Parameters(uuid.uuid4().hex, True)


def _sees_all(config: Any, models: list[Any]) -> bool:
    parallel = config.parallel_config
    # Other engines hold some of the experts. They hash at other steps, so asking them could deadlock.
    if parallel.data_parallel_size > 1 and parallel.is_moe_model:
        return False
    # Offloading by prefetch lets several layers' parameters point at one buffer.
    if config.offload_config.prefetch.offload_group_size:
        return False
    return not any(_hides_weights(module) for model in models for module in model.modules())


def _hides_weights(module: Any) -> bool:
    """Some kernels move weights into objects of their own, and leave an empty parameter or none."""
    parameters = module._parameters
    if any(name in vars(module) or parameters.get(name, ...) is None for name in _EXPERTS):
        return True
    weights = [it for name, it in parameters.items() if name.endswith("weight") and it is not None]
    return any(hasattr(it, "partitions") or not it.numel() for it in weights)


def _last_load(model: Any) -> str:
    """Changes with each later call of `load_weights`, by which a program reaches the hidden weights."""
    if not hasattr(model, "kvferry_last_load"):
        model.kvferry_last_load, load_weights = "", model.load_weights

        @functools.wraps(load_weights)
        def noted(*args: Any, **kwargs: Any) -> Any:
            model.kvferry_last_load = uuid.uuid4().hex
            return load_weights(*args, **kwargs)

        model.load_weights = noted
    return str(model.kvferry_last_load)
