"""The connector's settings, and the models that it refuses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
        # Waking maps other pages at the cache's addresses, and a network card would keep to the old ones.
        if config.model_config.enable_sleep_mode:
            if store.transport == "rdma":
                raise InvalidArgumentError("kvferry cannot use RDMA together with vLLM's sleep mode")
            store = replace(store, transport="local" if store.transport == "auto" else store.transport)
        return cls(store, timeout, transfer.kv_role == "kv_producer", transfer.kv_role != "kv_consumer")


def check_model(config: Any, cache: Any) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise InvalidArgumentError("kvferry's connector does not support context parallelism")
    if len(cache.kv_cache_groups) > 1:
        raise InvalidArgumentError("kvferry's connector needs a model with one group of KV cache layers")
    model = config.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise InvalidArgumentError(
            "kvferry's connector loads prefixes, and this pooling needs every token computed"
        )
    for spec in layer_specs(cache):
        # Other kinds drop or overwrite blocks while their request runs.
        if not isinstance(spec, FullAttentionSpec):
            raise InvalidArgumentError(
                f"kvferry's connector needs layers that keep every block, not {type(spec).__name__}"
            )
        if spec.non_causal:
            raise InvalidArgumentError(
                "kvferry's connector needs causal attention, or a prefix depends on what follows"
            )


def layer_specs(cache: Any) -> Iterator[Any]:
    for group in cache.kv_cache_groups:
        spec = group.kv_cache_spec
        yield from spec.kv_cache_specs.values() if isinstance(spec, UniformTypeKVCacheSpecs) else [spec]
