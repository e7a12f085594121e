"""The HTTP client, and the services' side of kvferry's HTTP server."""

import contextlib
import http.client
import json
import os
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvferry import AuthenticationError, UnreachableError, _native
from mooncake import _addresses

TIMEOUT_SECONDS = 5.0
_BODY_BYTES = 16 << 20


def request(
    name: str, method: str, url: str, body: bytes | None = None, token: str | None = None, bearer: str = ""
) -> tuple[int, bytes]:
    """The status and body of the answer. These servers are inside the cluster, so no proxy is used."""
    try:
        parts = urlsplit(url)
        with contextlib.closing(_connect(parts.scheme, parts.netloc)) as connection:
            target = f"{parts.path}?{parts.query}".rstrip("?")

            def send(**headers: str) -> tuple[int, bytes, str]:
                connection.request(method, target, body, {"Content-Type": "application/json", **headers})
                response = connection.getresponse()
                return response.status, response.read(_BODY_BYTES), response.getheader("WWW-Authenticate", "")

            status, answer, challenge = send(Authorization=f"Bearer {bearer}") if bearer else send()
            if token is not None and (proof := _native.answer_challenge(token, method, target, challenge)):
                status, answer, challenge = send(Authorization=proof)
    except (OSError, ValueError, http.client.HTTPException) as cause:
        raise UnreachableError(f"{name}: {cause!r}; check that it is running at that address") from cause
    if 'realm="kvferry"' in challenge:
        raise AuthenticationError(f"{name}: it requires the cluster token; {_native.HOW_TO_SET_TOKEN}")
    return status, answer


def _connect(scheme: str, address: str) -> http.client.HTTPConnection:
    if scheme != "https":
        return http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    context = None
    if (folder := _native.tls_folder()) is not None:
        # As on kvferry's other connections, any certificate from the cluster's authority is accepted.
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        context.check_hostname = False
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return http.client.HTTPSConnection(address, timeout=TIMEOUT_SECONDS, context=context)


def json_object(text: bytes) -> dict[str, Any]:
    """Empty if the text is anything else."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    body: bytes


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def json_response(status: int, /, **fields: object) -> Response:
    return Response(status, json.dumps(fields).encode(), "application/json")


Service = Callable[[Request], Response | tuple[int, bytes]]


@contextlib.contextmanager
def serving(
    host: str,
    port: int,
    service: Service,
    bearer: str = "",
    body_bytes: int = _BODY_BYTES,
    is_public: bool = False,
) -> Iterator[str]:
    """Serves on threads of its own, and gives its address. An empty host means every interface.

    Unless it is public, every path but /health needs the cluster token or `bearer`, if there is either.
    """
    server = _native.HttpServer(_addresses.join(host, port), is_public, os.fsencode(bearer), body_bytes)
    with contextlib.closing(server):
        threading.Thread(target=_dispatch, args=(server, service), daemon=True).start()
        yield server.address


def _dispatch(server: _native.HttpServer, service: Service) -> None:
    while (exchange := server.next_exchange()) is not None:
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_answer, args=(exchange, service), daemon=True).start()
        # If the thread did not start, or its service raises, dropping the exchange answers with status 500.
        del exchange


def _answer(exchange: _native.Exchange, service: Service) -> None:
    exchange.respond(*Response(*service(Request(*exchange.request()))))
