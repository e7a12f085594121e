"""kvferry's own connector in real vLLM, with no `mooncake` package. The tests share their servers."""

import contextlib
import http.client
import json
import socket
import subprocess
import urllib.error
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from completions import BLOCK_BYTES, body, complete, prompt
from cpu_lab import LOOPBACK, command, kvferry_config, wait_until


class Cluster:
    """The prefill server and one decode server also use the store. The other decode server has none."""

    def __init__(self, lab):
        self.lab, env = lab, lab.environment("kvferry")
        self.master = lab.master()
        self.node = lab.node(self.master)
        shared = {"master": self.master.address, "timeout": 60}
        # Longer than any wait of the tests', so that it cannot be what frees a block.
        producer = kvferry_config("kv_producer", **shared, handoff_timeout=3000)
        # Longer prompts are computed in several steps.
        self.prefill = lab.vllm(producer, env, "--max-num-batched-tokens=200")
        self.sharing = lab.vllm(kvferry_config("kv_both", **shared, handoff_timeout=3000), env)
        # This one's worker has a process of its own, as with several GPUs.
        apart = env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        self.decode = lab.vllm(kvferry_config("kv_consumer"), apart, "--enable-prefix-caching")
        self.servers = [self.prefill, self.sharing, self.decode]


@pytest.fixture(scope="module")
def cluster(lab, reference):
    cluster = Cluster(lab)
    for server in cluster.servers:
        server.ready("/health")
    yield cluster
    for server in cluster.servers:
        server.kill()


def count(server, name):
    if name == "computed_tokens":
        return server.metric("vllm:prompt_tokens_by_source_total", 'source="local_compute"')
    return server.metric(f"vllm:kvferry_{name}_total")


@contextlib.contextmanager
def counting(server, **expected):
    """The block must raise the server's counters by exactly these amounts."""
    before = {name: count(server, name) for name in expected}
    yield

    def risen():
        return {name: count(server, name) - before[name] for name in expected}

    with contextlib.suppress(TimeoutError):
        wait_until(lambda: risen() == expected, "the counters", 60)
    assert risen() == expected


def held(server):
    return server.metric("vllm:kv_cache_usage_perc")


def all_freed(*servers):
    wait_until(lambda: not any(held(server) for server in servers), "blocks to be freed", 60)
    return True


def prefill(cluster, tokens):
    params = complete(
        cluster.prefill, tokens, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
    ).params
    wait_until(lambda: held(cluster.prefill), "the prefill's blocks to show as held", 60)
    return params


def never_prefilled(cluster):
    """Parameters that make a decode server wait for a request which the prefill server never gets."""
    params = prefill(cluster, prompt("any", 5))
    complete(cluster.decode, prompt("any", 5), max_tokens=1, kv_transfer_params=params)
    assert all_freed(*cluster.servers)
    return params | {"kvferry_id": uuid.uuid4().hex}


def abandoned(server, request):
    """Sends a request, and hangs up when the block ends."""
    connection = http.client.HTTPConnection(LOOPBACK, server.port)
    connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
    return contextlib.closing(connection)


@pytest.mark.every_release
def test_a_prefix_computed_by_one_server_is_loaded_by_another(cluster, reference):
    def reported():
        status = [command("kvferry"), "status", "--json", "--master", cluster.master.address]
        rows = json.loads(subprocess.run(status, capture_output=True, check=True).stdout)["prompts"]
        assert all(row.pop("model") and row.pop("tenant") for row in rows)
        return sum(map(Counter, rows), Counter())

    tokens, before = prompt("shared", 300), reported()
    with counting(cluster.prefill, saved_bytes=2 * BLOCK_BYTES, loaded_bytes=0):
        assert reference.check(cluster.prefill, tokens).cached == 0
    with counting(cluster.sharing, loaded_bytes=5 * BLOCK_BYTES, saved_bytes=0, failed_loads=0):
        assert reference.check(cluster.sharing, tokens).cached == 256
        assert reference.check(cluster.sharing, tokens[:256]).cached == 255
        assert reference.check(cluster.sharing, tokens[:200] + prompt("other end", 20)).cached == 128
    # This server has no cache of its own, so the store has served all that it did not compute.
    shares = Counter(served=256 + 255 + 128, never_stored=300 + 44 + 1 + 92)
    wait_until(lambda: reported() - before == shares, "the master's counts of the prompts")
    assert all_freed(*cluster.servers)


