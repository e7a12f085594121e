"""Asks the store which blocks of a prompt it has, and which division into pipeline stages saved each.

A value has the layers of one stage. A server with several stages lists their components under a key of its
own, so that other servers know which values to look for. They load a part of a value, or several together.
"""

import contextlib
import json
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from kvferry._background import Background
from kvferry._cache import Cache, fingerprint
from kvferry._errors import Error
from kvferry.vllm._components import Component, Kind, kinds_of
from kvferry.vllm._messages import Keys

#: After this, computing is the better bet.
_SECONDS = 2.0
_MOST_STAGES = 16
#: How often a server that saves puts its list again, in case the store has lost it.
_ANNOUNCE_SECONDS = 1.0
_INSPECTED_KEYS = 8192

#: For each block of one group, the kinds of the values that have it, or None if the store lacks any.
Found = list[list[Kind] | None]


class Lookup:
    def __init__(self, cache: Cache, background: Background, stages: list[list[Component]]) -> None:
        self._cache, self._background = cache, background
        self._components = {it.name: it for stage in stages for it in stage}
        self._own = [[it.name for it in stage] for stage in stages]
        self._model = fingerprint(sorted((it.name, it.form) for it in self._components.values()))
        #: The divisions that are always looked for: this server's, and that of a server with one stage.
        self._usual = [self._kinds(self._own), *([self._kinds([list(self._components)])] * (len(stages) > 1))]
        #: Those that other servers have listed, by their number of stages. A list that is of no use is empty.
        self._listed: dict[int, list[Kind]] = {}
        self._announced = -math.inf

    def announce(self, model_prefix: str) -> None:
        if len(self._own) > 1 and time.monotonic() > self._announced + _ANNOUNCE_SECONDS:
            self._announced, listed = time.monotonic(), json.dumps(self._own).encode()
            key = self._key(model_prefix, len(self._own))
            self._background.submit(self._cache.save_async([key], [listed], [len(listed)]))

    async def find(self, model_prefix: str, keys: Sequence[Keys]) -> list[Found]:
        """`keys` has all whole blocks of each group."""
        found: list[Found] = [[None] * it.blocks for it in keys]
        lists = {stages: self._key(model_prefix, stages) for stages in range(2, _MOST_STAGES + 1)}
        answers = await self._ask(self._lease, self._divisions, keys, found, list(lists.values()))
        present = [stages for stages, answer in zip(lists, answers, strict=True) if answer]
        self._listed = {stages: it for stages, it in self._listed.items() if stages in present}
        new = {stages: await self._read(lists[stages]) for stages in present if stages not in self._listed}
        self._listed |= {stages: it for stages, it in new.items() if it is not None}
        if divisions := [it for it in new.values() if it]:
            await self._ask(self._lease, divisions, keys, found, [])
        return found

    async def inspect(self, keys: Sequence[Keys]) -> list[Found]:
        """Like `find`, but it counts as no use of the values, and raises if the master does not answer."""
        found: list[Found] = [[None] * it.blocks for it in keys]
        await self._ask(self._locate, self._divisions, keys, found, [])
        return found

    def one_key_each(self, keys: Keys, group: int, blocks: range) -> list[str]:
        """For each of a group's blocks, the first of the keys that this server would save it under."""
        kind = next(it for it in self._usual[0] if it.family.group == group)
        return keys.of(kind, [(0, 0)], blocks)

    @property
    def _divisions(self) -> list[list[Kind]]:
        return [*self._usual, *(it for it in self._listed.values() if it)]

    async def _lease(self, keys: list[str]) -> list[bool]:
        return await self._cache.find_async(keys, _SECONDS)

    async def _locate(self, keys: list[str]) -> list[bool]:
        answers: list[bool] = []
        for start in range(0, len(keys), _INSPECTED_KEYS):
            part = keys[start : start + _INSPECTED_KEYS]
            answers += (
                it is not None for it in await self._cache.store.locate_batch_async(part, timeout=_SECONDS)
            )
        return answers

    async def _ask(
        self,
        exist: Callable[[list[str]], Awaitable[list[bool]]],
        divisions: list[list[Kind]],
        keys: Sequence[Keys],
        found: list[Found],
        more: list[str],
    ) -> list[bool]:
        """Adds to `found`, and returns the answers for `more`."""
        asked = [
            [keys[it.family.group].of_all(it, range(keys[it.family.group].blocks)) for it in kinds]
            for kinds in divisions
        ]
        answers = await exist([*more, *(key for it in asked for own in it for key in own)])
        rest = np.array(answers[len(more) :], bool)
        for kinds, own in zip(divisions, asked, strict=True):
            whole = [np.ones(it.blocks, bool) for it in keys]
            for kind, count in zip(kinds, map(len, own), strict=True):
                if count:
                    whole[kind.family.group] &= rest[:count].reshape(len(whole[kind.family.group]), -1).all(1)
                rest = rest[count:]
            for group, is_whole in enumerate(whole):
                needed = [it for it in kinds if it.family.group == group]
                found[group] = [
                    needed if old is None and new else old
                    for old, new in zip(found[group], is_whole.tolist(), strict=True)
                ]
        return answers[: len(more)]

    async def _read(self, key: str) -> list[Kind] | None:
        """None if the store did not answer."""
        try:
            listed = await self._cache.store.get_async(key, timeout=_SECONDS)
        except Error:
            return None
        with contextlib.suppress(TypeError, ValueError):
            stages = json.loads(listed)
            if stages != self._own and sorted(name for it in stages for name in it) == sorted(
                self._components
            ):
                return self._kinds(stages)
        return []

    def _kinds(self, stages: list[list[str]]) -> list[Kind]:
        return [kind for stage in stages for kind in kinds_of(self._components[name] for name in stage)]

    def _key(self, model_prefix: str, stages: int) -> str:
        return f"{model_prefix}stages/{self._model}/{stages}"
