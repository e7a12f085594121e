"""The scheduler's half: decides what each step loads, saves and hands over."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from kvferry._background import Background
from kvferry._cache import Cache, fingerprint
from kvferry.vllm import _params, _releases
from kvferry.vllm._admission import Admission
from kvferry.vllm._engine_core import Engine
from kvferry.vllm._events import Events
from kvferry.vllm._groups import NULL_BLOCK, Groups, Page
from kvferry.vllm._loads import Loads
from kvferry.vllm._lookup import Found
from kvferry.vllm._messages import (
    Adapter,
    Chunk,
    Handoff,
    Introduction,
    Load,
    Report,
    Save,
    Step,
    Values,
    Wanted,
    place_number,
)
from kvferry.vllm._metrics import Tally
from kvferry.vllm._naming import Naming
from kvferry.vllm._pins import Pins
from kvferry.vllm._progress import Attempt, Progress
from kvferry.vllm._prompt import Prompt
from kvferry.vllm._saves import Saves
from kvferry.vllm._settings import Options
from kvferry.vllm._weights import Weights
from kvferry.vllm._workers import Workers

_log = init_logger("vllm.kvferry")

# A healthy master answers within this, which saves the request a whole step of waiting.
_BLOCKING_SECONDS = 0.002
#: So many of a model's name are within the master's limit, whichever they are.
_NAME_CHARACTERS = 256
_UNNAMED = "its weights are still being hashed, or have changed under the request"


class Scheduler:
    def __init__(self, config: Any, cache: Any, options: Options, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._block, self._hashed = map(int, resolve_kv_cache_block_sizes(cache, config))
        self._config, self._cache_config = config, cache
        self._saves_answers = _releases.decodes_as_it_prefills(config, cache)
        self._requests: dict[str, Progress] = {}
        self._reuses_at_once = _releases.warns_before_writing(cache)
        #: The job of each outgoing hand-off that has not ended, by its name.
        self._offers: dict[str, int] = {}
        self._step = Step()
        #: Made when the first request ends, if vLLM publishes events.
        self._events: Events | None = None
        self._cache = None
        if options.store.master:
            settings = options.store.without_lending()
            self._cache = Cache(settings, _log, on_failure=lambda: tally.add(failed_lookups=1))
            self._cache.store._client.begin_reporting_prompts()
        self._model_name = str(config.model_config.served_model_name)[:_NAME_CHARACTERS]
        self._background = Background()
        self._engine = Engine(config, is_saving=lambda: self.saving)
        self._weights = Weights(self._engine)
        self._workers = Workers(options.workers, config.parallel_config.pipeline_parallel_size, self._weights)

    def bind(self, manager: Any) -> None:
        self._manager = manager
        self._pins = Pins(manager.block_pool)
        self._saves = Saves(manager, self._pins, self._revoke)
        self._groups = Groups(self._config, self._cache_config, manager, self._block)
        self._admission = Admission(self._config, self._cache_config, self._groups, self._options.workers)
        self._naming = Naming(self._config, self._engine, self._weights, self._workers, self._groups.held)

    @functools.cached_property
    def _loads(self) -> Loads:
        """It needs a store, and the workers' introductions."""
        assert self._cache is not None
        return Loads(self._cache, self._background, self._groups, self._naming, self._workers, self._tally)

    def add(self, request: Any) -> None:
        if self._engine.shares_model and not self._requests:
            self._weights.may_change()
        progress = self._requests[request.request_id] = Progress(request)
        is_prefill = bool((request.kv_transfer_params or {}).get("do_remote_decode"))
        try:
            params = _params.read(request, self._options)
        except ValueError as error:
            self._tally.add(failed_loads=not is_prefill)
            _log.warning("kvferry: request %s is served without a hand-off: %s", request.request_id, error)
            params = _params.Params()
        progress.uses_store = params.uses_store and self._cache is not None
        progress.incoming, progress.outgoing = params.incoming, params.outgoing
        # The workers learn of a hand-off at once, and renew it while its request waits in the queue.
        if progress.incoming is not None:
            self._step.claimed[request.request_id] = progress.incoming
            self._admission.expect(request.request_id)
        if progress.outgoing is not None:
            progress.job = self._pins.new_job()
            self._step.queued[progress.job] = progress.outgoing.name
            self._offers.setdefault(progress.outgoing.name, progress.job)
        if params.released in self._offers:
            self._step.withdrawn[self._offers[params.released]] = "the router released the hand-off"

    def may_load(self, request: Any) -> bool:
        progress = self._requests[request.request_id]
        has_blocks = request.num_tokens >= self._block
        return progress.incoming is not None or (has_blocks and self._may_look_up(progress))

    def match(self, request: Any, computed: int) -> int | None:
        """How many tokens after `computed` can be loaded, or None while the request has to wait."""
        progress = self._requests[request.request_id]
        if (attempt := self._naming.identify(progress)) is None:
            return None
        attempt.first = computed // self._block
        if not (progress.uses_store or progress.incoming or progress.outgoing):
            return 0
        prefix = self._naming.prefix(attempt)
        if attempt.lookup is None:
            if progress.prompt is not None:
                progress.prompt.catch_up()
            asks_store = progress.incoming is None and self._may_look_up(progress)
            model = self._naming.model_prefix
            asked = (self._loads, (model, prefix)) if asks_store and model and prefix else None
            attempt.lookup = self._background.submit(self._look_up(progress, attempt, asked))
            futures.wait([attempt.lookup], _BLOCKING_SECONDS)
        if not attempt.lookup.done():
            return 0 if attempt.asked_at and self._loads.stops_waiting(progress, computed) else None
        if (error := attempt.lookup.exception()) is not None:
            _log.warning("kvferry: request %s shares no KV: %r", request.request_id, error)
            attempt.origin = None
            return 0
        attempt.stored = [[kinds is not None for kinds in it] for it in attempt.lookup.result()]
        if prefix is None:
            return 0
        # The last token is always computed, for its logits.
        most = request.num_tokens - 1
        if progress.incoming is not None:
            length = min(self._groups.handoff_length(request.num_prompt_tokens), most)
        elif attempt.tried_store or not attempt.stored:
            length = 0
        else:
            length = self._loads.hit(progress, computed, most)
        tokens = max(0, length - computed)
        return None if tokens and not self._admission.admits(request) else tokens

    def allocated(self, request: Any, tokens: int) -> None:
        progress = self._requests[request.request_id]
        attempt, handoff, progress.incoming = progress.attempt, progress.incoming, None
        self._naming.allocated(progress)
        if progress.in_engine is None and tokens:
            progress.in_engine = attempt.first * self._block
        progress.is_reported |= handoff is not None and tokens > 0
        if handoff is not None and progress.prompt is not None:
            # The prefill server saves the prompt's whole blocks.
            whole = progress.prompt.whole_blocks * self._block
            attempt.stored = [[True] * (whole // size) for size in self._groups.sizes]
        if not tokens:
            if handoff is not None:
                self._decline(request.request_id, attempt)
            return
        progress.loading, start = True, attempt.first * self._block
        if handoff is None:
            attempt.tried_store = True
            self._step.loads.append(self._load_from_store(progress, start, start + tokens))
        else:
            # If the hand-off fails, the next match asks the store.
            attempt.lookup = None
            self._step.loads.append(self._load_from_prefill(progress, handoff, start, start + tokens))

    def plan(self, output: Any) -> Step:
        for name in output.preempted_req_ids or ():
            if (progress := self._requests.get(name)) is not None:
                # Otherwise its pinned blocks might be the ones that it needs to go on.
                self._withdraw(progress, "the prefill server preempted the request")
        if output.num_scheduled_tokens:
            self._weights.refresh()
        offers = output.kv_connector_block_state.boundary_state_offloads
        for name, scheduled in output.num_scheduled_tokens.items():
            self._plan_request(self._requests[name], scheduled, offers.get(name, ()))
        step, self._step = self._step, Step()
        if self._cache is not None and self._workers.are_known and not self._options.always_load:
            step.timed = self._loads.timed(self._prompt_chunks(output))
        self._workers.add_questions(step)
        self._poll_events()
        return step

    def update(self, output: Any) -> None:
        for name in output.finished_recving or ():
            if name in self._requests:
                self._requests[name].loading = False
        if isinstance(report := output.kv_connector_worker_meta, Report):
            self._workers.hear(report)
            if report.steps or report.loads:
                self._loads.hear(report)
            self._admission.hear(report.started)
            self._pins.release(report.released, self._options.workers)
            if report.released:
                self._saves.forget_released()
                self._offers = {name: job for name, job in self._offers.items() if job in self._pins}
        self._poll_events()

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what a decode server needs to fetch this request's cache."""
        progress = self._requests.pop(request.request_id, None)
        if progress is None:
            return None
        self._admission.forget(request.request_id)
        attempt, ending = progress.attempt, str(request.get_finished_reason())
        has_run = attempt.recorded is not None and attempt.preemptions == request.num_preemptions
        if has_run and ending != "error":
            self._plan_save(progress, _accepted(request), self._groups.states(request, _accepted(request)))
            self._plan_events(progress)
        if attempt.is_deferred:
            self._tally.add(skipped_saves=1)
        if progress.loading:
            self._step.cancelled.append(request.request_id)
        if progress.incoming is not None:
            self._step.declined.append(request.request_id)
        if progress.outgoing is None:
            return None
        aborted = ending in ("abort", "error")
        self._withdraw(progress, "the prefill request was aborted", even_if_whole=aborted)
        if not self._workers.are_known:
            return None
        return _params.for_decode(progress.outgoing, self._workers.senders)

    @property
    def busy(self) -> bool:
        return bool(self._pins or self._step.withdrawn or self._events)

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    @property
    def is_reclaiming(self) -> bool:
        """Whether revoked saves are about to give blocks back, so that no request need be preempted."""
        return self._saves.are_stopping

    def clear(self, introduce: Callable[[Any], list[Introduction]]) -> bool:
        """Removes the keys of this server's weights. `introduce` is called with each of vLLM's workers."""
        # A pause clears caches in case the weights change. If they do, so do the keys.
        if self._cache is None or self._engine.is_pausing:
            return True
        self._workers.meet(it for answer in self._engine.ask_workers(introduce) for it in answer)
        if not self._engine.is_asleep:
            self._weights.refresh()
        prefix = self._naming.model_prefix
        if self._saves or prefix is None:
            why = "saves are under way" if self._saves else "the weights have not been hashed yet"
            _log.warning("kvferry: the store was not cleared, because %s; try again", why)
            return False
        return self._cache.clear(prefix)

    def close(self) -> None:
        self._engine.close()
        self._background.close()
        if self._cache is not None:
            self._cache.close()

    def _may_look_up(self, progress: Progress) -> bool:
        return progress.uses_store and not _releases.may_not_load(progress.request)

    def _prompt_chunks(self, output: Any) -> list[tuple[int, int]]:
        requests = (
            (self._requests[name].request, count) for name, count in output.num_scheduled_tokens.items()
        )
        return [
            (it.num_computed_tokens, it.num_computed_tokens + count)
            for it, count in requests
            if it.num_computed_tokens < it.num_prompt_tokens
        ]

    async def _look_up(
        self, progress: Progress, attempt: Attempt, asked: tuple[Loads, tuple[str, str]] | None
    ) -> list[Found]:
        """Runs in the background. It names the prompt, and with `asked` looks it up under those prefixes."""
        if (prompt := progress.prompt) is None:
            sizes, unit = (self._block, self._hashed), self._workers.unit
            prompt = Prompt(progress.request, self._config, sizes, unit, grows=self._saves_answers)
            progress.digest = prompt.digest() if progress.incoming or progress.outgoing else ""
            progress.prompt = prompt
        if asked is None:
            return []
        return await asked[0].look_up(progress, attempt, prompt.whole_blocks * self._block, asked[1])

    def _load_from_store(self, progress: Progress, start: int, end: int) -> Load:
        values, seconds = self._loads.values(progress, start, end), self._loads.compute_seconds(start, end)
        return Load(
            progress.request.request_id, values, _adapter(progress), self._groups.keeps_partial_loads, seconds
        )

    def _load_from_prefill(self, progress: Progress, handoff: Handoff, start: int, end: int) -> Load:
        request, groups = progress.request, self._groups
        offered_from = groups.dropped(groups.handoff_length(request.num_prompt_tokens))
        wanted = [
            Wanted(places.start, [table[it].block_id for it in places], dropped, end)
            for places, table, dropped in zip(
                groups.needed(start, end), groups.tables(request), offered_from, strict=True
            )
        ]
        source = replace(handoff, content=self._content(progress)), wanted
        return Load(request.request_id, source, _adapter(progress), groups.keeps_partial_loads)

    def _content(self, progress: Progress) -> str:
        return self._naming.content(progress, self._groups.handoff_length(progress.request.num_prompt_tokens))

    def _decline(self, name: str, attempt: Attempt) -> None:
        self._step.declined.append(name)
        self._admission.forget(name)
        if self._naming.prefix(attempt) is None:
            self._tally.add(failed_loads=1)
            _log.warning("kvferry: this server takes no hand-off, since %s", _UNNAMED)

    def _plan_request(
        self, progress: Progress, scheduled: int, offers: Sequence[tuple[int, int, int]]
    ) -> None:
        request, attempt = progress.request, progress.attempt
        before = request.num_computed_tokens
        if progress.uses_store and not progress.is_reported and self._workers.are_known:
            self._loads.report(progress, self._model_name)
        progress.is_reported = True
        if attempt.recorded is None and attempt.stored:
            # A block that is computed although the store listed it may be one that failed to load.
            sizes = self._groups.sizes
            attempt.stored = [
                it[: -(-before // size)] for it, size in zip(attempt.stored, sizes, strict=True)
            ]
        self._naming.scheduled(progress, (before + scheduled) // self._block, [it[1] for it in offers])
        computed = min(before + scheduled, request.num_prompt_tokens)
        states = self._groups.states(request, before, offers)
        self._plan_chunk(progress, computed, states)
        self._plan_save(progress, max(computed, _accepted(request)), states)

    def _plan_chunk(self, progress: Progress, computed: int, states: dict[Page, int]) -> None:
        if progress.outgoing is None or progress.job not in self._pins or progress.unoffered == []:
            return
        request, groups = progress.request, self._groups
        if progress.attempt.origin is None or self._weights.name is None:
            self._withdraw(progress, f"the prefill server cannot name the KV, since {_UNNAMED}")
            return
        if progress.unoffered is None:
            progress.unoffered = groups.handoff_pages(request.num_prompt_tokens)
        tables, blocks = groups.tables(request), []
        for page in progress.unoffered:
            is_state = page.group in groups.recurrent
            # The state at this step's end may be known only at the next step.
            if page.due > computed or (page.due == computed and is_state and page not in states):
                break
            blocks.append(
                states.get(page, NULL_BLOCK) if is_state else tables[page.group][page.place].block_id
            )
        if NULL_BLOCK in blocks:
            self._withdraw(progress, "the prefill server did not keep a block that decode needs")
        elif blocks or not progress.unoffered:
            self._pins.pin(progress.job, blocks)
            places = [place_number(it.group, it.place) for it in progress.unoffered[: len(blocks)]]
            del progress.unoffered[: len(blocks)]
            # An offer needs a block. If decode needs none, it declines this one.
            if not blocks:
                places, blocks = [place_number(len(tables), 0)], [NULL_BLOCK]
            chunk = Chunk(progress.job, self._content(progress), places, blocks, _adapter(progress))
            self._step.chunks.append(chunk)

    def _withdraw(self, progress: Progress, reason: str, *, even_if_whole: bool = False) -> None:
        if progress.outgoing is None or progress.job not in self._pins:
            return
        if progress.unoffered == [] and not even_if_whole:
            return
        self._step.withdrawn[progress.job] = reason
        progress.job = -1

    def _plan_save(self, progress: Progress, computed: int, states: dict[Page, int]) -> None:
        attempt, prompt = progress.attempt, progress.prompt
        if (
            not (states or computed // self._block > attempt.saved)
            or not progress.uses_store
            or prompt is None
        ):
            return
        if attempt.generation != self._weights.generation or self._naming.prefix(attempt) is None:
            return
        prompt.catch_up()
        end = max(attempt.saved, min(computed // self._block, prompt.whole_blocks))
        pages = [
            it
            for it in states.keys() - attempt.saved_states
            if it.place < prompt.whole_blocks and not attempt.is_stored(it.group, it.place)
        ]
        attempt.saved_states.update(pages)
        if not self._saves.has_room:
            # Blocks of attention can wait, and vLLM is about to drop these states.
            self._tally.add(skipped_saves=bool(pages))
            attempt.is_deferred = attempt.is_deferred or bool(self._unsaved(progress, end))
            return
        unsaved = self._unsaved(progress, end)
        for page in sorted(pages):
            unsaved.setdefault(page.group, {})[page.place] = states[page]
        attempt.saved, attempt.is_deferred = end, False
        # A job is revoked when its request has dropped any of its blocks. So there is one for those that it
        # keeps, one for the last window or state, which a hit needs too, and one for the earlier ones.
        jobs: tuple[list[Values], ...] = [], [], []
        for group, needed in enumerate(self._groups.needed(0, end * self._block)):
            for is_needed, places in itertools.groupby(unsaved.get(group, ()), needed.__contains__):
                values = self._values(progress, group, {it: unsaved[group][it] for it in places})
                jobs[0 if group in self._groups.keeping else 1 if is_needed else 2].append(values)
        for values_of_job in filter(None, jobs):
            job = self._saves.add([block for it in values_of_job for block in it.blocks])
            progress.saves.append(job)
            self._step.saves.append(Save(job, values_of_job, _adapter(progress)))
            self._loads.lookup.announce(self._naming.model_prefix or "")

    def _plan_events(self, progress: Progress) -> None:
        request, attempt, sizes = progress.request, progress.attempt, self._groups.sizes
        # vLLM rewrites the hashes of a streaming request.
        if not (self._manager.block_pool.enable_kv_cache_events and progress.uses_store) or request.resumable:
            return
        if (
            progress.prompt is None
            or attempt.generation != self._weights.generation
            or not self._naming.prefix(attempt)
        ):
            return
        if self._events is None:
            self._events = Events(
                self._manager, sizes, self._background, self._loads.lookup, self._engine.wake
            )
        self._poll_events()
        if tokens := self._block * min(
            progress.prompt.whole_blocks, len(request.block_hashes) * self._hashed // self._block
        ):
            self._events.ended(request, self._loads.keys(progress, tokens), progress.saves)

    def _poll_events(self) -> None:
        if self._events is not None:
            self._events.poll(self._weights.generation, self._pins.__contains__)

    def _values(self, progress: Progress, group: int, blocks: dict[int, int]) -> Values:
        """`blocks` has a block's id for each place. All values for the same tokens are evicted together."""
        size = self._groups.sizes[group]
        keys = self._naming.keys(progress, blocks, size)
        ends = self._naming.keys(progress, [it * size // self._block for it in blocks], self._block).hashes
        each, model = self._block // keys.unit, fingerprint(keys.prefix)[:8]
        return Values(
            group, list(blocks.values()), keys, (), [model + it[:24] for it in ends[each - 1 :: each]]
        )

    def _unsaved(self, progress: Progress, end: int) -> dict[int, dict[int, int]]:
        """For each group of attention that has any, the blocks by place that the store lacks up to `end`."""
        attempt, tables, unsaved = progress.attempt, self._groups.tables(progress.request), {}
        for group in self._groups.attending:
            each, table = self._block // self._groups.sizes[group], tables[group]
            if blocks := {
                place: table[place].block_id
                for place in range(attempt.saved * each, end * each)
                if table[place].block_id != NULL_BLOCK and not attempt.is_stored(group, place)
            }:
                unsaved[group] = blocks
        return unsaved

    def _revoke(self, job: int) -> bool:
        # A request's last save waits here for the next step, which would begin it after reusing its blocks.
        if unsent := [it for it in self._step.saves if it.job == job]:
            self._step.saves.remove(unsent[0])
            self._tally.add(skipped_saves=1)
            return True
        self._step.revoked.append(job)
        return self._reuses_at_once


def _accepted(request: Any) -> int:
    """The tokens whose KV is final, without rejected drafts and those of the steps in flight."""
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def _adapter(progress: Progress) -> Adapter | None:
    assert progress.attempt.origin is not None
    return progress.attempt.origin.adapter
