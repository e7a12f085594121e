"""The scheduler's half: decides what each step loads, saves and hands over."""

import dataclasses
import uuid
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from kvferry._background import Background
from kvferry._cache import Cache, fingerprint, leading
from kvferry._errors import Error
from kvferry.vllm._messages import Chunk, Handoff, Introduction, Load, Released, Save, Step
from kvferry.vllm._metrics import Tally
from kvferry.vllm._pins import Pins
from kvferry.vllm._settings import Options

_log = init_logger("vllm.kvferry")

# A healthy master answers within this, which saves the request a whole step of waiting.
_BLOCKING_SECONDS = 0.002
# After this, computing is the better bet.
_LOOKUP_SECONDS = 2.0
_NAME_CHARACTERS = 256


@dataclass
class _Progress:
    request: Any
    #: A prefill server has this request's cache, and has yet to be asked for it.
    incoming: Handoff | None = None
    outgoing: Handoff | None = None
    job: int = -1
    offered: int = 0
    lookup: "futures.Future[list[bool]] | None" = None
    #: For each leading block, whether the store has it, or will get it from the prefill server.
    stored: list[bool] = field(default_factory=list)
    #: The block at which the last match began.
    first: int = 0
    loading: bool = False
    #: A request whose load failed is matched again, and must not try the store for ever.
    tried_store: bool = False
    saved: int = 0


