"""Prompts, and the comparison of a server's answers with those of vLLM alone."""

import random
from dataclasses import dataclass

import pytest

#: 30 layers of 3 heads of 64 float32, for keys and values, in a block of 128 tokens.
BLOCK_BYTES = 30 * 3 * 64 * 4 * 2 * 128


def prompt(seed, length):
    return random.Random(seed).choices(range(1000, 20000), k=length)


def body(tokens, **more):
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": "model", "prompt": tokens, **greedy, **more}


@dataclass
class Answer:
    tokens: list
    logprobs: list
    #: The prompt's tokens that vLLM did not compute.
    cached: int
    params: dict | None


def complete(server, tokens, **more):
    answer = server.post("/v1/completions", body(tokens, **more))
    choice, details = answer["choices"][0], answer["usage"].get("prompt_tokens_details") or {}
    logprobs = choice["logprobs"]["token_logprobs"]
    return Answer(
        choice["token_ids"], logprobs, details.get("cached_tokens", 0), answer["kv_transfer_params"]
    )


class Reference:
    def __init__(self, server):
        self._server = server
        self._answers = {}

    def check(self, server, tokens, **more):
        """Asks the server, and requires what vLLM gives alone. Wrong bytes move logprobs before tokens."""
        answer = complete(server, tokens, **more)
        if tuple(tokens) not in self._answers:
            self._answers[tuple(tokens)] = complete(self._server.ready("/health"), tokens)
        expected = self._answers[tuple(tokens)]
        assert len(expected.tokens) == 6
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        return answer
