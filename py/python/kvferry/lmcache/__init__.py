"""Plug-ins for LMCache, and vLLM connectors that tell them whose KV a chunk is. Each is loaded by name."""

import importlib
from typing import Any

__all__ = ["KVFerryAdapter", "KVFerryL2Adapter", "KVFerryLMCacheConnector", "KVFerryLMCacheMPConnector"]

# Each is imported on demand, because LMCache's server need not have vLLM.
_MODULES = {
    "KVFerryAdapter": "_remote",
    "KVFerryL2Adapter": "_l2",
    "KVFerryLMCacheConnector": "_vllm_in_process",
    "KVFerryLMCacheMPConnector": "_vllm_multiprocess",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"{__name__} has no {name!r}; it has {', '.join(__all__)}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
