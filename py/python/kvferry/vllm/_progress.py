"""What the scheduler's half remembers of each request."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvferry.vllm._groups import Page
from kvferry.vllm._lookup import Found
from kvferry.vllm._messages import Handoff, Keys
from kvferry.vllm._prompt import Prompt
from kvferry.vllm._provenance import Origin
from kvferry.vllm._workers import AdapterQuery


@dataclass
class Attempt:
    """A request's state from one admission to the next. A preemption or new weights begin another."""

    preemptions: int = -1
    generation: int = -1
    query: AdapterQuery | None = None
    #: None if the request's KV may not be shared, since no single set of weights would compute it.
    origin: Origin | None = None
    #: Gives what the store has of each group.
    lookup: "Future[list[Found]] | None" = None
    #: The keys that it was asked for, by group.
    asked: Sequence[Keys] = ()
    #: When the store was asked, once the prompt has been hashed.
    asked_at: float | None = None
    #: For each group's leading blocks, whether the store has them or will get them from the prefill
    #: server. It is empty if nothing is known.
    stored: list[list[bool]] = field(default_factory=list)
    #: A request whose load failed is matched again, and must not try the store for ever.
    tried_store: bool = False
    #: The block at which the last match began. Those before it came from vLLM's own cache.
    first: int = 0
    #: The blocks whose origin has been recorded, or None before the request's first step.
    recorded: int | None = None
    #: The leading blocks that need no further save.
    saved: int = 0
    #: Whether some later blocks are waiting for room among the saves.
    is_deferred: bool = False
    #: The recurrent states that need no further save.
    saved_states: set[Page] = field(default_factory=set)

    def is_stored(self, group: int, place: int) -> bool:
        return bool(self.stored) and place < len(self.stored[group]) and self.stored[group][place]


@dataclass
class Progress:
    request: Any
    uses_store: bool = True
    #: A prefill server has this request's cache, and has yet to be asked for it.
    incoming: Handoff | None = None
    outgoing: Handoff | None = None
    job: int = -1
    #: The pages of `outgoing` that have yet to be offered, or None before the request's first step.
    unoffered: list[Page] | None = None
    loading: bool = False
    #: The jobs of its saves.
    saves: list[int] = field(default_factory=list)
    #: These two are set by the first lookup. The digest is taken only for a hand-off.
    prompt: Prompt | None = None
    digest: str = ""
    #: The tokens that vLLM's own cache had when the request first got blocks.
    in_engine: int | None = None
    #: Whether the master has been told what became of the prompt, or the prefill server tells it.
    is_reported: bool = False
    attempt: Attempt = field(default_factory=Attempt)
