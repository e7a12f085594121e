"""The settings that the store and the engine read alike."""

import functools
import os

from kvferry import _native
from kvferry._types import Wish

_DEFAULT_TIMEOUT = 30.0
_TRANSPORTS = {"": "auto", "tcp": "tcp", "rdma": "prefer-rdma"}


def timeout() -> float:
    """The deadline of each call, in seconds."""
    text = os.environ.get("MC_TRANSFER_TIMEOUT", "").strip()
    try:
        if (seconds := float(text or _DEFAULT_TIMEOUT)) > 0:
            return seconds
    except ValueError:
        pass
    warn_once(f"MC_TRANSFER_TIMEOUT={text!r} is not a positive number of seconds; using {_DEFAULT_TIMEOUT:g}")
    return _DEFAULT_TIMEOUT


def wish(protocol: str, devices: str) -> Wish:
    name = protocol.strip().lower()
    if name not in _TRANSPORTS:
        warn_once(f"protocol {protocol!r} is not one of kvferry's; using RDMA where it works, and else TCP")
    return _TRANSPORTS.get(name, "auto"), devices.split(",")


@functools.cache
def warn_once(message: str) -> None:
    _native.warn(message)
