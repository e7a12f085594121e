"""LMCache's vLLM connector for multiprocess mode, with a namespace as each request's cache salt.

The salt is part of the key in the server's L1 too. Were it not, a server could take another's KV from L1, and
save what it computes from that under its own namespace.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.lmcache_mp_connector import LMCacheMPConnector
from vllm.v1.request import Request

from kvferry.lmcache._vllm_requests import Namespaces


class KVFerryLMCacheMPConnector(LMCacheMPConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._namespaces = Namespaces(vllm_config)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> Any:
        if self._is_outdated(self._get_or_create_request_tracker(request)):
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        if scheduler_output.num_scheduled_tokens and self._namespaces.generation():
            for tracker in filter(self._is_outdated, self.request_trackers.values()):
                tracker.max_offload_tokens = 0
        return super().build_connector_meta(scheduler_output)

    def _get_or_create_request_tracker(self, request: Request) -> Any:
        tracker = super()._get_or_create_request_tracker(request)
        if not hasattr(tracker, "kvferry_generation"):
            if len(self.request_trackers) == 1:
                self._namespaces.leave_idle()
            tracker.kvferry_generation = self._namespaces.generation()
            tracker.cache_salt = self._namespaces.of(request)
        return tracker

    def _is_outdated(self, tracker: Any) -> bool:
        """Such a request keeps its salt, which its locks in the server have, and neither loads nor saves."""
        return bool(tracker.kvferry_generation != self._namespaces.generation())
