"""Mooncake's return codes for the store."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import kvferry
from kvferry import _native

T = TypeVar("T")

OK = 0
INTERNAL_ERROR = -1
NO_AVAILABLE_HANDLE = -200
INVALID_PARAMS = -600
OBJECT_NOT_FOUND = -704
OBJECT_HAS_LEASE = -706
RPC_FAIL = -900
RPC_TIMEOUT = -901

# A failed transfer is never -800: vLLM takes that to mean that I/O may still touch the buffer.
_CODES: dict[type[kvferry.Error], int] = {
    kvferry.InvalidArgumentError: INVALID_PARAMS,
    kvferry.ClosedError: INVALID_PARAMS,
    kvferry.AddressInUseError: INVALID_PARAMS,
    kvferry.NoSpaceError: NO_AVAILABLE_HANDLE,
    kvferry.NotFoundError: OBJECT_NOT_FOUND,
    kvferry.LeasedError: OBJECT_HAS_LEASE,
    kvferry.DeadlineError: RPC_TIMEOUT,
    kvferry.UnreachableError: RPC_FAIL,
    kvferry.ProtocolError: RPC_FAIL,
    kvferry.CancelledError: RPC_FAIL,
}


def report(error: kvferry.Error) -> int:
    """A code cannot carry the cause, so that is logged."""
    if not isinstance(error, kvferry.LeasedError):
        _native.warn(str(error))
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), INTERNAL_ERROR)


def for_each(count: int, call: Callable[[], Sequence[int | kvferry.Error | None]], none: int) -> list[int]:
    """The code of each of `count` keys. A result of None becomes `none`."""
    try:
        results = call()
    except kvferry.Error as error:
        return [report(error)] * count
    reported: dict[kvferry.Error, int] = {}

    def code(error: kvferry.Error) -> int:
        return reported.get(error) or reported.setdefault(error, report(error))

    return [
        none if result is None else +result if isinstance(result, int) else code(result) for result in results
    ]