class Scheduler:
    def __init__(self, config: Any, cache: Any, options: Options, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._block, self._hashed = map(int, resolve_kv_cache_block_sizes(cache, config))
        # A draft model's cache for a token depends on the next one, which a block's hash does not cover.
        speculation = config.speculative_config
        self._doubtful_blocks = int(speculation is not None and speculation.use_eagle_block_drop())
        self._requests: dict[str, _Progress] = {}
        self._workers: list[Introduction] = []
        self._saving: set[int] = set()
        self._step = Step()
        self._background = Background()
        self._cache = (
            Cache(dataclasses.replace(options.store, lend=0), _log) if options.store.master else None
        )

    def bind(self, manager: Any) -> None:
        self._manager = manager
        self._pins = Pins(manager.block_pool)

    def meet(self, workers: dict[tuple[int, int], Introduction]) -> None:
        self._workers = [workers[rank] for rank in sorted(workers)]

    def add(self, request: Any) -> None:
        progress = self._requests[request.request_id] = _Progress(request)
        params = request.kv_transfer_params or {}
        try:
            if params.get("do_remote_decode"):
                progress.outgoing = self._outgoing(request, params)
                progress.job = self._pins.new_job()
            elif params.get("do_remote_prefill"):
                progress.incoming = self._incoming(request, params)
        except ValueError as error:
            self._tally.add(failed_loads=not params.get("do_remote_decode"))
            _log.warning("kvferry: request %s is served without a hand-off: %s", request.request_id, error)

    def match(self, request: Any, computed: int) -> int | None:
        """How many tokens after `computed` can be loaded, or None while that is being looked up."""
        progress = self._requests[request.request_id]
        progress.first = computed // self._block
        if progress.incoming is not None:
            available = request.num_prompt_tokens
        elif self._cache is None or progress.tried_store or request.skip_reading_prefix_cache:
            return 0
        else:
            if progress.lookup is None:
                progress.lookup = self._background.submit(self._look_up(self._cache, self._hashes(request)))
                futures.wait([progress.lookup], _BLOCKING_SECONDS)
            if not progress.lookup.done():
                return None
            progress.stored = progress.lookup.result()
            found = leading(progress.stored[progress.first :])
            available = (progress.first + found - self._doubtful_blocks) * self._block
        # The last token is always computed, for its logits.
        return max(0, int(min(available, request.num_tokens - 1)) - computed)

    def allocated(self, request: Any, blocks: list[int], tokens: int) -> None:
        progress = self._requests[request.request_id]
        handoff, progress.incoming = progress.incoming, None
        if not tokens:
            if handoff is not None:
                self._step.declined.append(handoff)
            return
        wanted = slice(progress.first, progress.first + -(-tokens // self._block))
        if handoff is None:
            progress.tried_store = True
        else:
            progress.stored = [True] * wanted.stop
        progress.loading = True
        source = handoff or self._hashes(request)[wanted]
        self._step.loads.append(Load(request.request_id, progress.first, blocks[wanted], source))

    def plan(self, output: Any) -> Step:
        for name in output.preempted_req_ids or ():
            if (progress := self._requests.get(name)) is not None:
                progress.lookup, progress.tried_store = None, False
                # Otherwise its pinned blocks might be the ones that it needs to go on.
                self._withdraw(progress, "the prefill server preempted the request")
        for name, scheduled in output.num_scheduled_tokens.items():
            progress = self._requests[name]
            computed = min(
                progress.request.num_computed_tokens + scheduled, progress.request.num_prompt_tokens
            )
            self._plan_chunk(progress, computed)
            self._plan_save(progress, computed)
        step, self._step = self._step, Step()
        return step

    def update(self, output: Any) -> None:
        for name in output.finished_recving or ():
            if name in self._requests:
                self._requests[name].loading = False
        if isinstance(released := output.kv_connector_worker_meta, Released):
            self._pins.release(released.jobs, len(self._workers))
            self._saving = {job for job in self._saving if job in self._pins}

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what a decode server needs to fetch this request's cache."""
        progress = self._requests.pop(request.request_id, None)
        if progress is None:
            return None
        if progress.loading:
            self._step.cancelled.append(request.request_id)
        if progress.incoming is not None:
            self._step.declined.append(progress.incoming)
        if progress.outgoing is None:
            return None
        aborted = str(request.get_finished_reason()) in ("abort", "error")
        self._withdraw(progress, "the prefill request was aborted", even_if_whole=aborted)
        senders = [worker.sender for worker in self._workers]
        return {"do_remote_prefill": True, "kvferry_id": progress.outgoing.name, "kvferry_workers": senders}

    @property
    def busy(self) -> bool:
        return bool(self._pins or self._step.withdrawn)

    @property
    def saving(self) -> bool:
        return bool(self._saving)

    def clear(self) -> bool:
        if self._cache is None:
            return True
        if self._saving:
            _log.warning("kvferry: the store was not cleared, because saves are under way; try again")
            return False
        try:
            self._cache.store.clear(force=True)
        except Error as error:
            _log.warning("kvferry: the store was not cleared: %s", error)
            return False
        return True

    def close(self) -> None:
        self._background.close()
        if self._cache is not None:
            self._cache.close()

    def _outgoing(self, request: Any, params: dict[str, Any]) -> Handoff:
        if not self._options.prefills:
            raise ValueError("only a server with the kv_role 'kv_producer' prefills for others")
        return Handoff(_name(params.get("kvferry_id", uuid.uuid4().hex)), _prompt(request))

    def _incoming(self, request: Any, params: dict[str, Any]) -> Handoff:
        senders = params.get("kvferry_workers")
        if not isinstance(senders, list) or not all(isinstance(sender, str) for sender in senders):
            raise ValueError("its kv_transfer_params are not those that a kvferry prefill server returned")
        if len(senders) != len(self._workers):
            raise ValueError(
                f"the prefill server has {len(senders)} workers and this one {len(self._workers)}"
            )
        return Handoff(_name(params.get("kvferry_id")), _prompt(request), tuple(senders))

    def _hashes(self, request: Any) -> list[str]:
        """Of the prompt's whole blocks. Each covers all before it, with any adapter, image or salt."""
        each = self._block // self._hashed
        chained = request.block_hashes[each - 1 : request.num_prompt_tokens // self._hashed : each]
        return [it.hex() for it in chained]

    async def _look_up(self, cache: Cache, hashes: list[str]) -> list[bool]:
        if not hashes:
            return []
        prefixes = {worker.key_prefix for worker in self._workers}
        keys = [prefix + it for it in hashes for prefix in prefixes]
        timeout = min(_LOOKUP_SECONDS, self._options.store.timeout)
        try:
            found = await cache.store.exists_batch_async(keys, lease=True, timeout=timeout)
        except Error as error:
            self._tally.add(failed_lookups=1)
            cache.report("lookup", len(keys), error)
            return []
        return [all(found[start : start + len(prefixes)]) for start in range(0, len(keys), len(prefixes))]

    def _blocks(self, request: Any) -> list[int]:
        return list(self._manager.get_block_ids(request.request_id)[0])

    def _plan_chunk(self, progress: _Progress, computed: int) -> None:
        if progress.outgoing is None or progress.job not in self._pins:
            return
        whole = computed == progress.request.num_prompt_tokens
        end = -(-computed // self._block) if whole else computed // self._block
        if end <= progress.offered:
            return
        if not progress.offered:
            self._step.offered[progress.job] = progress.outgoing
        blocks = self._blocks(progress.request)[progress.offered : end]
        self._pins.pin(progress.job, blocks)
        self._step.chunks.append(Chunk(progress.job, progress.offered, blocks))
        progress.offered = end

    def _withdraw(self, progress: _Progress, reason: str, *, even_if_whole: bool = False) -> None:
        if progress.outgoing is None or progress.job not in self._pins:
            return
        if progress.offered * self._block >= progress.request.num_prompt_tokens and not even_if_whole:
            return
        if not progress.offered:
            self._step.offered[progress.job] = progress.outgoing
        self._step.withdrawn[progress.job] = reason
        progress.job = -1

    def _plan_save(self, progress: _Progress, computed: int) -> None:
        # A block's hash may come a step after its tokens.
        end = min(computed, len(progress.request.block_hashes) * self._hashed) // self._block
        if self._cache is None or not self._options.saves or end <= progress.saved:
            return
        request = progress.request
        # A block that is computed although the store listed it may be one that failed to load.
        stored = progress.stored[: -(-request.num_computed_tokens // self._block)]
        new = [n for n in range(progress.saved, end) if n >= len(stored) or not stored[n]]
        progress.saved = end
        if new:
            blocks, hashes = self._blocks(request), self._hashes(request)
            save = Save(self._pins.new_job(), [blocks[n] for n in new], [hashes[n] for n in new])
            self._pins.pin(save.job, save.blocks)
            self._saving.add(save.job)
            self._step.saves.append(save)


def _name(given: object) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= _NAME_CHARACTERS:
        raise ValueError(f"kvferry_id must be text of 1 to {_NAME_CHARACTERS} characters")
    return given


def _prompt(request: Any) -> str:
    # A name can be pointed at other weights.
    adapter = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
    media = [feature.identifier for feature in request.mm_features or ()]
    return fingerprint(
        request.num_prompt_tokens, request.prompt_token_ids, adapter, media, request.cache_salt
    )
