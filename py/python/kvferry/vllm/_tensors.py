"""Hashes tensors where they lie, so that a GPU's weights never cross to the host."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

#: The words that one kernel takes. Its keys and its products each take 16 MiB of the device while it runs.
_CHUNK_WORDS = 1 << 20
_HOST = "cpu"


def digest(value: object) -> str:
    """Covers every byte of every tensor in nested lists, mappings and plain objects, and all other values.

    On the host that is SHA-256. On a device, each chunk of 32-bit words is multiplied by two vectors of
    random 64-bit keys and summed (multilinear hashing). Two chunks that differ then have the same pair of
    sums with a probability of at most 2^-64.
    """
    result = hashlib.sha256()
    sums: dict[Any, list[Any]] = {}
    keys_on = functools.cache(lambda device: _keys().to(device))
    with torch.inference_mode():
        for leaf in _leaves(value):
            if not isinstance(leaf, torch.Tensor):
                result.update(f"{leaf!r},".encode())
                continue
            result.update(f"{leaf.dtype}{tuple(leaf.shape)}{leaf.stride()},".encode())
            if leaf.device.type == _HOST:
                result.update(_words(leaf).numpy())
                continue
            keys = keys_on(leaf.device)
            chunks = _words(leaf).split(_CHUNK_WORDS)
            sums.setdefault(leaf.device, []).extend((keys[:, : len(it)] * it).sum(1) for it in chunks)
        for of_device in sums.values():
            result.update(repr(torch.stack(of_device).tolist()).encode())
    return result.hexdigest()[:24]


@functools.cache
def _keys() -> Any:
    data = bytearray(hashlib.shake_128(b"kvferry").digest(2 * 8 * _CHUNK_WORDS))
    return torch.frombuffer(data, dtype=torch.int64).view(2, _CHUNK_WORDS)


def _words(tensor: Any) -> Any:
    # In the order of memory, so that a transposed weight is not copied.
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    flat = tensor.detach().as_subclass(torch.Tensor).permute(axes).contiguous().view(-1)
    data = flat.as_strided((len(flat),), (1,)).view(torch.uint8)
    return data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)


def _leaves(value: Any) -> Iterator[object]:
    parts: Iterable[object]
    if is_traceable_wrapper_subclass(value):
        # A quantized tensor of TorchAO's keeps its bytes in inner tensors.
        parts = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        parts = [len(value), *value]
    elif isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        yield value
        return
    else:
        parts = [vars(value)]
    for part in parts:
        yield from _leaves(part)
