"""Lines of JSON on a TCP connection. No KV bytes travel here."""

import asyncio
import json
import socket
from collections import deque
from typing import Any

from kvferry._errors import Error

# A million tokens in blocks of 16 are announced in under 1 MiB.
_LINE_BYTES = 16 << 20
_FOREIGN = "it does not speak kvferry's hand-off protocol"
#: It is part of `kind`, so that ends which would not understand each other refuse.
VERSION = 2


class HandoffError(Error):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._lines: deque[bytes] = deque()
        self._rest = b""
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def send(self, **message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    async def receive(self, most_bytes: int = _LINE_BYTES) -> dict[str, Any]:
        while not self._lines:
            try:
                data = await self._reader.read(most_bytes)
            except OSError as error:
                raise HandoffError(f"the connection broke: {error}") from None
            if not data:
                raise HandoffError("it closed the connection")
            *lines, self._rest = (self._rest + data).split(b"\n")
            self._lines.extend(lines)
            if len(self._rest) > most_bytes:
                raise HandoffError(_FOREIGN)
        return _parse(self._lines.popleft())

    def arrived(self) -> list[dict[str, Any]]:
        """The messages that came together with the last one received."""
        return [_parse(self._lines.popleft()) for _ in range(len(self._lines))]

    def close(self) -> None:
        self._writer.close()


def _parse(line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise HandoffError(_FOREIGN)
    if "error" in message:
        raise HandoffError(str(message["error"]))
    return message
