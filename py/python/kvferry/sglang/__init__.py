"""A storage backend for SGLang's hierarchical cache. SGLang loads `KVFerryStorage` by name."""

from kvferry.sglang._storage import KVFerryStorage

__all__ = ["KVFerryStorage"]
