"""Two whole servers that an operator or an RL trainer pauses, resets and updates."""

from functools import partial
from types import SimpleNamespace

import pytest

import kvferry
from completions import checked, complete, prompt
from cpu_lab import kvferry_config, wait_until

pytestmark = pytest.mark.every_release

HIT = 128


@pytest.fixture(scope="module")
def pair(lab, models):
    master = lab.master()
    node = lab.node(master)
    env = lab.environment("kvferry") | {"VLLM_SERVER_DEV_MODE": "1"}
    transfer = kvferry_config("kv_both", master=master.address)
    start = partial(lab.vllm, transfer, env, "--max-model-len=512", model=models / "llama")
    one, other = start(), start()
    yield SimpleNamespace(one=one.ready("/health"), other=other.ready("/health"), master=master)
    for process in (one, other, node, master):
        process.kill()


def saved(server, seed):
    """A new prompt, once the server has saved it."""
    tokens, before = prompt(seed, 140), server.metric("vllm:kvferry_saved_bytes_total")
    assert complete(server, tokens).cached == 0
    wait_until(lambda: server.metric("vllm:kvferry_saved_bytes_total") > before, "the save", 60)
    return tokens


def cached(server, tokens):
    return checked(partial(complete, server), tokens).cached


def load_weights(server, folder):
    server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


@pytest.mark.parametrize(
    "calls",
    [["/pause", "/resume"], ["/sleep?level=1", "/wake_up"], ["/reset_prefix_cache"]],
    ids=lambda it: it[0],
)
def test_one_server_cannot_empty_the_cache_of_another_by_the_way(pair, calls):
    tokens = saved(pair.other, calls[0])
    for path in calls:
        pair.one.post(path)
    assert cached(pair.other, tokens) == cached(pair.one, tokens) == HIT


def test_weights_that_are_updated_in_a_running_server(pair, models):
    old = saved(pair.one, "before the update")
    load_weights(pair.one, models / "llama-changed")
    assert cached(pair.one, old) == 0
    new = saved(pair.one, "after the update")
    only_new = saved(pair.one, "for the second server")
    assert (cached(pair.other, old), cached(pair.other, new)) == (HIT, 0)
    load_weights(pair.other, models / "llama-changed")
    assert cached(pair.other, only_new) == HIT
    # Back at the first weights, a server has the first keys.
    for server in (pair.one, pair.other):
        load_weights(server, models / "llama")
    assert cached(pair.one, old) == HIT


def test_clearing_removes_only_this_models_keys(pair, models):
    load_weights(pair.other, models / "llama-changed")
    ours, theirs = saved(pair.one, "cleared"), saved(pair.other, "kept")
    with kvferry.Store(pair.master.address) as client:
        client.put("not vLLM's", b"value")
        pair.one.post("/reset_prefix_cache?reset_external=true")
        assert "not vLLM's" in client
    assert (cached(pair.one, ours), cached(pair.other, theirs)) == (0, HIT)


def test_pause_and_sleep_work_while_the_store_is_down(pair):
    """It kills the shared store, and so comes last."""
    pair.master.kill()
    complete(pair.one, prompt("unsaved", 140))
    for path in ("/pause", "/resume", "/sleep?level=1", "/wake_up", "/reset_prefix_cache"):
        pair.one.post(path)
    assert cached(pair.one, prompt("afterwards", 140)) == 0
