from collections.abc import Sequence


class Error(Exception):
    """The base of kvferry's exceptions, and itself a failure of the operating system."""

    __module__ = "kvferry"

    #: When only some keys of a batch failed: each key's result or exception, in order.
    results: Sequence[object] = ()

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "kvferry"

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class InvalidArgumentError(Error, ValueError):
    """The call can never work as written."""


class OutOfRangeError(InvalidArgumentError):
    """A range lies outside the peer's registered memory, or outside the value."""


class OverlapError(InvalidArgumentError):
    """The memory overlaps a region that is already registered."""


class BufferTooSmallError(InvalidArgumentError):
    """The value is larger than the buffers given for it."""


class NotFoundError(Error, KeyError):
    """There is no such key or region."""


class NoSpaceError(Error):
    """Nothing that may be evicted would make room for the value."""


class LeasedError(Error):
    """A reader has a lease on the key."""


class DeadlineError(Error, TimeoutError):
    """The call's timeout has passed. Its buffers are yours again."""


class CancelledError(Error):
    """The transfer was cancelled. Its buffers are yours again."""


class UnreachableError(Error, ConnectionError):
    """The peer is down, cut off, not serving, or restarted during the call."""


class ProtocolError(Error):
    """Something other than the expected kvferry endpoint is at that address."""


class AuthenticationError(Error, PermissionError):
    """One end lacks the cluster token, or the two have different ones."""


class AddressInUseError(Error, OSError):
    """The port is taken."""


class ClosedError(Error):
    """The object was closed, or belongs to the parent of this forked process."""
