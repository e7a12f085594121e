"""Clients of the three kinds of metadata server."""

import base64
import json
import os
import re
from collections.abc import Callable
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from kvferry import Error, InvalidArgumentError, ProtocolError, UnreachableError, _native
from mooncake import _http, _settings

T = TypeVar("T")


class Server(Protocol):
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...
    def delete(self, key: str) -> None: ...


def connect(text: str) -> Server | None:
    """None if peers are named by their addresses."""
    if text.strip() in ("", "P2PHANDSHAKE"):
        return None
    scheme, _, rest = text.strip().rpartition("://")
    if scheme in ("http", "https"):
        return _Http(scheme, rest)
    if scheme == "redis":
        return _Redis(rest)
    if scheme in ("", "etcd"):
        return _Etcd(rest)
    raise InvalidArgumentError(
        f"a metadata server is P2PHANDSHAKE, http://, etcd:// or redis://, not {text!r}"
    )


def _address(text: str, usual_port: int) -> tuple[str, int]:
    host, port = _native.parse_address(text.rstrip("/"))
    if not host:
        raise InvalidArgumentError(f"the metadata server's address {text!r} has no host")
    return host, port or usual_port


class _Http:
    def __init__(self, scheme: str, rest: str) -> None:
        address, _, path = rest.partition("/")
        address = _settings.join_address(*_address(address, 443 if scheme == "https" else 80))
        self._url = f"{scheme}://{address}/{path or 'metadata'}"

    def __str__(self) -> str:
        return f"metadata server {self._url}"

    def get(self, key: str) -> bytes | None:
        return self._ask("GET", key)

    def put(self, key: str, value: bytes) -> None:
        self._ask("PUT", key, value)

    def delete(self, key: str) -> None:
        self._ask("DELETE", key)

    def _ask(self, method: str, key: str, body: bytes | None = None) -> bytes | None:
        status, answer = _http.request(str(self), method, f"{self._url}?key={quote(key, safe='')}", body)
        if status == 404 and method != "PUT":
            return None
        if status != 200:
            raise ProtocolError(f"{self} refused {method} of {key!r} with status {status}: {answer[:200]!r}")
        return answer


class _Etcd:
    """Speaks to the JSON gateway that etcd 3.4 and later serve on the client port."""

    def __init__(self, rest: str) -> None:
        self._members = [_settings.join_address(*_address(it, 2379)) for it in re.split("[,;]", rest) if it]
        if not self._members:
            raise InvalidArgumentError("the metadata server etcd:// has no address")

    def __str__(self) -> str:
        return f"metadata server etcd://{','.join(self._members)}"

    def get(self, key: str) -> bytes | None:
        found = self._ask("range", key=key.encode()).get("kvs")
        return base64.b64decode(found[0].get("value", "")) if found else None

    def put(self, key: str, value: bytes) -> None:
        self._ask("put", key=key.encode(), value=value)

    def delete(self, key: str) -> None:
        self._ask("deleterange", key=key.encode())

    def _ask(self, verb: str, **fields: bytes) -> dict[str, Any]:
        body = json.dumps({name: base64.b64encode(value).decode() for name, value in fields.items()}).encode()
        members, causes = self._members, []
        for index, member in enumerate(members):
            try:
                answer = self._ask_member(member, verb, body)
            except Error as error:
                causes.append(str(error))
            else:
                self._members = members[index:] + members[:index]
                return answer
        raise UnreachableError("; ".join(causes))

    @staticmethod
    def _ask_member(member: str, verb: str, body: bytes) -> dict[str, Any]:
        name = f"metadata server etcd://{member}"
        status, text = _http.request(name, "POST", f"http://{member}/v3/kv/{verb}", body)
        if status != 200 or "header" not in (answer := _http.json_object(text)):
            raise ProtocolError(
                f"{name} answered with status {status}: {text[:200]!r}; is it etcd 3.4 or later?"
            )
        return answer


class _Redis:
    def __init__(self, rest: str) -> None:
        # It takes a tenth of a second to load, and few need it.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        host, port = _address(rest, 6379)
        database = os.environ.get("MC_REDIS_DB_INDEX", "").strip() or "0"
        if not database.isdecimal():
            raise InvalidArgumentError(f"MC_REDIS_DB_INDEX={database!r} is not a number")
        self._name = f"metadata server redis://{_settings.join_address(host, port)}"
        self._failure = redis.RedisError
        self._client = redis.Redis(
            host,
            port,
            int(database),
            username=os.environ.get("MC_REDIS_USERNAME") or None,
            password=os.environ.get("MC_REDIS_PASSWORD") or None,
            socket_timeout=_http.PATIENCE_SECONDS,
            socket_connect_timeout=_http.PATIENCE_SECONDS,
            retry=Retry(NoBackoff(), 1),
            protocol=2,
        )

    def __str__(self) -> str:
        return self._name

    def get(self, key: str) -> bytes | None:
        value = self._ask(lambda: self._client.get(key))
        return value if isinstance(value, bytes) else None

    def put(self, key: str, value: bytes) -> None:
        self._ask(lambda: self._client.set(key, value))

    def delete(self, key: str) -> None:
        self._ask(lambda: self._client.delete(key))

    def _ask(self, command: Callable[[], T]) -> T:
        try:
            return command()
        except self._failure as cause:
            raise UnreachableError(f"{self}: {cause}") from cause
