"""A KV connector for vLLM, which loads `KVFerryConnector` by name."""

from kvferry.vllm import _interface

# This comes before any import of vLLM's modules, so that a release which lacks one gets a plain refusal.
_interface.check_release()

from kvferry.vllm._connector import KVFerryConnector  # noqa: E402

_interface.check_hooks(KVFerryConnector)

__all__ = ["KVFerryConnector"]
