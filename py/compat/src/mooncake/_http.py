"""The little HTTP that discovery needs. No value of the cache passes through here."""

import contextlib
import http.client
import ipaddress
import json
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from kvferry import AuthenticationError, Error, UnreachableError, _native
from mooncake import _settings

PATIENCE_SECONDS = 5.0
_BODY_BYTES = 16 << 20
_DISCARD_BYTES = 64 << 10
#: Each has a thread. Beyond this the oldest makes way, once it has had time for a request.
_MOST_CONNECTIONS = 256
_LEAST_STAY_SECONDS = 0.5


def request(name: str, method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
    """The status and body of the answer. These servers are inside the cluster, so no proxy is used."""
    token = _native.cluster_token()
    try:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(parts.netloc, timeout=PATIENCE_SECONDS)) as connection:
            target = f"{parts.path}?{parts.query}".rstrip("?")

            def send(**headers: str) -> tuple[int, bytes, str]:
                connection.request(method, target, body, {"Content-Type": "application/json", **headers})
                response = connection.getresponse()
                return response.status, response.read(_BODY_BYTES), response.getheader("WWW-Authenticate", "")

            status, answer, challenge = send()
            if token is not None and (proof := _native.answer_challenge(token, method, target, challenge)):
                status, answer, challenge = send(Authorization=proof)
    except (OSError, ValueError, http.client.HTTPException) as cause:
        raise UnreachableError(f"{name}: {cause!r}; check that it is running at that address") from cause
    if 'realm="kvferry"' in challenge:
        raise AuthenticationError(f"{name}: it requires the cluster token; {_native.HOW_TO_SET_TOKEN}")
    return status, answer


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
    """Serves on threads of its own, and gives its address. An empty host means every interface.

    If there is a cluster token, every path but /health requires it.
    """
    token = _native.cluster_token()
    try:
        server = _Server(host, port, service, None if token is None else _native.Guard(token))
    except (OSError, ValueError, OverflowError) as cause:
        raise Error(f"cannot listen on {_settings.join_address(host, port)}: {cause}") from cause
    with server:
        ip, port = server.socket.getsockname()[:2]
        if token is None and not ipaddress.ip_address(ip).is_loopback:
            _native.warn_of_strangers(f"the HTTP server {_settings.join_address(ip, port)}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield _settings.join_address(ip, port)
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    # All ranks of a cluster start at once.
    request_queue_size = 1024

    def __init__(self, host: str, port: int, service: Service, guard: _native.Guard | None) -> None:
        if host in ("", "0.0.0.0") and socket.has_dualstack_ipv6():
            host = "::"
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.service, self.guard = service, guard
        #: When each connection came, in that order.
        self._open: dict[socket.socket, float] = {}
        self._changed = threading.Condition()
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changed:
            while len(self._open) >= _MOST_CONNECTIONS:
                oldest, since = next(iter(self._open.items()))
                if not self._changed.wait(since + _LEAST_STAY_SECONDS - time.monotonic()):
                    self._open.pop(oldest, None)
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
            self._open[request] = time.monotonic()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._changed:
            self._open.pop(request, None)
            self._changed.notify()
        super().shutdown_request(request)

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
        guard, authorization = self.server.guard, self.headers.get("Authorization", "")
        challenge = None if guard is None else guard.challenge_for(self.command, self.path, authorization)
        status, body = self._serve(is_member=challenge is None)
        self.send_response(status)
        if status == 401 and challenge is not None:
            self.send_header("WWW-Authenticate", challenge)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = _answer

    def _serve(self, is_member: bool) -> tuple[int, bytes]:
        stays_open, self.close_connection = not self.close_connection, True
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            return 411, b"a body needs a Content-Length"
        if len(length) > 20 or int(length) > _BODY_BYTES:
            return 413, f"a body can have {_BODY_BYTES} bytes at most".encode()
        path, _, query = self.path.partition("?")
        if not is_member:
            for start in range(0, int(length), _DISCARD_BYTES):
                self.rfile.read(min(_DISCARD_BYTES, int(length) - start))
            self.close_connection = not stays_open
            if path == "/health":
                return self.server.service(Request(self.command, path, {}, b""))
            return 401, b"this needs the cluster token: curl --digest --user kvferry:TOKEN"
        if len(body := self.rfile.read(int(length))) < int(length):
            return 400, b"the body ended early"
        self.close_connection = not stays_open
        return self.server.service(Request(self.command, path, dict(parse_qsl(query)), body))

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
