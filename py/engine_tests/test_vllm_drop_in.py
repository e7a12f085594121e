"""vLLM's own Mooncake connectors, unchanged, on our `mooncake` package."""

import types

import pytest

from completions import prompt
from cpu_lab import VLLM_PYTHON, VLLM_SOURCE, command, wait_until

PROXY = VLLM_SOURCE / "examples/disaggregated/mooncake_connector/mooncake_connector_proxy.py"


@pytest.fixture
def env(lab):
    return lab.environment("kvferry", "mooncake")


@pytest.fixture
def sharing(lab, env, reference):
    master = lab.mooncake_master(command("mooncake_master"))
    servers = [lab.vllm_on_mooncake_store(master, env) for _ in range(2)]
    yield types.SimpleNamespace(master=master, servers=[server.ready("/health") for server in servers])
    for server in [*servers, master]:
        server.kill()


@pytest.fixture(params=["request", "layerwise"])
def split(request, lab, env, reference):
    def start(role):
        transfer = {
            "kv_connector": "CpuMooncakeConnector",
            "kv_connector_module_path": "cpu_mooncake_connector",
            "kv_role": role,
            "kv_connector_extra_config": {"mooncake_protocol": "tcp", "transfer_mode": request.param},
        }
        # Longer prompts are computed in several steps.
        chunks = "--max-num-batched-tokens=200"
        return lab.vllm(transfer, env | {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}, chunks)

    bootstrap, port = lab.port(), lab.port()
    prefill, decode = start("kv_producer"), start("kv_consumer")
    options = ["--port", port, "--prefill", prefill.ready("/health").url, bootstrap]
    options += ["--decode", decode.ready("/health").url]
    proxy = lab.start("example-proxy", port, VLLM_PYTHON, "-u", PROXY, *options, env=env).ready()
    wait_until(lambda: "instances are ready" in proxy.log, "vLLM's example proxy")
    yield types.SimpleNamespace(proxy=proxy, decode=decode)
    for server in (proxy, prefill, decode):
        server.kill()


def test_the_store_connector_hits_and_outlives_the_store(sharing, reference):
    (first, second), tokens = sharing.servers, prompt("shared", 300)
    assert reference.check(first, tokens).cached == 0
    saved = "vllm:mooncake_store_operation_keys_total", 'operation="save_put"'
    wait_until(lambda: first.metric(*saved) >= 2, "the save", 60)
    assert reference.check(second, tokens).cached == 256

    sharing.master.kill()
    first.kill()
    assert reference.check(second, tokens).cached == 0


def test_the_transfer_connector_hands_a_prompt_over(split, reference):
    tokens = prompt("shared", 300)
    assert reference.check(split.proxy, tokens).cached >= len(tokens) - 1
    computed = split.decode.metric("vllm:prompt_tokens_by_source_total", 'source="local_compute"')
    assert computed <= 1
    assert split.decode.metric("vllm:external_prefix_cache_hits_total") >= len(tokens) - 1