def test_a_salt_keeps_equal_prompts_apart(cluster):
    tokens = prompt("salted", 130)
    with counting(cluster.sharing, saved_bytes=BLOCK_BYTES):
        complete(cluster.sharing, tokens, max_tokens=1, cache_salt="one")
    assert complete(cluster.sharing, tokens, max_tokens=1, cache_salt="one").cached == 128
    assert complete(cluster.sharing, tokens, max_tokens=1, cache_salt="two").cached == 0


@pytest.mark.every_release
def test_one_prefill_and_one_decode(cluster, lab, reference):
    proxy = lab.proxy([cluster.prefill.url], [cluster.decode.url])
    with counting(
        cluster.decode, received_bytes=BLOCK_BYTES * (2 + 4 + 1), failed_loads=0, computed_tokens=3
    ):
        # The first request tells the proxy where the prefill's workers are, and so is not overlapped.
        reference.check(proxy, prompt("first", 130))
        reference.check(proxy, prompt("in three steps", 450))
        reference.check(proxy, prompt("one past a block", 129))
    assert count(cluster.decode, "overlapped_bytes") > 0
    assert all_freed(*cluster.servers)


def test_decode_fetches_only_what_its_own_cache_lacks(cluster, lab, reference):
    proxy, tokens = lab.proxy([cluster.prefill.url], [cluster.decode.url]), prompt("known", 129)
    with counting(cluster.decode, received_bytes=BLOCK_BYTES):
        reference.check(proxy, tokens)
    with (
        counting(cluster.decode, received_bytes=BLOCK_BYTES, failed_loads=0),
        counting(cluster.prefill, unread_handoffs=0),
    ):
        reference.check(proxy, tokens)
        assert reference.check(proxy, tokens + prompt("more", 30)).cached == 158
        assert all_freed(*cluster.servers)


def test_one_prefill_and_two_decodes(cluster, lab, reference):
    decodes = [cluster.decode, cluster.sharing]
    proxy = lab.proxy([cluster.prefill.url], [server.url for server in decodes])
    prompts = [prompt(f"at once {n}", 60 + 20 * n) for n in range(7)]
    before = [count(server, "received_bytes") for server in decodes]
    reference.check(proxy, prompts[0])
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda tokens: reference.check(proxy, tokens), prompts[1:]))
    assert [answer.cached for answer in answers] == [len(tokens) - 1 for tokens in prompts[1:]]
    assert all(count(server, "received_bytes") > it for server, it in zip(decodes, before, strict=True))
    assert all_freed(*cluster.servers)


def test_a_streamed_chat_through_the_proxy(cluster, lab):
    proxy = lab.proxy([cluster.prefill.url], [cluster.decode.url])
    chat = {"model": "model", "messages": [{"role": "user", "content": "Name a colour."}], "temperature": 0}
    chat["max_completion_tokens"] = 4
    with counting(cluster.decode, received_bytes=BLOCK_BYTES):
        connection = http.client.HTTPConnection(LOOPBACK, proxy.port)
        connection.request("POST", "/v1/chat/completions", json.dumps(chat | {"stream": True}))
        with contextlib.closing(connection):
            events = [line[6:] for line in connection.getresponse().read().decode().split("\n\n") if line]
    assert events.pop() == "[DONE]"
    text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    assert text == cluster.sharing.post("/v1/chat/completions", chat)["choices"][0]["message"]["content"]


