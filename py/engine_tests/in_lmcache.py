"""Runs in LMCache's interpreter: its real remote backend, with a connector that its own loader has found."""

import asyncio
import importlib.util
import threading
import types
from pathlib import Path

import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.remote_backend import RemoteBackend
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat

EXAMPLE = Path(__file__).parents[1] / "examples/lmcache.yaml"
CHUNK, HEADS, WIDTH = 256, 2, 64
state = types.SimpleNamespace(remote=None)
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()


def has_mooncake():
    return importlib.util.find_spec("mooncake") is not None


def start(options, layers=4):
    if state.remote is not None:
        state.remote.close()
    if "remote_url" in options:
        config = LMCacheEngineConfig.from_defaults(chunk_size=CHUNK, local_cpu=False, **options)
    else:
        config = LMCacheEngineConfig.from_file(str(EXAMPLE))
        config.extra_config |= options["extra_config"]
    config.max_local_cpu_size, config.blocking_timeout_secs = 0.05, 60
    ranks = {"world_size": 1, "local_world_size": 1, "worker_id": 0, "local_worker_id": 0}
    shape = (layers, 2, CHUNK, HEADS, WIDTH)
    metadata = LMCacheMetadata(model_name="model", kv_dtype=torch.bfloat16, kv_shape=shape, **ranks)
    state.layers, state.local = layers, LocalCPUBackend(config, metadata, "cpu")
    plugin = (config.remote_storage_plugins or [None])[0]
    state.remote = RemoteBackend(config, metadata, loop, state.local, "cpu", plugin_name=plugin)
    return state.remote.connection and type(state.remote.connection.getWrappedConnector()).__module__


def keys(numbers):
    return [CacheEngineKey("model", 1, 0, number, torch.bfloat16) for number in numbers]


def contents(chunk):
    if chunk is None:
        return None
    described = tuple(chunk.get_shape()), bytes(chunk.byte_array)
    chunk.ref_count_down()
    return described


def save(lengths):
    """Stores random chunks of these lengths in tokens, by their numbers, and returns their contents."""
    shapes = [torch.Size([2, state.layers, length, HEADS * WIDTH]) for length in lengths.values()]
    chunks = [state.local.allocate(shape, torch.bfloat16, MemoryFormat.KV_2LTD) for shape in shapes]
    for chunk in chunks:
        chunk.tensor.view(torch.uint8).random_(1, 256)
    done = threading.Event()
    state.remote.batched_submit_put_task(keys(lengths), chunks, on_complete_callback=lambda _: done.set())
    assert done.wait(60)
    return [contents(chunk) for chunk in chunks]


def load(numbers):
    return [contents(chunk) for chunk in state.remote.batched_get_blocking(keys(numbers))]


def prefetch(numbers):
    fetching = state.remote.batched_get_non_blocking("lookup", keys(numbers))
    return [contents(chunk) for chunk in asyncio.run_coroutine_threadsafe(fetching, loop).result()]


def exists(numbers):
    return state.remote.batched_contains(keys(numbers))


def remove(number):
    return state.remote.remove(keys([number])[0])


def ping():
    return asyncio.run_coroutine_threadsafe(state.remote.connection.ping(), loop).result()


def chunks_in_use():
    return state.local.memory_allocator.pin_allocator.num_active_allocations
