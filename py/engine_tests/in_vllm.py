"""Runs in vLLM's interpreter: the connector's rules for options that no CPU server can be started with."""

from types import SimpleNamespace

import torch
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import FullAttentionSpec

from kvferry import InvalidArgumentError
from kvferry.vllm._scheduler import _prompt
from kvferry.vllm._settings import Options, check_model


def verdict(settings=None, non_causal=False, **model):
    """The transport that is used, or why the server is refused."""
    model = {"enable_sleep_mode": False, "pooler_config": None} | model
    config = SimpleNamespace(
        model_config=SimpleNamespace(**model),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1),
        kv_transfer_config=SimpleNamespace(kv_role="kv_producer", kv_connector_extra_config=settings),
    )
    spec = FullAttentionSpec(
        block_size=16, num_kv_heads=1, head_size=64, dtype=torch.half, non_causal=non_causal
    )
    try:
        check_model(config, SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec=spec)]))
        return Options.of(config).store.transport
    except InvalidArgumentError as error:
        return str(error)


def handoff_prompt(adapter_path):
    rest = {"num_prompt_tokens": 1, "prompt_token_ids": [7], "mm_features": None, "cache_salt": None}
    return _prompt(SimpleNamespace(lora_request=LoRARequest("adapter", 1, adapter_path), **rest))
