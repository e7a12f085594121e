"""Whole vLLM engines with LMCache, in both of its modes. Each must answer as an engine with no cache does."""

import contextlib
import random
from pathlib import Path

import pytest

import lmcache_server
from cpu_lab import HOME, RELEASE, VLLM_PYTHON, wait_until
from remote import Remote
from small_llama import VOCABULARY, write_adapter, write_model

pytestmark = [
    pytest.mark.every_release,
    pytest.mark.skipif(RELEASE >= "0.34", reason="LMCache 0.5.7's own connectors fail from vLLM 0.34 on"),
]

EXAMPLE = Path(__file__).parents[1] / "examples/lmcache.yaml"
PROMPT = random.Random(0).choices(range(VOCABULARY), k=300)
LONG_PROMPT = random.Random(1).choices(range(VOCABULARY), k=800)
#: The tokens in a chunk, of which `PROMPT` has one.
HIT = 256
OURS = {"kv_connector": "KVFerryLMCacheConnector", "kv_connector_module_path": "kvferry.lmcache"}
LMCACHES = {
    "kv_connector": "LMCacheConnectorV1Dynamic",
    "kv_connector_module_path": "lmcache.integration.vllm.lmcache_connector_v1",
}


@pytest.fixture(scope="module")
def vllm(lab):
    packages = HOME / "others/lib/python3.11/site-packages"
    env = lab.environment("kvferry", packages) | {"PYTHONHASHSEED": "0"}
    with Remote("in_lmcache_vllm", env, VLLM_PYTHON) as remote:
        yield remote


@pytest.fixture
def master(lab):
    master = lab.master()
    node = lab.node(master, "64MiB")
    yield master
    node.kill()
    master.kill()


@pytest.fixture
def engine(vllm, master, tmp_path):
    config = tmp_path / "lmcache.yaml"
    config.write_text(EXAMPLE.read_text().replace("127.0.0.1:50051", master.address))

    @contextlib.contextmanager
    def engine(model, transfer, **options):
        with vllm.fork() as it:
            it.start(model, transfer, {"LMCACHE_CONFIG_FILE": str(config)}, **options)
            yield it

    return engine


def multiprocess(server):
    return {
        "kv_connector": "KVFerryLMCacheMPConnector",
        "kv_connector_module_path": "kvferry.lmcache",
        "kv_connector_extra_config": {"lmcache.mp.port": server.ready("/status").client_port},
    }


def computed(engine, prompt=PROMPT, **request):
    cached, answer = engine.ask(prompt, **request)
    assert cached == 0
    return pytest.approx(answer, abs=1e-4)


def saved(engine, prompt=PROMPT, **request):
    """The answer that the engine computes, once it gives the same from the cache."""
    answer = computed(engine, prompt, **request)
    wait_until(lambda: engine.ask(prompt, **request) == (HIT, answer), "a hit", 30)
    return answer


def assert_only_equal_weights_share(engine, here, elsewhere, folder):
    """`here` and `elsewhere` are connectors that have only the store in common."""
    options = {"max_num_batched_tokens": HIT}
    with engine(write_model(folder / "a"), here, **options) as it:
        old = saved(it)
        write_model(folder / "a", variant=1)
        computed_before = it.reload_weights_during(LONG_PROMPT)
        new = computed(it)
        assert new != old.expected
    with engine(folder / "a", here, **options) as it:
        assert saved(it) == new.expected
    with engine(write_model(folder / "b"), elsewhere, **options) as it:
        assert it.ask(PROMPT) == (HIT, old)
        assert it.ask(LONG_PROMPT)[0] == computed_before < 3 * HIT
        assert saved(it, cache_salt="salt") == old.expected
        assert computed(it, cache_salt="pepper") == old.expected


def test_multiprocess_mode(lab, master, engine, tmp_path):
    first, second = servers = [lmcache_server.start(lab, master) for _ in range(2)]
    assert_only_equal_weights_share(engine, multiprocess(first), multiprocess(second), tmp_path)
    assert lmcache_server.status(second)["loaded_bytes"]

    options = {"max_num_batched_tokens": HIT, "enable_prompt_embeds": True, "enable_lora": True}
    with engine(tmp_path / "b", multiprocess(second), **options) as it:
        in_store = lmcache_server.status(second)["saved_bytes"]
        assert computed(it, embedded=True) != computed(it, PROMPT[::-1], embedded=True).expected
        # LMCache's own memory serves an adapter, and tells it from others.
        adapters = [("name", n, write_adapter(tmp_path / f"adapter {n}", n)) for n in (1, 2)]
        assert saved(it, adapter=adapters[0]) != saved(it, adapter=adapters[1]).expected
        assert lmcache_server.status(second)["saved_bytes"] == in_store
    for server in servers:
        server.kill()


def test_in_process_mode(engine, tmp_path):
    assert_only_equal_weights_share(engine, LMCACHES, OURS, tmp_path)
    for other in [{"hf_overrides": {"rms_norm_eps": 0.01}}, {"load_format": "dummy"}]:
        with engine(tmp_path / "b", LMCACHES, max_num_batched_tokens=HIT, **other) as it:
            computed(it)


def test_workers_in_other_processes_use_the_store_through_our_connector(engine, tmp_path):
    with engine(write_model(tmp_path / "a"), OURS, tensor_parallel_size=2) as it:
        saved(it)


def test_adapters_and_counted_media_are_not_served_from_the_store(engine, models, tmp_path):
    with engine(write_model(tmp_path / "a"), LMCACHES, enable_lora=True) as it:
        base = saved(it)
        assert computed(it, adapter=("name", 1, write_adapter(tmp_path / "adapter"))) != base.expected
    answers = []
    for colour in ["red", "blue"]:
        with engine(models / "llava", LMCACHES, skip_tokenizer_init=False, mm_processor_cache_gb=0) as it:
            answers.append(computed(it, [1, 3, *range(4, 300)], colour=colour))
            saved(it, [1, *range(4, 300)], cache_salt=colour)
    assert answers[0] != answers[1].expected
