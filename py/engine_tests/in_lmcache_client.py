"""Runs in LMCache's interpreter: the two clients through which vLLM uses LMCache's multiprocess server."""

import types
import uuid

import torch
import zmq
from lmcache.integration.vllm.vllm_multi_process_adapter import (
    LMCacheMPSchedulerAdapter,
    LMCacheMPWorkerAdapter,
    LoadStoreOp,
    ParallelStrategy,
)
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from cpu_lab import LOOPBACK, wait_until

BLOCK, BLOCKS, HEADS, WIDTH = 16, 64, 2, 64
state = types.SimpleNamespace()


def connect(port, model="model", dtype="bfloat16"):
    url, ranks = f"tcp://{LOOPBACK}:{port}", ParallelStrategy(False, 1, 0, 1, 1, 1)
    state.scheduler = LMCacheMPSchedulerAdapter([url], zmq.Context.instance(), model, BLOCK, ranks)
    state.worker = LMCacheMPWorkerAdapter(url, zmq.Context.instance(), model, BLOCK, ranks)
    shape = (2, BLOCKS, HEADS, BLOCK, WIDTH)
    state.layers = {f"layer.{n}": torch.zeros(shape, dtype=getattr(torch, dtype)) for n in range(4)}
    state.worker.register_kv_caches(state.layers, layout_hints={"kv_layout": "HND"})


def _operation(tokens, first):
    blocks = list(range(first, first + len(tokens) // BLOCK))
    return LoadStoreOp(pack_token_ids(tokens), [blocks], 0, len(tokens))


def _contents(operation):
    pieces = [layer[:, operation.flat_block_ids] for layer in state.layers.values()]
    return torch.stack(pieces).view(torch.uint8).numpy().tobytes()


def store(tokens, salt=""):
    """Stores random blocks for these tokens, and returns their bytes. Each number is exact in fp8."""
    for layer in state.layers.values():
        layer.random_(1, 16)
    request, operation = uuid.uuid4().hex, _operation(tokens, 1)
    state.worker.submit_store_request(request, operation, None, salt)
    assert state.worker.store_futures.pop(request).result(60)
    return _contents(operation)


def retrieve(tokens, salt=""):
    """The bytes of the longest prefix that the server has, which are loaded into other blocks."""
    request = uuid.uuid4().hex
    state.scheduler.maybe_submit_lookup_request(request, pack_token_ids(tokens), salt)
    wait_until(lambda: state.scheduler.check_lookup_result(request) is not None, "a lookup", 60)
    if not (found := state.scheduler.check_lookup_result(request)):
        return b""
    for layer in state.layers.values():
        layer.zero_()
    operation = _operation(tokens[:found], 7)
    state.worker.submit_retrieve_request(request, operation, None, salt)
    assert state.worker.retrieve_futures.pop(request)[0].result(60)
    return _contents(operation)
