"""The settings that the store and the engine read alike."""

import functools
import os

from kvferry import _native

_DEFAULT_TIMEOUT = 30.0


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


def note_protocol(protocol: str) -> None:
    if protocol.strip().lower() not in ("", "tcp"):
        warn_once(f"protocol {protocol!r} was asked for, but kvferry has only TCP; using that")


@functools.cache
def warn_once(message: str) -> None:
    _native.warn(message)
