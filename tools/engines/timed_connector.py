"""kvferry's connector, printing how long each part of its start holds up vLLM. For `make bench-startup`."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def _timed(part: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{part} took {time.perf_counter() - began:.6f} s", flush=True)


with _timed("importing the connector"):
    from kvferry.vllm import KVFerryConnector


class TimedConnector(KVFerryConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        with _timed("starting the connector"):
            super().__init__(vllm_config, role, kv_cache_config)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        with _timed("starting the connector"):
            super().register_kv_caches(kv_caches)
