"""From the native layer's result for each key to what callers get."""

import time
from collections.abc import Collection, Sequence
from typing import TypeVar, cast

from kvferry._errors import BufferTooSmallError, Error, NotFoundError
from kvferry._native import Client, Location
from kvferry._steps import Steps, step
from kvferry._types import Intent, Key

T = TypeVar("T")


def checked(results: Sequence[T | Error]) -> list[T]:
    """Raises the first key's failure, with every key's result attached."""
    for result in results:
        if isinstance(result, Error):
            # A local name for it would make a cycle with its traceback, which holds the caller's buffers.
            raise _with_results(result, results)
    return cast("list[T]", results)


def _with_results(first: Error, results: Sequence[object]) -> Error:
    error = type(first)(*first.args)
    error.results = results
    return error


def present(key: Key, result: T | None) -> T:
    if result is None:
        raise NotFoundError(f"no value has the key {key!r}")
    return result


def fetch(
    client: Client, keys: Collection[Key], intent: Intent, timeout: float
) -> Steps[list[bytes | Error | None]]:
    """Gets values as `bytes`, whose sizes have to be looked up first."""
    deadline = time.monotonic() + timeout
    locations = yield from step(client.locate(keys, intent), timeout)
    # The keys may be a dict's view, which has no indexes.
    keys = list(keys)
    values: list[bytes | Error | None] = [None] * len(keys)
    indexes: Sequence[int] = range(len(keys))
    while True:
        found = {}
        for index, location in zip(indexes, locations, strict=True):
            if isinstance(location, Location):
                found[index] = location
            else:
                values[index] = location
        if not found:
            return values
        fetched = yield from step(
            client.fetch([keys[n] for n in found], list(found.values())), _left(deadline)
        )
        for index, value in zip(found, fetched, strict=True):
            values[index] = value
        # These were replaced by larger values after their lookup.
        indexes = [index for index in found if isinstance(values[index], BufferTooSmallError)]
        if not indexes:
            return values
        locations = yield from step(client.locate([keys[n] for n in indexes], intent), _left(deadline))


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())
