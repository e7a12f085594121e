"""The reported cases, and the seeded requests that replay them."""

import random
from dataclasses import dataclass

#: Mean milliseconds by concurrency, from a report in Mooncake's tracker: one server, and prefill + decode.
REPORTED = {1: (55.0, 442.2), 30: (141.5, 6114.8), 60: (211.5, 12671.7)}
#: LLMPerf's defaults, as mean and standard deviation.
INPUT_TOKENS, OUTPUT_TOKENS = (550, 150), (150, 10)


@dataclass(frozen=True)
class Request:
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Client:
    """Waits, and then sends each request when the answer to the one before has ended."""

    delay: float
    requests: list[Request]


@dataclass(frozen=True)
class Case:
    name: str
    clients: list[Client]
    #: None where requests arrive at a rate, however long their answers take.
    concurrency: int | None


def concurrent(count: int, rounds: int, ramp: float, seed: int) -> Case:
    """Clients that start at random times within `ramp` seconds, as if they had been running for long."""
    chance = random.Random(f"{seed}/{count}")

    def request() -> Request:
        return Request(*(max(2, round(chance.gauss(*it))) for it in (INPUT_TOKENS, OUTPUT_TOKENS)))

    each = max(rounds, -(-8 * rounds // count))
    delays = [chance.uniform(0, ramp) if count > 1 else 0 for _ in range(count)]
    return Case(f"{count} at once", [Client(it, [request() for _ in range(each)]) for it in delays], count)


def arriving(prompts: int, rate: float, seed: int) -> Case:
    """The second report: 256 tokens in and out, arriving at random as in vLLM's serving benchmark."""
    chance, now, clients = random.Random(seed), 0.0, []
    for _ in range(prompts):
        clients.append(Client(now, [Request(256, 256)]))
        now += chance.expovariate(rate)
    return Case(f"{rate:g} a second", clients, None)
