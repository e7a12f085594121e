"""The store as the engines' plug-ins use it: a failure is a miss that is counted and logged."""

import hashlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from kvferry._errors import Error, InvalidArgumentError, OverlapError
from kvferry._store import Store
from kvferry._types import Buffer, Buffers, Transport

# A store that is down fails every call, and must not flood the engine's log.
_QUIET_SECONDS = 10.0


@dataclass(frozen=True)
class Settings:
    master: str | None = None
    lend: int | str = 0
    address: str = ""
    tenant: str = ""
    replicas: int = 1
    timeout: float = 10.0
    devices: str = ""
    transport: Transport = "auto"

    def __post_init__(self) -> None:
        require("master", self.master, "`host`, `host:port` or `etcd://host:port`", str, type(None))
        require("lend", self.lend, 'bytes, or a size such as "4 GiB"', int, str)
        require("address", self.address, "a host", str)
        require("tenant", self.tenant, "text", str)
        require("devices", self.devices, 'RDMA devices, such as "mlx5_0,mlx5_1"', str)
        require("transport", self.transport, "auto, local, tcp or rdma", str)
        require("replicas", self.replicas, "a whole number above 0", int, positive=True)
        require("timeout", self.timeout, "seconds above 0", int, float, positive=True)

    @classmethod
    def parse(cls, given: Mapping[str, Any], others: Collection[str] = ()) -> "Settings":
        """`others` are names that the caller reads itself."""
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known and name not in others:
                names = ", ".join([*known, *others])
                raise InvalidArgumentError(f"kvferry has no setting {name!r}; it has {names}")
        return cls(**{name: given[name] for name in known if name in given})


def require(name: str, value: Any, wanted: str, *kinds: type, positive: bool = False) -> None:
    if type(value) not in kinds or (positive and not 0 < value < math.inf):
        raise InvalidArgumentError(f"kvferry's setting {name!r} must be {wanted}, not {value!r}")


def fingerprint(*facts: object) -> str:
    """A short name for everything that must be equal before two servers may share bytes."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class Cache:
    """Each call gives a bool for each key, and raises nothing once the store has been reached."""

    def __init__(self, settings: Settings, log: logging.Logger) -> None:
        if not settings.master:
            raise InvalidArgumentError("kvferry needs the setting 'master': the address of a kvferry-master")
        self.store = Store(
            settings.master,
            lend=settings.lend,
            address=settings.address,
            tenant=settings.tenant,
            timeout=settings.timeout,
            transport=settings.transport,
            devices=settings.devices,
        )
        self._replicas = settings.replicas
        self._log = log
        self._lock = threading.Lock()
        self._failures: Counter[str] = Counter()
        self._logged: dict[tuple[str, type], float] = {}
        self._causes: dict[str, str] = {}

    def register(self, pool: Buffer) -> None:
        """Names memory that many calls will use. It must stay allocated until `close`."""
        try:
            self.store.register(pool)
        except OverlapError:
            pass  # SGLang's pools can share their memory.
        except Error as error:
            self._log.warning("kvferry: RDMA will move the cache through a copy: %s", error)

    def find(self, keys: Sequence[str]) -> list[bool]:
        try:
            return self.store.exists_batch(keys, lease=True)
        except Error as error:
            return [result is True for result in self.salvage("lookup", error, keys)]

    async def find_async(self, keys: Sequence[str]) -> list[bool]:
        try:
            return await self.store.exists_batch_async(keys, lease=True)
        except Error as error:
            return [result is True for result in self.salvage("lookup", error, keys)]

    def save(self, keys: Sequence[str], values: Sequence[Buffers]) -> list[bool]:
        try:
            self.store.put_batch(keys, values, replicas=self._replicas)
        except Error as error:
            return [result is None for result in self.salvage("save", error, keys)]
        return [True] * len(keys)

    async def save_async(self, keys: Sequence[str], values: Sequence[Buffers]) -> list[bool]:
        try:
            await self.store.put_batch_async(keys, values, replicas=self._replicas)
        except Error as error:
            return [result is None for result in self.salvage("save", error, keys)]
        return [True] * len(keys)

    def load(self, keys: Sequence[str], buffers: Sequence[Buffers], sizes: Sequence[int]) -> list[bool]:
        """A value counts only if it has exactly its size."""
        try:
            results = self.store.get_into_batch(keys, buffers)
        except Error as error:
            return self._whole(keys, self.salvage("load", error, keys), sizes)
        return self._whole(keys, results, sizes)

    async def load_async(
        self, keys: Sequence[str], buffers: Sequence[Buffers], sizes: Sequence[int]
    ) -> list[bool]:
        try:
            results = await self.store.get_into_batch_async(keys, buffers)
        except Error as error:
            return self._whole(keys, self.salvage("load", error, keys), sizes)
        return self._whole(keys, results, sizes)

    def salvage(self, stage: str, error: Error, keys: Sequence[str]) -> Sequence[object]:
        """Reports a batch's failure, and returns each key's result or exception."""
        results = error.results or [error] * len(keys)
        self.report(stage, sum(isinstance(result, Error) for result in results), error)
        return results

    def report(self, stage: str, count: int, cause: object) -> None:
        now = time.monotonic()
        with self._lock:
            self._failures[stage] += count
            self._causes[stage] = str(cause)
            total = self._failures[stage]
            if now - self._logged.get((stage, type(cause)), -math.inf) < _QUIET_SECONDS:
                return
            self._logged[stage, type(cause)] = now
        self._log.warning("kvferry: the %s of %d keys failed (%d so far): %s", stage, count, total, cause)

    def last_cause(self, stage: str) -> str | None:
        return self._causes.get(stage)

    def close(self) -> None:
        self.store.close()

    def _whole(self, keys: Sequence[str], results: Sequence[object], sizes: Sequence[int]) -> list[bool]:
        for key, result, size in zip(keys, results, sizes, strict=True):
            if result is None:
                self.report("load", 1, f"{key} is not in the store; it may have been evicted")
            elif isinstance(result, int) and result != size:
                self.report("load", 1, f"{key} has {result} bytes, and {size} were expected")
        return [result == size for result, size in zip(results, sizes, strict=True)]


def leading(found: Sequence[bool]) -> int:
    """How many are true before the first that is not."""
    return found.index(False) if False in found else len(found)
