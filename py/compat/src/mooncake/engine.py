"""`TransferEngine`. Failures are negative codes, and their causes go to the log."""

import functools
import itertools
from collections.abc import Callable, Sequence

from kvferry import (
    ClosedError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OverlapError,
    _native,
)
from kvferry._native import Memory
from mooncake import _settings

__all__ = ["TransferEngine"]

_Ints = Sequence[int]
_Direction = Callable[[_native.Engine, str, Memory, int | _Ints], "_native.Operation[None]"]
_FAILED = -1
_TIMED_OUT = -2
_NOT_REGISTERED = -3
_OVERLAP = -7


def _code(call: Callable[[], object], special: tuple[type[Error], int] | None = None) -> int:
    try:
        call()
    except Error as error:
        _native.warn(str(error))
        return special[1] if special and isinstance(error, special[0]) else _FAILED
    return 0


class TransferEngine:
    """The hints that its transfers take choose among Mooncake's transports, and mean nothing here."""

    def __init__(self) -> None:
        self._started: _native.Engine | None = None
        self._timeout = _settings.timeout()
        self._batch_ids = itertools.count(1)
        self._batches: dict[int, _native.Pending[None]] = {}

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, /
    ) -> int:
        def start() -> None:
            if self._started is not None:
                raise InvalidArgumentError("the engine is already initialized")
            if metadata_server != "P2PHANDSHAKE":
                _settings.warn_once(
                    f"metadata server {metadata_server!r} is not used: name peers as host:port"
                )
            self._started = _native.Engine(local_hostname, _settings.wish(protocol, device_name))

        return _code(start)

    def get_rpc_port(self) -> int:
        return _native.parse_address(self._started.address)[1] if self._started else _FAILED

    def get_engine(self) -> object:
        """An opaque handle for the `engine` argument of a store's `setup`."""
        return self

    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        return self._register([buffer_addr], [capacity], bool(remote_accessible))

    def batch_register_memory(self, buffer_addresses: _Ints, capacities: _Ints, location: str = "*") -> int:
        return self._register(buffer_addresses, capacities, True)

    def unregister_memory(self, buffer_addr: int, /) -> int:
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: _Ints, /) -> int:
        return _code(lambda: self._engine().unregister(buffer_addresses), (NotFoundError, _NOT_REGISTERED))

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._wait(_native.Engine.write, target_hostname, [buffer], peer_buffer_address, [length])

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._wait(_native.Engine.read, target_hostname, [buffer], peer_buffer_address, [length])

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: _Ints,
        peer_buffer_addresses: _Ints,
        lengths: _Ints,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._wait(_native.Engine.write, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: _Ints,
        peer_buffer_addresses: _Ints,
        lengths: _Ints,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._wait(_native.Engine.read, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: _Ints,
        peer_buffer_addresses: _Ints,
        lengths: _Ints,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Returns a batch id, or 0 on failure."""
        return self._start(_native.Engine.write, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: _Ints,
        peer_buffer_addresses: _Ints,
        lengths: _Ints,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Returns a batch id, or 0 on failure."""
        return self._start(_native.Engine.read, target_hostname, buffers, peer_buffer_addresses, lengths)

    def transfer_check_status(self, batch_id: int, /) -> int:
        """1 if the whole batch is done, 0 if it is under way, -1 if it failed and -2 if it timed out."""
        pending = self._batches.get(batch_id)
        if pending is not None and not pending.done():
            return 0
        return _code(lambda: self._finish(batch_id), (DeadlineError, _TIMED_OUT)) or 1

    def get_batch_transfer_status(self, batch_ids: _Ints, /) -> int:
        """Waits for all of the batches. 0 if they all succeeded."""
        return min((_code(functools.partial(self._finish, batch_id)) for batch_id in batch_ids), default=0)

    def _engine(self) -> _native.Engine:
        if self._started is None:
            raise ClosedError("the engine is not initialized")
        return self._started

    def _register(self, addresses: _Ints, sizes: _Ints, remote: bool) -> int:
        return _code(
            lambda: self._engine().register(Memory.at(addresses, sizes), remote, remote),
            (OverlapError, _OVERLAP),
        )

    def _wait(
        self, direction: _Direction, peer: str, local: _Ints, remote: int | _Ints, lengths: _Ints
    ) -> int:
        return _code(
            lambda: direction(self._engine(), peer, Memory.at(local, lengths), remote).wait(self._timeout)
        )

    def _start(self, direction: _Direction, peer: str, local: _Ints, remote: _Ints, lengths: _Ints) -> int:
        batch_id = next(self._batch_ids)

        def start() -> None:
            operation = direction(self._engine(), peer, Memory.at(local, lengths), remote)
            self._batches[batch_id] = operation.start(self._timeout)

        return 0 if _code(start) else batch_id

    def _finish(self, batch_id: int) -> None:
        pending = self._batches.pop(batch_id, None)
        if pending is None:
            raise InvalidArgumentError(f"there is no batch {batch_id}, or its end was already reported")
        pending.wait()
