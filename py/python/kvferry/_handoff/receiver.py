"""The decode side: reads each layer into its own blocks as soon as it is announced."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kvferry import _native
from kvferry._engine import Engine
from kvferry._errors import Error
from kvferry._handoff.channel import VERSION, Channel, HandoffError
from kvferry._handoff.door import knock
from kvferry._native import Memory, Pointer
from kvferry._pages import Pages, runs_of
from kvferry._rounds import ROUND_BYTES, ROUND_PIECES
from kvferry._types import Transport

_CONNECT_SECONDS = 3.5
# A connection serves one hand-off at a time, so a burst opens many.
_IDLE_PER_PEER = 256


class Ticket(NamedTuple):
    sender: str
    name: str
    #: It must equal the offer's. None is for a receiver that wants no blocks.
    prompt: str | None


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
        self.register()

    def register(self) -> None:
        # A network card may then fill the cache directly. Peers get no access to it.
        self._engine._engine.register(Memory.of(self._pages.regions), False, False)

    def unregister(self) -> None:
        """Call it before the cache is unmapped, and `register` afterwards."""
        for region in self._pages.regions:
            self._engine.unregister(region.address)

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
            # What was announced during the last read is read together.
            messages = [await self._next(channel), *channel.arrived()]
            announced = [entry for message in messages for entry in message["ready"]]
            early = read
            for into, remote, length in _rounds(self._pieces(announced, hello["layers"], first, blocks)):
                await self._engine.read_async(hello["engine"], into, remote)
                read += length
                if read < size:
                    channel.send(reading=True)
        return Received(size, early)

    def _pieces(
        self,
        announced: Iterable[tuple[int, Sequence[int], Sequence[int]]],
        their_layers: Sequence[Sequence[Sequence[int]]],
        first: int,
        blocks: Sequence[int],
    ) -> Iterator[tuple[int, int, int]]:
        """Our address, the sender's and the size of each piece that is wanted of what was announced."""
        for start, their_blocks, layers in announced:
            wanted = range(max(first, start), min(first + len(blocks), start + len(their_blocks)))
            pairs = [(blocks[index - first], their_blocks[index - start]) for index in wanted]
            singles, runs = [(ours, theirs, 1) for ours, theirs in pairs], runs_of(pairs)
            for layer in layers:
                for lane, (base, stride, _) in zip(
                    self._pages.layers[layer], their_layers[layer], strict=True
                ):
                    for ours, theirs, count in runs if lane.stride == stride == lane.size else singles:
                        yield lane.base + ours * lane.stride, base + theirs * stride, count * lane.size


def _rounds(pieces: Iterable[tuple[int, int, int]]) -> Iterator[tuple[list[Pointer], list[int], int]]:
    """The buffers, the remote addresses and the bytes of each read. A piece may be cut between two."""
    into: list[Pointer] = []
    remote: list[int] = []
    length = 0
    for ours, theirs, size in pieces:
        while size:
            part = min(size, ROUND_BYTES - length)
            into.append(Pointer(ours, part))
            remote.append(theirs)
            ours, theirs, size, length = ours + part, theirs + part, size - part, length + part
            if length == ROUND_BYTES or len(into) == ROUND_PIECES:
                yield into, remote, length
                into, remote, length = [], [], 0
    if into:
        yield into, remote, length
