"""The cluster token over HTTP: Digest authentication with SHA-256, as in RFC 7616 and `curl --digest`."""

import hashlib
import hmac
import re
import secrets
import threading
import time

_REALM = _USER = "kvferry"
_NONCE_SECONDS = 30
_LONGEST_HEADER = 16 << 10


class Guard:
    """The server's part. A nonce is good for one request, and costs no memory until it has been answered."""

    def __init__(self, token: str) -> None:
        self._token, self._key = token, secrets.token_bytes()
        self._lock = threading.Lock()
        #: Each with the time after which it is too old anyway, in that order.
        self._used: dict[str, float] = {}

    def challenge(self) -> str:
        nonce = self._signed(f"{int(time.monotonic())}.{secrets.token_hex(8)}")
        return f'Digest realm="{_REALM}", qop="auth", algorithm=SHA-256, nonce="{nonce}"'

    def admits(self, method: str, target: str, authorization: str) -> bool:
        fields, now = _fields(authorization), time.monotonic()
        nonce = fields.get("nonce", "")
        is_right = _same(fields.get("response", ""), _response(self._token, method, target, fields))
        if not (is_right and _same(nonce, self._signed(nonce.rpartition(".")[0]))):
            return False
        with self._lock:
            while self._used and self._used[oldest := next(iter(self._used))] < now:
                del self._used[oldest]
            if nonce in self._used or now > int(nonce.partition(".")[0]) + _NONCE_SECONDS:
                return False
            self._used[nonce] = now + _NONCE_SECONDS
            return True

    def _signed(self, text: str) -> str:
        return f"{text}.{hmac.digest(self._key, text.encode(), 'sha256').hex()}"


def is_ours(challenge: str) -> bool:
    return _fields(challenge).get("realm") == _REALM


def answer(token: str, method: str, target: str, challenge: str) -> str:
    """The client's part."""
    fields = {"nonce": _fields(challenge).get("nonce", ""), "nc": "00000001", "cnonce": secrets.token_hex()}
    fields["response"] = _response(token, method, target, fields)
    fields |= {"username": _USER, "realm": _REALM, "uri": target, "qop": "auth", "algorithm": "SHA-256"}
    return "Digest " + ", ".join(f'{name}="{value}"' for name, value in fields.items())


def _response(token: str, method: str, target: str, fields: dict[str, str]) -> str:
    def digest(*parts: str) -> str:
        return hashlib.sha256(":".join(parts).encode()).hexdigest()

    nonces = (fields.get(name, "") for name in ("nonce", "nc", "cnonce"))
    return digest(digest(_USER, _REALM, token), *nonces, "auth", digest(method, target))


def _fields(header: str) -> dict[str, str]:
    pairs = re.findall(r'[ ,](\w{1,16})=(?:"([^"]*)"|([^\s,]*))', header[:_LONGEST_HEADER])
    return {name.lower(): quoted or bare for name, quoted, bare in pairs}


def _same(first: str, second: str) -> bool:
    return hmac.compare_digest(first.encode(), second.encode())
