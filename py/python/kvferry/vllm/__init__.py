"""A KV connector for vLLM, which loads `KVFerryConnector` by name."""

from kvferry.vllm._connector import KVFerryConnector

__all__ = ["KVFerryConnector"]
