"""The `MC_*` variables, which the store and the engine read alike."""

import contextlib
import functools
import os
import random
from collections.abc import Callable
from typing import TypeVar

from kvferry import AddressInUseError, InvalidArgumentError, _native
from kvferry._types import Wish

T = TypeVar("T")

_DEFAULT_TIMEOUT = 30.0
_TRANSPORTS = {"": "auto", "tcp": "local", "rdma": "prefer-rdma"}
#: The variable for each end of a range of ports, and Mooncake's default for it.
ENGINE_PORTS = {"MC_MIN_RPC_PORT": 15000, "MC_MAX_RPC_PORT": 17000}
STORE_PORTS = {"MC_STORE_CLIENT_MIN_PORT": 12300, "MC_STORE_CLIENT_MAX_PORT": 14300}

_MEANINGFUL = {
    *ENGINE_PORTS,
    *STORE_PORTS,
    "MC_TRANSFER_TIMEOUT",
    "MC_LEGACY_RPC_PORT_BINDING",
    "MC_METADATA_CLUSTER_ID",
    "MC_STORE_CLUSTER_ID",
    "MC_REDIS_USERNAME",
    "MC_REDIS_PASSWORD",
    "MC_REDIS_DB_INDEX",
    "MC_FORCE_TCP",
    "MC_FORCE_HCA",
    "MC_GID_INDEX",
    "MC_IB_PORT",
    "MC_MTU",
    "MC_IB_TC",
    "MC_IB_SL",
    "MC_PKEY_INDEX",
    "MC_MAX_MR_SIZE",
    # Older spellings.
    "MC_MIN_PRC_PORT",
    "MC_MAX_PRC_PORT",
    # LMCache reads these itself.
    "MC_TE_PROTOCOL",
    "MC_TE_DEVICE",
}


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


def note_environment(warn: Callable[[str], None] | None = None) -> None:
    if names := sorted(name for name in os.environ if name.startswith("MC_") and name not in _MEANINGFUL):
        (warn or warn_once)(f"ignoring variables that mean nothing to kvferry: {names}")


def wish(protocol: str, devices: str) -> Wish:
    name = protocol.strip().lower()
    if name not in _TRANSPORTS:
        warn_once(f"protocol {protocol!r} is not one of kvferry's; using RDMA where it works, and else TCP")
    named = [] if devices.strip() == "auto-discovery" else devices.split(",")
    return _TRANSPORTS.get(name, "auto"), named, True


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, bounds: dict[str, int], start: Callable[[str], T]) -> T:
    """Starts at that port. For port 0 it finds a free one, within `bounds` if one of them is set."""
    texts = {name: os.environ.get(name) or os.environ.get(name.replace("RPC", "PRC")) for name in bounds}
    if port or not any(texts.values()):
        return start(join_address(host, port))
    ends = [(text or str(bounds[name])).strip() for name, text in texts.items()]
    named = " to ".join(f"{name}={end}" for name, end in zip(bounds, ends, strict=True))
    if not all(end.isdecimal() for end in ends) or not 0 < int(ends[0]) <= int(ends[1]) < 1 << 16:
        raise InvalidArgumentError(f"{named} is no range of ports")
    ports = list(range(int(ends[0]), int(ends[1]) + 1))
    # Ranks start together, and with the same seed.
    random.SystemRandom().shuffle(ports)
    for candidate in ports:
        with contextlib.suppress(AddressInUseError):
            return start(join_address(host, candidate))
    raise AddressInUseError(f"every port from {named} is taken")


@functools.cache
def warn_once(message: str) -> None:
    _native.warn(message, throttled=False)
