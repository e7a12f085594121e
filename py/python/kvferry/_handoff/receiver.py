"""The decode side: reads each layer into its own blocks as soon as it is announced."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvferry import _native
from kvferry._engine import Engine
from kvferry._errors import Error
from kvferry._handoff.channel import VERSION, Channel, HandoffError
from kvferry._handoff.door import knock
from kvferry._native import Memory, Pointer
from kvferry._pages import Pages, runs_of
from kvferry._types import Transport

_CONNECT_SECONDS = 3.5
# A connection serves one hand-off at a time, so a burst opens many.
_IDLE_PER_PEER = 256


class Ticket(NamedTuple):
    sender: str
    name: str
    prompt: str


class Received(NamedTuple):
    size: int
    #: The bytes that had arrived before the last layer was announced.
    early: int


class Receiver:
    """Use it on one event loop. `timeout` is for each step of the sender's, not for all of them."""

    def __init__(
        self,
        host: str,
        pages: Pages,
        kind: str,
        timeout: float,
        devices: str = "",
        transport: Transport = "auto",
    ) -> None:
        self._pages, self._kind, self._timeout = pages, f"{VERSION}/{kind}", timeout
        self._token = _native.cluster_token()
        self._idle: defaultdict[str, list[Channel]] = defaultdict(list)
        self._engine = Engine(
            f"[{host}]" if ":" in host else host, timeout=timeout, transport=transport, devices=devices
        )
        # A network card may then fill the cache directly. Peers get no access to it.
        self._engine._engine.register(Memory.of(pages.regions), False, False)

    async def receive(self, ticket: Ticket, first: int, blocks: Sequence[int]) -> Received:
        """Fills `blocks` with the prompt's blocks from `first` on. With none, it only frees the sender's.

        However it ends, nothing writes to the blocks afterwards.
        """
        channel = None
        try:
            channel = await self._connect(ticket.sender)
            channel.send(name=ticket.name, kind=self._kind, prompt=ticket.prompt)
            received = await self._read_all(channel, first, blocks)
            channel.send(done=True)
            while "held" not in await self._next(channel):
                pass
            if len(self._idle[ticket.sender]) < _IDLE_PER_PEER:
                self._idle[ticket.sender].append(channel)
                channel = None
            return received
        except (Error, OSError) as error:
            raise HandoffError(f"prefill worker {ticket.sender}: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise HandoffError(f"prefill worker {ticket.sender} sent a bad message: {error!r}") from None
        finally:
            if channel is not None:
                channel.close()

    async def close(self) -> None:
        for channels in self._idle.values():
            for channel in channels:
                channel.close()
        self._idle.clear()
        self._engine.close()

    async def _connect(self, address: str) -> Channel:
        while self._idle[address]:
            if (channel := self._idle[address].pop()).is_open:
                return channel
            channel.close()
        self._close_stale()
        try:
            return await asyncio.wait_for(self._open(*_native.parse_address(address)), _CONNECT_SECONDS)
        except asyncio.TimeoutError:
            raise HandoffError(f"no connection within {_CONNECT_SECONDS} s") from None

    def _close_stale(self) -> None:
        """A sender that has restarted has another port, so nothing asks for its old channels again."""
        for address, channels in list(self._idle.items()):
            while channels and not channels[-1].is_open:
                channels.pop().close()
            if not channels:
                del self._idle[address]

    async def _open(self, host: str, port: int) -> Channel:
        channel = Channel(*await asyncio.open_connection(host, port))
        try:
            if self._token is not None:
                await knock(channel, self._token)
        except BaseException:
            channel.close()
            raise
        return channel

    async def _next(self, channel: Channel) -> dict[str, Any]:
        try:
            return await asyncio.wait_for(channel.receive(), self._timeout)
        except asyncio.TimeoutError:
            raise HandoffError(f"silent for the handoff_timeout of {self._timeout:g} s") from None

    async def _read_all(self, channel: Channel, first: int, blocks: Sequence[int]) -> Received:
        hello = await self._next(channel)
        size = len(blocks) * self._pages.block_bytes
        read = early = 0
        while read < size:
            into: list[Pointer] = []
            remote: list[int] = []
            # What was announced during the last read goes into one call.
            for message in [await self._next(channel), *channel.arrived()]:
                for start, theirs, layers in message["ready"]:
                    wanted = range(max(first, start), min(first + len(blocks), start + len(theirs)))
                    pairs = [(blocks[index - first], theirs[index - start]) for index in wanted]
                    self._place(pairs, layers, hello["layers"], into, remote)
            if into:
                await self._engine.read_async(hello["engine"], into, remote)
                early, read = read, read + sum(piece.size for piece in into)
        return Received(size, early)

    def _place(
        self,
        pairs: Sequence[tuple[int, int]],
        layers: Sequence[int],
        their_layers: Sequence[Sequence[Sequence[int]]],
        into: list[Pointer],
        remote: list[int],
    ) -> None:
        singles, runs = [(ours, theirs, 1) for ours, theirs in pairs], runs_of(pairs)
        for layer in layers:
            for lane, (base, stride, _) in zip(self._pages.layers[layer], their_layers[layer], strict=True):
                for ours, theirs, count in runs if lane.stride == stride == lane.size else singles:
                    into.append(Pointer(lane.base + ours * lane.stride, count * lane.size))
                    remote.append(base + theirs * stride)
