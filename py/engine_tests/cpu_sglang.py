"""Runs SGLang's whole server on a CPU. Its hierarchical cache pins memory and copies pages with CUDA.

Those three calls are replaced here. SGLang's processes are spawned, and so each runs this file's top level.
"""

import os
import runpy
import sys

from sglang.srt.mem_cache.pool_host import common, mha


def pages(indices, page_size):
    return (indices[::page_size] // page_size).long()


def to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // 2
    for number, device in enumerate(src_ptrs):
        rows = device[src_indices].unflatten(0, (-1, page_size))
        dst_ptrs[number // layers][pages(dst_indices, page_size), number % layers] = rows


def to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[pages(src_indices, page_size), layer_id].flatten(0, 1)


common._cuda_host_register = lambda *_: None
mha.transfer_kv_all_layer_direct_lf_pf = to_host
mha.transfer_kv_per_layer_direct_pf_lf = to_device

if __name__ == "__main__":
    # SGLang compiles its hash function once, with ninja and OpenSSL, which vLLM's environment has.
    os.environ["PATH"] += f":{sys.base_prefix}/bin"
    os.environ["CPATH"] = f"{sys.base_prefix}/include"
    os.environ["LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
    os.environ["TORCH_EXTENSIONS_DIR"] = f"{sys.prefix}/extensions"
    runpy.run_module("sglang.launch_server", run_name="__main__")