def streamed(server, path, request):
    """The JSON of each event."""
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, server.port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(request | {"stream": True}), headers)
        lines = connection.getresponse().read().decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_the_proxys_other_routes(cluster, lab):
    proxy, alone = lab.proxy([cluster.prefill.url], [cluster.decode.url]), cluster.sharing
    common = {"model": "model", "temperature": 0}
    message = common | {"messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 4}
    response = common | {"input": "Name a river.", "max_output_tokens": 4}
    with (
        counting(cluster.decode, received_bytes=4 * BLOCK_BYTES, computed_tokens=4, failed_loads=0),
        counting(cluster.prefill, unread_handoffs=0),
    ):
        text = alone.post("/v1/messages", message)["content"][0]["text"]
        assert proxy.post("/v1/messages", message)["content"][0]["text"] == text
        events = streamed(proxy, "/v1/messages", message)
        assert "".join(it["delta"]["text"] for it in events if it["type"] == "content_block_delta") == text

        text = alone.post("/v1/responses", response)["output"][0]["content"][0]["text"]
        assert proxy.post("/v1/responses", response)["output"][0]["content"][0]["text"] == text
        events = streamed(proxy, "/v1/responses", response)
        assert "".join(it["delta"] for it in events if it["type"] == "response.output_text.delta") == text
    # An answer is counted here only if the proxy has recognised its first token.
    assert proxy.metric("kvferry_proxy_handoffs_total") == 4
    assert proxy.metric("kvferry_proxy_handoffs_total", "overlapped") > 0
    assert proxy.metric("kvferry_proxy_requests_total", 'model="model"') == 4

    tokens = proxy.post("/tokenize", {"model": "model", "prompt": "Name a tree."})["tokens"]
    assert proxy.post("/detokenize", {"model": "model", "tokens": tokens})["prompt"] == "Name a tree."
    assert proxy.post("/v1/messages/count_tokens", message)["input_tokens"] > 4
    assert [it["id"] for it in json.loads(proxy.get("/v1/models"))["data"]] == ["model"]
    assert all_freed(*cluster.servers)


@pytest.mark.every_release
def test_the_proxy_frees_a_prefill_that_decode_does_not_take(cluster, lab):
    def status_of(proxy, request):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            proxy.post("/v1/completions", request)
        refusal.value.close()
        return refusal.value.code

    @contextlib.contextmanager
    def freeing():
        with counting(cluster.prefill, unread_handoffs=1):
            yield
        assert all_freed(cluster.prefill)

    # Only decode gets `max_tokens`. vLLM refuses this one before its connector hears of the request.
    with freeing():
        proxy = lab.proxy([cluster.prefill.url], [cluster.decode.url])
        assert status_of(proxy, body(prompt("refused", 20), max_tokens="many")) == 400
    with freeing():
        proxy = lab.proxy([cluster.prefill.url], [f"http://{LOOPBACK}:{lab.port()}"])
        assert status_of(proxy, body(prompt("unreachable", 20))) == 502

    # This decode server accepts connections, and never answers.
    with socket.create_server((LOOPBACK, lab.port())) as silent:
        options = ["--stop-timeout=0.1", "--health-timeout=3000"]
        proxy = lab.proxy([cluster.prefill.url], [f"http://{LOOPBACK}:{silent.getsockname()[1]}"], *options)
        with freeing(), abandoned(proxy, body(prompt("left", 20))):
            wait_until(lambda: held(cluster.prefill), "the prefill's blocks to show as held", 60)
        with freeing(), abandoned(proxy, body(prompt("stopped", 20))):
            wait_until(lambda: held(cluster.prefill), "the prefill's blocks to show as held", 60)
            assert proxy.stop() == 0


def test_hand_offs_under_vllm_router(cluster, lab, reference):
    router = lab.vllm_router(cluster.prefill.url, cluster.decode.url)
    chat = {"model": "model", "messages": [{"role": "user", "content": "Name a bird."}], "temperature": 0}
    chat["max_tokens"] = 4
    with (
        counting(cluster.decode, received_bytes=3 * BLOCK_BYTES, computed_tokens=2, failed_loads=0),
        counting(cluster.prefill, unread_handoffs=0),
    ):
        reference.check(router, prompt("routed", 130))
        events = streamed(router, "/v1/chat/completions", chat)
    text = "".join(choice["delta"].get("content") or "" for it in events for choice in it["choices"])
    assert text == cluster.sharing.post("/v1/chat/completions", chat)["choices"][0]["message"]["content"]

    # vLLM tells the connector of a request that it finds too long, and decode then declines the hand-off.
    with pytest.raises(urllib.error.HTTPError) as refusal:
        complete(router, prompt("too long", 20), max_tokens=5000)
    refusal.value.close()
    assert all_freed(*cluster.servers)
    router.kill()


def test_the_cache_of_another_prompt_is_refused(cluster, reference):
    with counting(cluster.decode, failed_loads=1), counting(cluster.prefill, unread_handoffs=1):
        params = prefill(cluster, prompt("this", 40))
        reference.check(cluster.decode, prompt("that", 40), kv_transfer_params=params)
    assert "were given different prompts" in cluster.decode.log
    assert all_freed(*cluster.servers)


def test_foreign_parameters_cost_only_the_hand_off(cluster, reference):
    with counting(cluster.decode, failed_loads=1):
        reference.check(cluster.decode, prompt("that", 40), kv_transfer_params={"do_remote_prefill": True})
    assert "not those that a kvferry prefill server returned" in cluster.decode.log


def test_an_aborted_decode_frees_its_blocks(cluster):
    params = never_prefilled(cluster)
    with abandoned(cluster.sharing, body(prompt("aborted", 200), kv_transfer_params=params)):
        wait_until(lambda: held(cluster.sharing), "decode to wait", 60)
    assert all_freed(cluster.sharing)


def test_an_aborted_prefill_frees_its_blocks_and_decode_recomputes(cluster, reference):
    params, tokens = never_prefilled(cluster), prompt("aborted prefill", 20)
    outgoing = {"do_remote_decode": True, "kvferry_id": params["kvferry_id"]}
    with counting(cluster.prefill, unread_handoffs=1):  # noqa: SIM117
        with abandoned(cluster.prefill, body(tokens, max_tokens=4000, kv_transfer_params=outgoing)):
            wait_until(lambda: held(cluster.prefill), "prefill to start", 60)
    assert all_freed(cluster.prefill)
    with counting(cluster.decode, failed_loads=1, received_bytes=0):
        reference.check(cluster.decode, tokens, kv_transfer_params=params)
    assert "the prefill request was aborted" in cluster.decode.log


def test_killing_the_store_costs_only_recomputation(cluster, lab, reference):
    tokens = prompt("outlives the store", 140)
    # This master keeps listing a dead node's keys, so the load below is tried however slow the machine is.
    cluster.node.kill()
    cluster.master.kill()
    cluster.master = lab.master(cluster.master.port, "--node-ttl=1h")
    cluster.node = lab.node(cluster.master)
    wait_until(lambda: reference.check(cluster.sharing, tokens).cached == 128, "the store to be used", 120)

    cluster.node.kill()
    with counting(cluster.sharing, failed_loads=1, loaded_bytes=0):
        reference.check(cluster.sharing, tokens)
    assert any(
        "recomputes" in line and cluster.node.address in line for line in cluster.sharing.log.splitlines()
    )

    cluster.master.kill()
    with counting(cluster.sharing, failed_lookups=1, failed_saves=1):
        assert reference.check(cluster.sharing, tokens).cached == 0
    proxy = lab.proxy([cluster.prefill.url], [cluster.decode.url])
    with counting(cluster.decode, received_bytes=2 * BLOCK_BYTES, computed_tokens=1):
        reference.check(proxy, tokens)
    assert all_freed(*cluster.servers)

    cluster.master = lab.master(cluster.master.port)
    cluster.node = lab.node(cluster.master)
    wait_until(
        lambda: reference.check(cluster.sharing, tokens).cached == 128, "the new store to be used", 120
    )


def test_the_proxy_outlives_a_decode_and_then_the_prefill(cluster, lab, reference):
    """It kills the shared servers, and so comes last."""
    proxy = lab.proxy([cluster.prefill.url], [cluster.decode.url, cluster.sharing.url])
    params, tokens = never_prefilled(cluster), prompt("orphan", 30)
    with counting(cluster.prefill, unread_handoffs=1):
        # The prefill server sees the hand-off fail when its request arrives.
        with abandoned(cluster.decode, body(tokens, kv_transfer_params=params)):
            wait_until(lambda: held(cluster.decode), "decode to wait", 60)
            complete(cluster.decode, prompt("any", 5))
            cluster.decode.kill()
        outgoing = {"do_remote_decode": True, "kvferry_id": params["kvferry_id"]}
        complete(cluster.prefill, tokens, max_tokens=1, kv_transfer_params=outgoing)
    assert "or has died" in cluster.prefill.log
    assert all_freed(cluster.prefill)
    with counting(cluster.sharing, received_bytes=BLOCK_BYTES, computed_tokens=1):
        reference.check(proxy, tokens)

    with counting(cluster.sharing, failed_loads=1), ThreadPoolExecutor(1) as pool:
        assert all_freed(cluster.sharing)
        waiting = params | {"kvferry_id": "never"}
        answer = pool.submit(reference.check, cluster.sharing, tokens, kv_transfer_params=waiting)
        wait_until(lambda: held(cluster.sharing), "decode to wait", 60)
        cluster.prefill.kill()
        answer.result()
    assert reference.check(proxy, tokens).cached == 0
    assert all_freed(cluster.sharing)
