"""A namespace says whose KV a chunk is: the weights, the configuration, the adapter and the cache salt.

LMCache's keys have only the model's path. So vLLM's scheduler gives each request a namespace, which travels
in LMCache's key, as a tag in in-process mode and as the cache salt in multiprocess mode.
"""

import logging
from collections.abc import Mapping

from kvferry._cache import fingerprint, require

#: The request option that LMCache's in-process mode copies into its keys.
TAG = "lmcache.tag.kvferry"

_SHARED = "kvferry-shared-"
_PRIVATE = "kvferry-private-"


def shared(*facts: object) -> str:
    return _SHARED + fingerprint(*facts)


def private(*facts: object) -> str:
    """A namespace whose chunks stay in LMCache's own tiers, and never reach the store."""
    return _PRIVATE + fingerprint(*facts)


class Prefixes:
    """Decides which chunks the store may have, and under which prefix."""

    def __init__(self, settings: Mapping[str, object], connector: str, log: logging.Logger) -> None:
        """`connector` is the vLLM connector that gives namespaces in this mode."""
        wanted = "an object that maps LMCache's name for each model to text"
        ids = settings.get("weights_ids", {})
        require("weights_ids", ids, wanted, dict)
        assert isinstance(ids, dict)
        for weights_id in ids.values():
            require("weights_ids", weights_id, wanted, str)
        self._weights_ids = ids
        self._connector = connector
        self._log = log
        self._refused: set[str] = set()

    def of(self, model: str, label: str) -> str | None:
        """`label` is the tag or salt of a chunk's key. None means that the chunk stays out of the store."""
        if label.startswith(_SHARED):
            return label
        if label.startswith(_PRIVATE):
            return None
        if model in self._weights_ids:
            return "named-" + fingerprint(self._weights_ids[model], label)
        if model not in self._refused:
            self._refused.add(model)
            self._log.warning(
                "kvferry: the store is not used for %s, because LMCache's keys do not tell its weights and "
                'adapters apart. Start vLLM with "kv_connector": "%s" and "kv_connector_module_path": '
                "\"kvferry.lmcache\". For another engine, name the weights with the setting 'weights_ids'.",
                model,
                self._connector,
            )
        return None
