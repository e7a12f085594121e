"""Prompts, and the comparison of a server's answers with those of vLLM alone."""

import random
import uuid

import pytest

from answer import Answer

#: 30 layers of 3 heads of 64 float32, for keys and values, in a block of 128 tokens.
BLOCK_BYTES = 30 * 3 * 64 * 4 * 2 * 128


def prompt(seed, length):
    """Tokens that every model of the tests has."""
    return random.Random(seed).choices(range(10, 500), k=length)


def body(tokens, **more):
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": "model", "prompt": tokens, **greedy, **more}


def complete(server, tokens, **more):
    answer = server.post("/v1/completions", body(tokens, **more))
    choice, details = answer["choices"][0], answer["usage"].get("prompt_tokens_details") or {}
    logprobs = choice["logprobs"]["token_logprobs"]
    return Answer(
        choice["token_ids"], logprobs, details.get("cached_tokens", 0), answer["kv_transfer_params"]
    )


def assert_same(answer, expected):
    """Wrong bytes move log probabilities before they change tokens."""
    assert len(expected.tokens) == len(expected.logprobs) > 1
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def checked(ask, *args, **more):
    """Calls `ask`, and requires what the same server computes for a salt that no cache has seen."""
    answer = ask(*args, **more)
    more.pop("kv_transfer_params", None)
    computed = ask(*args, **more, cache_salt=uuid.uuid4().hex)
    assert computed.cached == 0
    assert_same(answer, computed)
    return answer


def hand_off(prefill, decode, theirs, ours, **more):
    """Gives one `LLM` the parameters from another's prefill, and checks its answer."""
    params = prefill.generate(
        theirs, max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **more
    ).params
    # With this, decode would report prefill's cached tokens in place of those that it received.
    params.pop("remote_prefill_cached_tokens", None)
    return checked(decode.generate, ours, kv_transfer_params=params, **more)


class Reference:
    def __init__(self, server):
        self._server = server
        self._answers = {}

    def check(self, server, tokens, **more):
        """Asks the server, and requires what vLLM gives alone."""
        answer = complete(server, tokens, **more)
        if tuple(tokens) not in self._answers:
            self._answers[tuple(tokens)] = complete(self._server.ready("/health"), tokens)
        assert_same(answer, self._answers[tuple(tokens)])
        return answer
