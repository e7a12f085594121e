"""The connector's settings, and the models that it refuses."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_cache_interface import FullAttentionSpec, UniformTypeKVCacheSpecs

from kvferry._cache import Settings, require
from kvferry._errors import InvalidArgumentError


@dataclass(frozen=True)
class Options:
    store: Settings
    handoff_timeout: float
    prefills: bool
    saves: bool

    @classmethod
    def of(cls, config: Any) -> "Options":
        transfer = config.kv_transfer_config
        given = transfer.kv_connector_extra_config or {}
        store = Settings.parse(given, others=("handoff_timeout",))
        timeout = given.get("handoff_timeout", 60)
        require("handoff_timeout", timeout, "seconds above 0", int, float, positive=True)
        if not store.master and (store.lend or transfer.kv_role == "kv_both"):
            why = "to lend memory" if store.lend else "for the kv_role 'kv_both', which shares prefixes"
            raise InvalidArgumentError(f"kvferry needs the setting 'master' {why}")
        return cls(store, timeout, transfer.kv_role == "kv_producer", transfer.kv_role != "kv_consumer")


def check_model(config: Any, cache: Any) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise InvalidArgumentError("kvferry's connector does not support context parallelism")
    if len(cache.kv_cache_groups) > 1:
        raise InvalidArgumentError("kvferry's connector needs a model with one group of KV cache layers")
    for group in cache.kv_cache_groups:
        spec = group.kv_cache_spec
        for each in spec.kv_cache_specs.values() if isinstance(spec, UniformTypeKVCacheSpecs) else [spec]:
            # Other kinds drop or overwrite blocks while their request runs.
            if not isinstance(each, FullAttentionSpec):
                raise InvalidArgumentError(
                    f"kvferry's connector needs layers that keep every block, not {type(each).__name__}"
                )
