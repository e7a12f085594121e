"""The store as the engines' plug-ins use it: a failure is a miss that is counted and logged."""

import contextlib
import hashlib
import logging
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from kvferry._errors import Error, InvalidArgumentError, OverlapError
from kvferry._pages import PagedCache
from kvferry._results import checked
from kvferry._rounds import Round, Values, key_rounds, value_rounds
from kvferry._steps import Steps, awaitable, blocking, step
from kvferry._store import Store, _memory
from kvferry._types import Buffer, Transport

# A store that is down fails every call, and must not flood the engine's log.
_QUIET_SECONDS = 10.0
_NOT_TRIED = object()

_Call = Callable[[Round], Steps[Sequence[object]]]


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
    disk: str | None = None
    disk_size: int | str | None = None

    def __post_init__(self) -> None:
        require("master", self.master, "`host`, `host:port` or `etcd://host:port`", str, type(None))
        require("lend", self.lend, 'bytes, or a size such as "4 GiB"', int, str)
        require("address", self.address, "a host", str)
        require("tenant", self.tenant, "text", str)
        require("devices", self.devices, 'RDMA devices, such as "mlx5_0,mlx5_1"', str)
        require("transport", self.transport, "auto, local, tcp or rdma", str)
        require("replicas", self.replicas, "a whole number above 0", int, positive=True)
        require("timeout", self.timeout, "seconds above 0", int, float, positive=True)
        require("disk", self.disk, "a directory", str, type(None))
        require("disk_size", self.disk_size, 'bytes, or a size such as "2 TiB"', int, str, type(None))
        if self.disk == "":
            raise InvalidArgumentError("kvferry's setting 'disk' must be a directory, not ''")
        if self.disk is None and self.disk_size is not None:
            raise InvalidArgumentError("kvferry's setting 'disk_size' needs the setting 'disk'")
        if self.disk is not None and not self.lend:
            raise InvalidArgumentError(
                "kvferry's setting 'disk' needs the setting 'lend', whose evicted values it holds"
            )

    def without_lending(self) -> "Settings":
        """For a process that is given the workers' settings, and only looks keys up."""
        return replace(self, lend=0, disk=None, disk_size=None)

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


class PromptTokens(NamedTuple):
    """Where one prompt's tokens came from."""

    in_engine: int
    served: int
    #: The store had these, but they were computed.
    too_slow: int
    missed: int


class Cache:
    """Each call takes any number of keys and gives a bool for each. Only the constructor raises."""

    def __init__(
        self, settings: Settings, log: logging.Logger, on_failure: Callable[[], object] = lambda: None
    ) -> None:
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
            disk=settings.disk,
            disk_size=settings.disk_size,
        )
        self._replicas, self._timeout = settings.replicas, settings.timeout
        self._log, self._on_failure = log, on_failure
        self._lock = threading.Lock()
        self._failures: Counter[str] = Counter()
        self._logged: dict[tuple[str, type], float] = {}
        self._causes: dict[str, str] = {}
        self._registered: list[int] = []

    def register(self, pool: Buffer | PagedCache) -> None:
        """Names memory that many calls will use. It must stay allocated until `unregister` or `close`."""
        try:
            self._registered.append(self.store.register(pool))
        except OverlapError:
            pass  # SGLang's pools can share their memory.
        except Error as error:
            self._log.warning("kvferry: RDMA will move the cache through a copy: %s", error)

    def unregister(self) -> None:
        """Takes back all the memory that `register` could give to RDMA."""
        while self._registered:
            self.store.unregister(self._registered.pop())

    def _find(self, keys: Sequence[str], most_seconds: float = math.inf) -> Steps[list[bool]]:
        """`most_seconds` shortens the timeout of each round."""
        rounds = key_rounds(keys, min(self._timeout, most_seconds))
        return [result is True for result in (yield from self._run("lookup", keys, rounds, self._exists))]

    def _save(
        self, keys: Sequence[str], values: Values, sizes: Sequence[int], groups: Sequence[str] | None = None
    ) -> Steps[list[bool]]:
        """The store evicts the values with one name in `groups` together."""
        rounds = value_rounds(keys, values, sizes, self._timeout, groups)
        return [result is None for result in (yield from self._run("save", keys, rounds, self._put))]

    def _load(self, keys: Sequence[str], buffers: Values, sizes: Sequence[int]) -> Steps[list[bool]]:
        """A value counts only if it has exactly its size."""
        rounds = value_rounds(keys, buffers, sizes, self._timeout)
        results = yield from self._run("load", keys, rounds, self._get)
        whole = [result == size for result, size in zip(results, sizes, strict=True)]
        for index in [index for index, is_whole in enumerate(whole) if not is_whole]:
            key, result = keys[index], results[index]
            if result is None:
                self.report("load", 1, f"{key} is not in the store; it may have been evicted")
            elif isinstance(result, int):
                self.report("load", 1, f"{key} has {result} bytes, and {sizes[index]} were expected")
        return whole

    def _report_prompt(
        self, model: str, tokens: PromptTokens, keys: Sequence[str], block: int
    ) -> Steps[None]:
        """`keys` has one key for each whole `block` of the missed tokens. A report that fails is dropped."""
        first_round = next(iter(key_rounds(keys, self._timeout)), None)
        with contextlib.suppress(Error):
            sent = first_round.keys if first_round else []
            yield from step(self.store._client.report_prompt(model, tokens, sent, block), self._timeout)

    report_prompt_async = awaitable(_report_prompt)
    find, find_async = blocking(_find), awaitable(_find)
    save, save_async = blocking(_save), awaitable(_save)
    load, load_async = blocking(_load), awaitable(_load)

    def clear(self, prefix: str) -> bool:
        """Removes the keys that begin with `prefix`, and returns whether the store did so."""
        pattern = "^" + re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", prefix)
        try:
            self.store._client.remove_matching(pattern, True).wait(self._timeout)
        except Error as error:
            self._log.warning("kvferry: the keys under %s were not removed: %s", prefix, error)
            return False
        return True

    def salvage(self, stage: str, error: Error, keys: Sequence[str]) -> Sequence[object]:
        """Reports a batch's failure, and returns each key's result or exception."""
        results = error.results or [error] * len(keys)
        self.report(stage, sum(isinstance(result, Error) for result in results), error)
        return results

    def report(self, stage: str, count: int, cause: object) -> None:
        self._on_failure()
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

    def _exists(self, it: Round) -> Steps[Sequence[object]]:
        return self.store._exists_batch(it.keys, lease=True, timeout=it.timeout)

    def _put(self, it: Round) -> Steps[Sequence[object]]:
        memory = _memory(it.keys, it.values)
        operation = self.store._client.put(it.keys, memory, False, self._replicas, None, [], it.groups)
        checked((yield from step(operation, it.timeout)))
        return [None] * len(it.keys)

    def _get(self, it: Round) -> Steps[Sequence[object]]:
        return self.store._get_into_batch(it.keys, it.values, timeout=it.timeout)

    def _run(
        self, stage: str, keys: Sequence[str], rounds: Iterable[Round], call: _Call
    ) -> Steps[list[object]]:
        results: list[object] = []
        for it in rounds:
            try:
                results += yield from call(it)
            except Error as error:
                results += (salvaged := self.salvage(stage, error, it.keys))
                # A silent store must cost one timeout, and not one for each round.
                if all(isinstance(result, Error) for result in salvaged):
                    break
        return results + [_NOT_TRIED] * (len(keys) - len(results))


def leading(found: Sequence[bool]) -> int:
    """How many are true before the first that is not."""
    return found.index(False) if False in found else len(found)
