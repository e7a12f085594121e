"""The prefill side: holds a request's blocks open until they are read, refused or too old."""

import asyncio
import contextlib
import socket
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from kvferry._engine import Engine
from kvferry._handoff.channel import VERSION, Channel, HandoffError
from kvferry._handoff.door import Door, listen
from kvferry._pages import Pages
from kvferry._types import Transport

# Enough that the late half of a hand-off learns why it ended, instead of waiting for its timeout.
_REMEMBERED = 1 << 16
_TAKEN = "a decode server has already taken what it needed"


def _failure(reason: str) -> str | None:
    return None if reason == _TAKEN else reason


class Offer:
    """One hand-off. The request and its receiver may arrive in either order."""

    def __init__(self, timeout: float, forget: Callable[[str], None]) -> None:
        self.prompt: str | None = None
        self.ended: str | None = None
        self.taken = False
        self._timeout, self._forget = timeout, forget
        self._on_end: Callable[[str | None], None] | None = None
        self._ready: list[tuple[int, Sequence[int], list[int]]] = []
        self._changed = asyncio.Event()
        self._timer = asyncio.get_running_loop().call_later(timeout, self._expire)

    def open(self, prompt: str, on_end: Callable[[str | None], None]) -> None:
        self.prompt, self._on_end = prompt, on_end
        self._changed.set()

    def publish(self, first: int, blocks: Sequence[int], layers: Sequence[int]) -> None:
        """These layers of these blocks are computed. `first` is the first block's place in the prompt."""
        if self.ended is not None:
            return
        if self._ready and self._ready[-1][0] == first:
            self._ready[-1][2].extend(layers)
        else:
            self._ready.append((first, blocks, list(layers)))
        self.renew()
        self._changed.set()

    def renew(self) -> None:
        """Starts the timeout again, because one end has made progress."""
        if self.ended is None:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._expire)

    def end(self, reason: str) -> None:
        if self.ended is not None:
            return
        self.ended = reason
        self._timer.cancel()
        self._changed.set()
        self._forget(reason)
        if self._on_end is not None:
            self._on_end(_failure(reason))

    async def announce(self, channel: Channel, prompt: object) -> None:
        while True:
            self._changed.clear()
            if self.prompt is not None and self.prompt != prompt:
                self.end("the two servers were given different prompts, or have different weights")
            if self.ended is not None:
                channel.send(error=self.ended)
                return
            if self._ready:
                channel.send(ready=self._ready)
                self._ready = []
            await self._changed.wait()

    def _expire(self) -> None:
        what = "the request did not reach prefill" if self.prompt is None else "its blocks were not read"
        self.end(f"{what} within the handoff_timeout of {self._timeout:g} s")


class Sender:
    """Opens a cache to readers. `kind` must be equal on both sides. Use it on one event loop."""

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
        self._offers: dict[str, Offer] = {}
        self._ended: OrderedDict[str, str] = OrderedDict()
        self._server: asyncio.Server | None = None
        bracketed = f"[{host}]" if ":" in host else host
        self._engine = Engine(bracketed, transport=transport, devices=devices)
        self.register()
        self._door, self._listener = Door(), listen(host)
        self.address = f"{bracketed}:{self._listener.getsockname()[1]}"

    def register(self) -> None:
        for region in self._pages.regions:
            self._engine.register(region, writable=False)

    def unregister(self) -> None:
        """Call it before the cache is unmapped, and `register` afterwards."""
        for region in self._pages.regions:
            self._engine.unregister(region.address)

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._serve, sock=self._listener, backlog=socket.SOMAXCONN)

    def offer(self, name: str, prompt: str, on_end: Callable[[str | None], None]) -> Offer | None:
        """`on_end` is called once, when the blocks may be reused, with the cause if they were not read."""
        if name in self._ended:
            on_end(_failure(self._ended[name]))
        elif (offer := self._find(name)).prompt is not None:
            on_end("another request has the same hand-off id")
        else:
            offer.open(prompt, on_end)
            return offer
        return None

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for offer in list(self._offers.values()):
            offer.end("the prefill server is stopping")
        self._engine.close()

    def _find(self, name: str) -> Offer:
        def forget(reason: str) -> None:
            del self._offers[name]
            self._ended[name] = reason
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

        if name not in self._offers:
            self._offers[name] = Offer(self._timeout, forget)
        return self._offers[name]

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Before Python 3.12, asyncio logs an error for a handler that ends by being cancelled.
        with (
            contextlib.closing(Channel(reader, writer)) as channel,
            contextlib.suppress(HandoffError, asyncio.CancelledError),
        ):
            request = await self._door.first_request(channel)
            while (refusal := await self._hand_over(channel, request)) is None:
                channel.send(held=True)
                request = await channel.receive()
            channel.send(error=refusal)

    async def _hand_over(self, channel: Channel, request: dict[str, Any]) -> str | None:
        """Serves one hand-off, and returns why not if the blocks were not held to its end."""
        name = str(request.get("name"))
        if name in self._ended:
            return self._ended[name]
        offer = self._find(name)
        if offer.taken:
            return "another request has the same hand-off id"
        offer.taken = True
        if request.get("kind") != self._kind:
            offer.end("the two servers differ in configuration, layout, parallelism or version")
            return offer.ended
        channel.send(engine=self._engine.address, layers=self._pages.layers)
        # A receiver that names no prompt wants no blocks, and only frees them.
        prompt = request.get("prompt")
        announcing = None if prompt is None else asyncio.create_task(offer.announce(channel, prompt))
        try:
            while "reading" in await channel.receive():
                offer.renew()
            refusal = offer.ended
            offer.end(_TAKEN)
            return refusal
        finally:
            if announcing is not None:
                announcing.cancel()
            offer.end("the decode server dropped the request, or has died")
