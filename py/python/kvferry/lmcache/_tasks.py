"""Runs tasks in the background, and reports their ends as LMCache's controllers expect."""

import itertools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from lmcache.v1.platform import create_event_notifier

from kvferry._background import Background

T = TypeVar("T")


class Tasks(Generic[T]):
    """Tasks of one kind. A descriptor becomes readable whenever one has ended."""

    def __init__(self, background: Background, failed: Callable[[int, Exception], T]) -> None:
        """`failed` makes the result of a task that raised, from its number of keys."""
        self._background = background
        self._failed = failed
        self._notifier = create_event_notifier()
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._results: dict[int, T] = {}

    def fileno(self) -> int:
        return int(self._notifier.fileno())

    def submit(self, count: int, work: Coroutine[Any, Any, T]) -> int:
        with self._lock:
            task = next(self._ids)
        self._background.submit(self._run(task, count, work))
        return task

    def take(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        self._notifier.close()

    async def _run(self, task: int, count: int, work: Coroutine[Any, Any, T]) -> None:
        try:
            result = await work
        except Exception as error:
            # LMCache keeps a task's memory locked, and its request waiting, until it has a result.
            result = self._failed(count, error)
        with self._lock:
            self._results[task] = result
        self._notifier.notify()
