"""The buffers that a store has been told of."""

import bisect
import threading

from kvferry import InvalidArgumentError, _native


class RegisteredBuffers:
    """TCP needs no registration, so this only keeps Mooncake's rules."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        #: The start and end of each buffer, in order.
        self._spans: list[tuple[int, int]] = []

    def add(self, start: int, size: int) -> None:
        if not 0 < start < start + size < 1 << 64:
            raise InvalidArgumentError(f"cannot register {size} bytes at {start:#x}: that is no buffer")
        with self._lock:
            at = bisect.bisect_left(self._spans, (start + size, 0))
            if at > 0 and self._spans[at - 1][1] > start:
                raise InvalidArgumentError(
                    f"cannot register {size} bytes at {start:#x}: they overlap a buffer"
                )
            self._spans.insert(at, (start, start + size))

    def remove(self, start: int) -> None:
        with self._lock:
            at = bisect.bisect_left(self._spans, (start, 0))
            if at == len(self._spans) or self._spans[at][0] != start:
                raise InvalidArgumentError(f"no registered buffer starts at {start:#x}")
            del self._spans[at]

    def room_at(self, address: int) -> int | None:
        """The bytes from there to the end of the buffer that it lies in, if any."""
        with self._lock:
            at = bisect.bisect_left(self._spans, (address + 1, 0))
            return self._spans[at - 1][1] - address if at > 0 and address < self._spans[at - 1][1] else None
