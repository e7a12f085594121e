"""A worker's half: moves the bytes, in the background."""

import asyncio
import threading
from collections import Counter
from collections.abc import Coroutine, Iterable, Mapping
from functools import partial
from typing import Any

from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from kvferry import _native
from kvferry._background import Background
from kvferry._cache import Cache, leading
from kvferry._handoff import HandoffError, Offer, Receiver, Sender, Ticket
from kvferry.vllm._fence import Fence
from kvferry.vllm._layout import Layout
from kvferry.vllm._messages import Chunk, Handoff, Introduction, Load, Released, Save, Step
from kvferry.vllm._metrics import Tally
from kvferry.vllm._settings import Options, layer_specs

_log = init_logger("vllm.kvferry")


class Worker:
    """The public methods are for vLLM's thread, and the private ones for the background loop."""

    def __init__(
        self, config: Any, cache: Any, tensors: Mapping[str, Any], options: Options, tally: Tally
    ) -> None:
        self._tensors, self._tally = tensors, tally
        self._layout = layout = Layout(config, cache, tensors)
        stage, shard = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._rank = stage * get_tp_group().world_size + shard
        # Every shard of an MLA model has the same cache, unless a draft model adds layers of another kind.
        is_shared = config.model_config.use_mla and all(
            isinstance(it, MLAAttentionSpec) for it in layer_specs(cache)
        )
        owner = f"pp{stage}" if is_shared else f"pp{stage}-tp{shard}"
        self._prefix = f"vllm/{config.model_config.model}/{layout.kind}/{owner}/"

        self._cache = Cache(options.store, _log) if options.store.master else None
        if self._cache is not None:
            for region in layout.pages.regions:
                self._cache.register(region)
        self._background = Background()
        self._fence = Fence(layout.device, self._background)
        host = _native.parse_address(options.store.address)[0].strip("[]") or get_ip()
        ends = (
            host,
            layout.pages,
            f"{layout.kind}/{self._rank}",
            options.handoff_timeout,
            options.store.devices,
            options.store.transport,
        )
        self._receiver = Receiver(*ends)
        self._sender = Sender(*ends) if options.prefills else None
        if self._sender is not None:
            self._background.submit(self._sender.start()).result()

        # Each micro-batch reports a layer when only its own tokens are written.
        self._trusts_layers = not config.parallel_config.use_ubatching
        self._step = Step()
        self._unsent: set[int] = set()
        self._offers: dict[int, Offer] = {}
        self._loads: dict[str, asyncio.Task[int]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.Lock()
        self._loaded: set[str] = set()
        self._invalid: set[int] = set()
        self._released: Counter[int] = Counter()

    def introduce(self) -> Introduction:
        return Introduction(self._prefix, self._sender.address if self._sender else None)

    def begin(self, step: Step) -> None:
        # With a draft model, a stage before the last is never told that its step has ended.
        self.end()
        self._step = step
        self._unsent = set(self._layout.indexes.values()) if step.chunks else set()
        if step.loads or step.cancelled or step.declined or step.offered or step.withdrawn:
            # The last step may still be writing to blocks that have since been given to a load.
            self._fence.then(partial(self._begin, step))

    def layer_done(self, name: str) -> None:
        if self._trusts_layers and (index := self._layout.indexes.get(name)) in self._unsent:
            self._unsent.remove(index)
            self._fence.then(partial(self._publish, self._step.chunks, [index]))

    def end(self) -> None:
        step, self._step = self._step, Step()
        # A replayed CUDA graph reports no layers, and neither does a cache that is not attention's own.
        if self._unsent:
            self._fence.then(partial(self._publish, step.chunks, sorted(self._unsent)))
            self._unsent = set()
        for save in step.saves:
            self._fence.then(partial(self._start_save, save))

    def take_loads(self) -> tuple[set[str], set[int]]:
        """The requests whose loads have ended, and those of their blocks that are not valid."""
        with self._lock:
            taken = self._loaded, self._invalid
            self._loaded, self._invalid = set(), set()
        return taken

    def take_released(self) -> Released | None:
        with self._lock:
            released, self._released = self._released, Counter()
        return Released(released) if released else None

    def close(self) -> None:
        self._fence.close()
        for end in (self._sender, self._receiver):
            if end is not None:
                self._background.submit(end.close()).result()
        self._background.close()
        if self._cache is not None:
            self._cache.close()

    def _begin(self, step: Step) -> None:
        for load in step.loads:
            task = self._loads[load.request] = asyncio.create_task(self._load(load))
            task.add_done_callback(partial(self._load_ended, load))
        for name in step.cancelled:
            if name in self._loads:
                # Not at once, so that a load which has yet to start still frees its prefill's blocks.
                asyncio.get_running_loop().call_soon(self._loads[name].cancel)
        for handoff in step.declined:
            self._spawn(self._decline(handoff))
        for job, handoff in step.offered.items():
            assert self._sender is not None
            if offer := self._sender.offer(handoff.name, handoff.prompt, partial(self._offer_ended, job)):
                self._offers[job] = offer
        for job, reason in step.withdrawn.items():
            if job in self._offers:
                self._offers[job].end(reason)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _ticket(self, handoff: Handoff) -> Ticket:
        return Ticket(handoff.senders[self._rank], handoff.name, handoff.prompt)

    async def _load(self, load: Load) -> int:
        """Returns how many leading blocks are valid."""
        if isinstance(load.source, Handoff):
            received = await self._receiver.receive(self._ticket(load.source), load.first, load.blocks)
            self._tally.add(received_bytes=received.size, overlapped_bytes=received.early)
            return len(load.blocks)
        assert self._cache is not None
        pages, size = self._layout.pages, self._layout.pages.block_bytes
        keys = [self._prefix + it for it in load.source]
        loaded = await self._cache.load_async(keys, [pages.block(n) for n in load.blocks], [size] * len(keys))
        self._tally.add(loaded_bytes=leading(loaded) * size)
        return leading(loaded)

    def _load_ended(self, load: Load, task: "asyncio.Task[int]") -> None:
        del self._loads[load.request]
        invalid = []
        if not task.cancelled():
            error = task.exception()
            invalid = load.blocks if error else load.blocks[task.result() :]
            if invalid:
                self._tally.add(failed_loads=1)
                cause = error or (self._cache and self._cache.last_cause("load"))
                _log.warning(
                    "kvferry: request %s recomputes %d blocks: %s", load.request, len(invalid), cause
                )
        with self._lock:
            self._loaded.add(load.request)
            self._invalid.update(invalid)

    async def _decline(self, handoff: Handoff) -> None:
        try:
            await self._receiver.receive(self._ticket(handoff), 0, [])
        except HandoffError as error:
            _log.debug("kvferry: a hand-off that was not needed had already failed: %s", error)

    def _publish(self, chunks: Iterable[Chunk], layers: list[int]) -> None:
        for chunk in chunks:
            if chunk.job in self._offers:
                self._offers[chunk.job].publish(chunk.first, chunk.blocks, layers)

    def _offer_ended(self, job: int, failure: str | None) -> None:
        self._offers.pop(job, None)
        if failure is not None:
            self._tally.add(unread_handoffs=1)
            _log.warning("kvferry: a prefill's blocks are freed unread: %s", failure)
        self._release(job)

    def _start_save(self, save: Save) -> None:
        self._spawn(self._save(save))

    async def _save(self, save: Save) -> None:
        assert self._cache is not None
        pages = self._layout.pages
        try:
            keys = [self._prefix + it for it in save.hashes]
            saved = await self._cache.save_async(keys, [pages.block(n) for n in save.blocks])
            self._tally.add(saved_bytes=sum(saved) * pages.block_bytes, failed_saves=not all(saved))
        finally:
            self._release(save.job)

    def _release(self, job: int) -> None:
        with self._lock:
            self._released[job] += 1
