"""Finds the objects of vLLM's that are building the connector, since vLLM passes it none of them."""

import inspect
from collections.abc import Iterator
from typing import Any


def enclosing(kind: type) -> Iterator[Any]:
    """The objects of this class that have a method among the callers, the nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), kind):
            yield found
        frame = frame.f_back
