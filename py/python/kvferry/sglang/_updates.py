"""Follows a running server's weight updates. SGLang does not tell a backend, so its methods are wrapped."""

import functools
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvferry.sglang import _launch
from kvferry.sglang._files import Digests, checkpoint, unknown

#: Every change of the weights begins with one of these methods of `WeightUpdater`.
_WRITERS = (
    "begin_weight_update",
    "load_weights_from_distributed",
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)


class Updates:
    def __init__(self) -> None:
        #: Every update so far. A checkpoint may lack tensors, so the earlier ones still count after it.
        self.digests: Digests = ()
        for name in _WRITERS:
            _wrap(WeightUpdater, name, self._write)
        _wrap(SchedulerWeightUpdaterManager, "update_weights_from_disk", self._update_from_disk)

    def _write(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.digests = unknown(
            "the weights were updated in the running server, other than from disk with a flush of the cache"
        )
        return call(*args, **kwargs)

    def _update_from_disk(self, call: Callable[..., Any], manager: Any, request: Any) -> Any:
        earlier, start = self.digests, time.time()
        answer = call(manager, request)
        # Without the flush, new pages would be computed from pages of the old weights.
        if answer.success and request.flush_cache:
            given = _launch.arguments()
            load_format = request.load_format or given["load_format"]
            self.digests = earlier + checkpoint(
                request.model_path, start, load_format=load_format, revision=given["revision"]
            )
        return answer


@functools.cache
def updates() -> Updates:
    """The one for this process, which goes on following while no backend is attached."""
    return Updates()


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)
