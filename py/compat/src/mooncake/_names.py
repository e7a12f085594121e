"""Engines that find each other by name, through a metadata server."""

import contextlib
import ipaddress
import json
import math
import os
import socket
import time
import weakref

from kvferry import AddressInUseError, Error, NotFoundError, ProtocolError, _native
from mooncake import _settings
from mooncake._metadata import Server

#: An address is used for this long without asking whether an engine is still there.
_TRUST_SECONDS = 1.0
_PROBE_SECONDS = 1.0


def place_of(name: str) -> tuple[str, int]:
    """Where the engine of that name listens. The port in a name is only a label, and often someone else's."""
    try:
        host, port = _native.parse_address(name)
    except Error:
        return "", 0
    return host if _is_reachable_as(host) else "", port if "MC_LEGACY_RPC_PORT_BINDING" in os.environ else 0


def _is_reachable_as(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    with contextlib.suppress(OSError, ValueError):
        return any(not ipaddress.ip_address(it[4][0]).is_loopback for it in socket.getaddrinfo(host, None))
    return False


class Names:
    """Publishes one engine's name for as long as it lives, and resolves its peers'.

    The server is asked only about a peer that is new or does not answer, so transfers outlast its outages.
    """

    def __init__(self, server: Server, engine: _native.Engine, name: str) -> None:
        self._server, self._engine = server, engine
        cluster = os.environ.get("MC_METADATA_CLUSTER_ID", "").strip("/")
        self._prefix = f"mooncake/{cluster}/rpc_meta/" if cluster else "mooncake/rpc_meta/"
        #: Each peer's address, and when that was last found to be right.
        self._known: dict[str, tuple[str, float]] = {}
        self._publish(name)

    def resolve(self, name: str) -> str:
        address, checked = self._known.get(name, (None, 0.0))
        if address is not None and time.monotonic() < checked + _TRUST_SECONDS:
            return address
        if address is None:
            address = self._look_up(name)
        elif not self._answers(address):
            # If the server cannot help, the transfer's own error says more.
            with contextlib.suppress(Error):
                address = self._look_up(name)
        self._known[name] = address, time.monotonic()
        return address

    def doubt(self, name: str) -> None:
        if known := self._known.get(name):
            self._known[name] = known[0], -math.inf

    def _publish(self, name: str) -> None:
        key = self._prefix + name
        if self._server.get(key) is not None:
            with contextlib.suppress(NotFoundError, ProtocolError):
                if (holder := self._look_up(name)) != self._engine.address and self._answers(holder):
                    raise AddressInUseError(f"the name {name!r} belongs to the running engine at {holder}")
            # Its engine has died. An HTTP server refuses to change such a record.
            self._server.delete(key)
        host, port = _native.parse_address(self._engine.address)
        record = json.dumps({"ip_or_host_name": host, "rpc_port": port}).encode()
        self._server.put(key, record)
        weakref.finalize(self, _withdraw, self._server, key, record, os.getpid())

    def _look_up(self, name: str) -> str:
        record = self._server.get(self._prefix + name)
        if record is None:
            raise NotFoundError(
                f"{self._server} knows no engine named {name!r}; has that one been initialized?"
            )
        try:
            fields = json.loads(record)
            return _settings.join_address(str(fields["ip_or_host_name"]), int(fields["rpc_port"]))
        except (ValueError, LookupError, TypeError) as cause:
            raise ProtocolError(f"{self._server} has a bad record for {name!r}: {cause!r}") from cause

    def _answers(self, address: str) -> bool:
        with contextlib.suppress(Error):
            self._engine.probe(address).wait(_PROBE_SECONDS)
            return True
        return False


def _withdraw(server: Server, key: str, record: bytes, owner: int) -> None:
    # A record that stays behind is replaced by the next engine of that name.
    with contextlib.suppress(Error):
        if os.getpid() == owner and server.get(key) == record:
            server.delete(key)
