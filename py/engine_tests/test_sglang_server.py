"""Two whole SGLang servers with the same weights, at two paths and under two names."""

import json
import random
import urllib.request
from pathlib import Path

import pytest

from cpu_lab import LOOPBACK, OTHERS_PYTHON, wait_until
from small_llama import VOCABULARY, write_model

HERE = Path(__file__).parent
PROMPT = random.Random(0).choices(range(VOCABULARY), k=400)
#: The prompt's whole pages, without the one that has its last token.
HIT = 384
ADMIN_KEY = "test"
OPTIONS = """--device cpu --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup
    --page-size 16 --max-total-tokens 4096 --enable-metrics --sleep-on-idle --enable-hierarchical-cache
    --hicache-write-policy write_through --hicache-storage-prefetch-policy wait_complete
    --hicache-io-backend direct --hicache-storage-backend dynamic"""


def launch(lab, master, model):
    extra = json.loads((HERE.parent / "examples/sglang.json").read_text())
    extra["kvferry"]["master"] = master.address
    port = lab.port()
    words = [OTHERS_PYTHON, HERE / "cpu_sglang.py", "--model-path", model, "--host", LOOPBACK, "--port", port]
    words += [*OPTIONS.split(), "--hicache-storage-backend-extra-config", json.dumps(extra)]
    words += ["--admin-api-key", ADMIN_KEY]
    return lab.start("sglang", port, *words, env=lab.environment("kvferry"))


def command(server, path, **body):
    """A command that fails has an HTTP error as its answer."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def ask(server):
    """The tokens that came from the store, and the answer's tokens and log probabilities."""
    command(server, "/flush_cache?timeout=60")
    sampling = {"max_new_tokens": 4, "temperature": 0}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    info = server.post("/generate", body)["meta_info"]
    return info["cached_tokens"], [number for entry in info["output_token_logprobs"] for number in entry[:2]]


def ask_until_hit(server):
    """Pages are saved, and new weights hashed, in the background."""
    wait_until(lambda: ask(server)[0] == HIT, "a hit", 30)
    return ask(server)[1]


def test_servers_share_pages_while_their_weights_are_equal(lab, tmp_path):
    master = lab.master()
    lab.node(master, "64MiB")
    folders = [tmp_path / "first", tmp_path / "second"]
    first, second = servers = [launch(lab, master, write_model(folder)) for folder in folders]
    for server in servers:
        server.ready("/model_info")

    cached, old = ask(first)
    assert cached == 0
    assert ask_until_hit(first) == pytest.approx(old, abs=1e-4)
    assert ask(second) == (HIT, pytest.approx(old, abs=1e-4))
    wait_until(lambda: second.metric("sglang:prefetch_bandwidth_count"), "SGLang's metrics", 30)

    command(first, "/update_weights_from_disk", model_path=write_model(folders[0], variant=1))
    cached, new = ask(first)
    assert cached == 0
    assert new != pytest.approx(old, abs=1e-2)
    assert ask_until_hit(first) == pytest.approx(new, abs=1e-4)
    assert ask(second) == (HIT, pytest.approx(old, abs=1e-4))

    command(second, "/hicache/storage-backend/clear")
    assert ask(second)[0] == 0
    assert ask(first)[0] == HIT

    # A trainer writes the weights between these two calls.
    for step in ["begin", "end"]:
        command(first, f"/{step}_weight_update")
    assert [ask(first)[0] for _ in range(2)] == [0, 0]
    assert "the weights were updated in the running server" in first.log
    for server in servers:
        server.kill()
