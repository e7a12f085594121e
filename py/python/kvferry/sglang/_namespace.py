"""The prefix of a server's keys, which names its present weights and its configuration."""

import concurrent.futures
import functools
import logging
import time

from kvferry._cache import fingerprint
from kvferry.sglang import _launch
from kvferry.sglang._files import Digests, known
from kvferry.sglang._updates import updates

_log = logging.getLogger(__package__)

#: How long saves wait for a digest, in all. SGLang does not save a page twice, and the first pages are
#: often a system prompt that every later hit needs. It gives its storage threads 60 s to stop.
_PATIENCE_SECONDS = 30.0


class Namespace:
    def __init__(self, tag: object, weights_id: str | None) -> None:
        self._settings = (_launch.configuration(), None if tag is None else str(tag))
        self._at_launch = _launch.weights() if weights_id is None else known(f"named {weights_id}")
        self._updates = updates()
        self._deadlines: dict[Digests, float] = {}

    def prefix(self, *, wait: bool = False) -> str | None:
        """None while the weights are being hashed, and when they cannot be identified."""
        digests = self._at_launch + self._updates.digests
        if wait and not all(digest.done() for digest in digests):
            deadline = self._deadlines.setdefault(digests, time.monotonic() + _PATIENCE_SECONDS)
            concurrent.futures.wait(digests, deadline - time.monotonic(), concurrent.futures.FIRST_EXCEPTION)
        done = [digest for digest in digests if digest.done()]
        for digest in done:
            if error := digest.exception():
                _explain(str(error), at_launch=digest in self._at_launch)
                return None
        if len(done) < len(digests):
            return None
        return f"sglang/{fingerprint(self._settings, [digest.result() for digest in digests])}/"


@functools.cache
def _explain(cause: str, *, at_launch: bool) -> None:
    remedy = (
        "name them with the setting 'weights_id'" if at_launch else "restart the server on the new weights"
    )
    _log.warning(
        "kvferry: the store is not used, because the weights cannot be identified: %s. To use it, %s.",
        cause,
        remedy,
    )
