"""The little HTTP that discovery needs. No value of the cache passes through here."""

import contextlib
import http.client
import json
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from kvferry import Error, UnreachableError
from mooncake import _settings

PATIENCE_SECONDS = 5.0
_BODY_BYTES = 16 << 20


def request(name: str, method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
    """The status and body of the answer. These servers are inside the cluster, so no proxy is used."""
    try:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(parts.netloc, timeout=PATIENCE_SECONDS)) as connection:
            target = f"{parts.path}?{parts.query}".rstrip("?")
            connection.request(method, target, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read(_BODY_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as cause:
        raise UnreachableError(f"{name}: {cause!r}; check that it is running at that address") from cause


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


#: Gives a status and a body, which is sent as plain text.
Service = Callable[[Request], tuple[int, bytes]]


@contextlib.contextmanager
def serving(host: str, port: int, service: Service) -> Iterator[str]:
    """Serves on threads of its own, and gives its address. An empty host means every interface."""
    try:
        server = _Server(host, port, service)
    except (OSError, ValueError, OverflowError) as cause:
        raise Error(f"cannot listen on {_settings.join_address(host, port)}: {cause}") from cause
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield _settings.join_address(*server.socket.getsockname()[:2])
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    # All ranks of a cluster start at once.
    request_queue_size = 1024

    def __init__(self, host: str, port: int, service: Service) -> None:
        if host in ("", "0.0.0.0") and socket.has_dualstack_ipv6():
            host = "::"
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.service = service
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that hangs up is no fault of ours.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    timeout = 30
    disable_nagle_algorithm = True

    def _answer(self) -> None:
        status, body = self._serve()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = _answer

    def _serve(self) -> tuple[int, bytes]:
        stays_open, self.close_connection = not self.close_connection, True
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            return 411, b"a body needs a Content-Length"
        if len(length) > 20 or int(length) > _BODY_BYTES:
            return 413, f"a body can have {_BODY_BYTES} bytes at most".encode()
        if len(body := self.rfile.read(int(length))) < int(length):
            return 400, b"the body ended early"
        self.close_connection = not stays_open
        path, _, query = self.path.partition("?")
        return self.server.service(Request(self.command, path, dict(parse_qsl(query)), body))

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
