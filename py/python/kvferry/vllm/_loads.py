"""Decides what a request loads from the store: its longest hit, unless computing that would be faster."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from kvferry._background import Background
from kvferry._cache import Cache, PromptTokens
from kvferry.vllm._costs import NOISE_SECONDS, ComputeCost, LoadCost
from kvferry.vllm._groups import NULL_BLOCK, Groups
from kvferry.vllm._lookup import Found, Lookup
from kvferry.vllm._messages import Keys, Report, Values
from kvferry.vllm._metrics import Tally
from kvferry.vllm._naming import Naming
from kvferry.vllm._pacing import margin
from kvferry.vllm._probe import Probe
from kvferry.vllm._progress import Attempt, Progress
from kvferry.vllm._workers import Workers

#: How long a request waits for a master that has left the last lookup unanswered.
_SILENT_MASTER_SECONDS = 0.005


class Loads:
    def __init__(
        self,
        cache: Cache,
        background: Background,
        groups: Groups,
        naming: Naming,
        workers: Workers,
        tally: Tally,
    ) -> None:
        self._cache, self._background = cache, background
        self._groups, self._naming, self._tally = groups, naming, tally
        self.lookup = Lookup(cache, background, workers.components)
        self._compute, self._load = ComputeCost(), LoadCost(workers.count)
        self._probe = Probe(cache, background, self._load)
        self._is_master_silent = False

    def timed(self, chunks: list[tuple[int, int]]) -> tuple[int, int] | None:
        """What to time of a step that computes these ranges of prompts. Until one is, every hit is loaded."""
        tokens = sum(end - start for start, end in chunks)
        if not tokens or not self._compute.is_worth_timing(tokens):
            return None
        return tokens, sum((end - start) * (start + end) // 2 for start, end in chunks) // tokens

    def hear(self, report: Report) -> None:
        for step in report.steps:
            self._compute.measured(*step)
        # The request has waited for its slowest worker, so that one counts last.
        for it in sorted(report.loads, key=lambda it: it.is_late):
            self._load.measured(it.tried, it.seconds, is_late=it.is_late)

    def keys(self, progress: Progress, tokens: int, prefix: str | None = None) -> list[Keys]:
        """For each group, those of all its blocks within so many tokens."""
        sizes = self._groups.sizes
        by_size = {it: self._naming.keys(progress, range(tokens // it), it, prefix) for it in set(sizes)}
        return [by_size[it] for it in sizes]

    async def look_up(
        self, progress: Progress, attempt: Attempt, tokens: int, prefixes: tuple[str, str]
    ) -> list[Found]:
        """Runs in the background. `prefixes` are the model's and the request's."""
        keys = self.keys(progress, tokens, prefixes[1])
        attempt.asked, attempt.asked_at = keys, time.monotonic()
        found = await self.lookup.find(prefixes[0], keys)
        self._is_master_silent &= time.monotonic() - attempt.asked_at > margin(0)
        return found

    def stops_waiting(self, progress: Progress, computed: int) -> bool:
        """Whether the request has waited so long for its lookup that it should be computed."""
        attempt, limit = progress.attempt, margin(self._compute.of(computed, progress.request.num_tokens))
        if self._is_master_silent and limit < math.inf:
            limit = _SILENT_MASTER_SECONDS
        if not attempt.tried_store and attempt.asked_at and time.monotonic() > attempt.asked_at + limit:
            self._is_master_silent = attempt.tried_store = True
            self._tally.add(skipped_loads=1)
        return attempt.tried_store

    def hit(self, progress: Progress, computed: int, most: int) -> int:
        """The length to load up to."""
        attempt, groups = progress.attempt, self._groups
        length = groups.longest_hit(attempt.stored, computed, most)
        self._ask_for_state(progress.request, attempt, computed, length)
        if length <= computed:
            return 0
        blocks, seconds = (
            sum(map(len, groups.needed(computed, length))),
            self.compute_seconds(computed, length),
        )
        if self._load.of(blocks) <= seconds + NOISE_SECONDS:
            return length
        attempt.tried_store = True
        self._tally.add(skipped_loads=1)
        self._probe.skipped(self.values(progress, computed, length, has_blocks=False), seconds)
        return 0

    def report(self, progress: Progress, model: str) -> None:
        """Tells the master what became of a prompt. Call it before the prompt's first step."""
        request, attempt, groups = progress.request, progress.attempt, self._groups
        total = request.num_prompt_tokens
        start = min(request.num_computed_tokens, total)
        in_engine = start if progress.in_engine is None else min(progress.in_engine, start)
        if attempt.stored:
            stored = max(start, groups.longest_hit(attempt.stored, start, total - 1))
        else:
            # A lookup that was given up has found nothing in time.
            stored = total if attempt.tried_store else start
        tokens = PromptTokens(in_engine, start - in_engine, stored - start, total - stored)
        self._background.submit(self._send_report(model, tokens, attempt.asked, stored))

    async def _send_report(self, model: str, tokens: PromptTokens, asked: Sequence[Keys], start: int) -> None:
        """Runs in the background. The missed tokens begin at `start`."""
        group = next(iter(self._groups.attending), 0)
        size, keys = self._groups.sizes[group], []
        if asked:
            keys = self.lookup.one_key_each(
                asked[group], group, range(-(-start // size), asked[group].blocks)
            )
        await self._cache.report_prompt_async(model, tokens, keys, size)

    def compute_seconds(self, start: int, end: int) -> float:
        return self._compute.of(start, end)

    def values(self, progress: Progress, start: int, end: int, *, has_blocks: bool = True) -> list[Values]:
        assert progress.attempt.lookup is not None
        groups, found, values = self._groups, progress.attempt.lookup.result(), []
        tables = groups.tables(progress.request) if has_blocks else None
        for group, needed in enumerate(groups.needed(start, end)):
            for kinds, run in itertools.groupby(needed, found[group].__getitem__):
                assert kinds is not None
                places = list(run)
                blocks = [tables[group][it].block_id if tables else NULL_BLOCK for it in places]
                values.append(
                    Values(group, blocks, self._naming.keys(progress, places, groups.sizes[group]), kinds)
                )
        return values

    def _ask_for_state(self, request: Any, attempt: Attempt, computed: int, hit: int) -> None:
        """Has vLLM end a step where the stored attention does, so that the state there gets saved."""
        if self._groups.recurrent and self._groups.attending:
            most, groups = request.num_tokens - 1, self._groups.attending
            if (shared := self._groups.longest_hit(attempt.stored, computed, most, groups)) > hit:
                request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared)
