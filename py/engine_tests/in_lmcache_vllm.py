"""Runs in LMCache's interpreter: a whole vLLM engine with one of LMCache's connectors."""

import os
import threading
import types

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401
from lmcache.inprocess.v1 import gpu_connector
from PIL import Image
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

state = types.SimpleNamespace()


class HostCopies(gpu_connector.GPUConnectorInterface):
    """Stands in for the CUDA kernels with which in-process LMCache copies between blocks and chunks."""

    def __init__(self, config, metadata, *_, **__):
        self.get_shape = lambda tokens: metadata.get_shapes(tokens)[0]

    def _copy(self, chunks, starts, ends, kvcaches, slot_mapping, save, **_):
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            slots = slot_mapping[start:end]
            for layer, blocks in enumerate(kvcaches):
                # A layer's axes are the block, the head, the token, and K and V together.
                block, size = slots // blocks.shape[2], blocks.shape[2]
                rows = chunk.tensor.view(len(kvcaches), len(slots), blocks.shape[1], -1)[layer]
                if save:
                    rows.copy_(blocks[block, :, slots % size])
                else:
                    blocks[block, :, slots % size] = rows

    def batched_from_gpu(self, chunks, starts, ends, **more):
        self._copy(chunks, starts, ends, save=True, **more)

    def batched_to_gpu(self, chunks, starts, ends, **more):
        self._copy(chunks, starts, ends, save=False, **more)

    to_gpu = from_gpu = get_shape = None


gpu_connector.CreateGPUConnector = HostCopies


class Extension:
    """Naming this class makes a worker import this module."""


def start(model, transfer, env, **options):
    os.environ.update(env)
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 1024, "max_num_seqs": 2}
    state.llm = LLM(
        str(model),
        kv_transfer_config=KVTransferConfig(kv_role="kv_both", **transfer),
        worker_extension_cls="in_lmcache_vllm.Extension",
        served_model_name="model",
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=16 << 20,
        **defaults | options,
    )
    # Until the weights have been hashed, a miss would prove nothing.
    for thread in threading.enumerate():
        if thread.name == "kvferry-digest":
            thread.join()


def ask(prompt, adapter=None, colour=None, embedded=False, **request):
    """The tokens that were not computed, and the answer's tokens and log probabilities."""
    if embedded:
        width = state.llm.model_config.get_hidden_size()
        request["prompt_embeds"] = torch.outer(torch.tensor(prompt), torch.arange(width)).sin()
    else:
        request["prompt_token_ids"] = prompt
    if colour:
        request["multi_modal_data"] = {"image": Image.new("RGB", (32, 32), colour)}
    sampling = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
    lora = adapter and LoRARequest(*adapter)
    (output,) = state.llm.generate(request, sampling, lora_request=lora, use_tqdm=False)
    entries = [(token, it.logprob) for step in output.outputs[0].logprobs for token, it in step.items()]
    return output.num_cached_tokens, [number for entry in entries for number in entry]


def reload_weights_during(prompt):
    """Reads the model's files again when a part of this prompt has been computed."""
    engine = state.llm.llm_engine
    engine.add_request("interrupted", {"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))
    *_, request = engine.engine_core.engine_core.scheduler.requests.values()
    while not request.num_computed_tokens:
        engine.step()
    state.llm.collective_rpc("reload_weights")
    computed_before = request.num_computed_tokens
    while engine.has_unfinished_requests():
        engine.step()
    return computed_before
