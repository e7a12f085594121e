"""Tags the requests of LMCache's in-process vLLM connectors with their namespaces.

vLLM's and LMCache's connectors are both thin callers of `LMCacheConnectorV1Impl`, so its methods are wrapped.
"""

import copy
import functools
from typing import Any

from lmcache.integration.vllm.lmcache_connector_v1 import LMCacheConnectorV1Dynamic, LMCacheConnectorV1Impl
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.request import Request

from kvferry.lmcache._namespace import TAG
from kvferry.lmcache._vllm_requests import Namespaces, unique

#: By the engine's `instance_id`.
_engines: dict[str, Namespaces] = {}


class KVFerryLMCacheConnector(LMCacheConnectorV1Dynamic):  # type: ignore[misc]
    """Loads the tagging in the scheduler's process. LMCache loads its plug-ins only in the workers'."""

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            _tag_requests(vllm_config)


def tag_requests_of_local_scheduler() -> None:
    """Called as a worker starts. A single worker shares its scheduler's process, so any connector will do."""
    config = get_current_vllm_config_or_none()
    if config is not None and config.parallel_config.distributed_executor_backend == "uni":
        _tag_requests(config)


def _tag_requests(config: VllmConfig) -> None:
    _wrap_methods()
    if config.instance_id not in _engines:
        _engines[config.instance_id] = Namespaces(config)


@functools.cache
def _wrap_methods() -> None:
    look_up = LMCacheConnectorV1Impl.get_num_new_matched_tokens
    build = LMCacheConnectorV1Impl.build_connector_meta

    def get_num_new_matched_tokens(connector: Any, request: Request, num_computed_tokens: int) -> Any:
        if namespaces := _engines.get(connector._vllm_config.instance_id):
            if not connector._unfinished_requests and not hasattr(request, "kvferry_generation"):
                namespaces.leave_idle()
            _retire_outdated(connector, namespaces.generation())
            _tag(connector, request, namespaces)
        return look_up(connector, request, num_computed_tokens)

    def build_connector_meta(connector: Any, scheduler_output: Any) -> Any:
        namespaces = _engines.get(connector._vllm_config.instance_id)
        if namespaces and scheduler_output.num_scheduled_tokens:
            _retire_outdated(connector, namespaces.generation())
        return build(connector, scheduler_output)

    LMCacheConnectorV1Impl.get_num_new_matched_tokens = get_num_new_matched_tokens
    LMCacheConnectorV1Impl.build_connector_meta = build_connector_meta


def _tag(connector: Any, request: Request, namespaces: Namespaces) -> None:
    """A request keeps its tag while the weights stay, so that it loads what its lookup found."""
    tagged_in = getattr(request, "kvferry_generation", None)
    if request.sampling_params is None or tagged_in == namespaces.generation():
        return
    request.kvferry_generation = namespaces.generation()
    if tagged_in is not None and connector.lookup_client is not None:
        connector.lookup_client.clear_lookup_status(request.request_id)
    # Requests can share their parameters, so these are copied.
    params = request.sampling_params = copy.copy(request.sampling_params)
    extra = params.extra_args or {}
    tag = {TAG: namespaces.of(request) if tagged_in is None else unique()}
    params.extra_args = {**extra, "kv_transfer_params": {**(extra.get("kv_transfer_params") or {}), **tag}}


def _retire_outdated(connector: Any, generation: int) -> None:
    """A request that runs across a change of weights has KV of both, which no other request may find."""
    if getattr(connector, "kvferry_generation", 0) != generation:
        connector.kvferry_generation = generation
        for tracker in connector._request_trackers.values():
            tracker.request_configs = {**(tracker.request_configs or {}), TAG: unique()}
