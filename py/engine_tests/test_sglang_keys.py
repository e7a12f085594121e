"""Which SGLang servers share pages. Each is a process with SGLang's real arguments and configuration."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import pytest

from remote import Remote
from small_llama import write_adapter, write_model

EXAMPLE = json.loads((Path(__file__).parents[1] / "examples/sglang.json").read_text())
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000,
    "short_factor": [1.0] * 32,
    "long_factor": [4.0] * 32,
    "original_max_position_embeddings": 512,
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def store(lab):
    master = lab.master()
    lab.node(master, "64MiB")
    return master


@pytest.fixture(scope="module")
def sglang(lab, hub):
    with Remote("in_sglang", lab.environment("kvferry") | {"HF_HUB_CACHE": str(hub)}) as remote:
        remote.preload()
        yield remote


@pytest.fixture
def server(sglang, store, request):
    @contextlib.contextmanager
    def server(model, settings=None, after_start=lambda: None, **arguments):
        own = {"master": store.address, "tenant": request.node.name[:60], **(settings or {})}
        # A process's start is known to 10 ms, and the files that it loads must be seen to be older.
        time.sleep(0.03)
        with sglang.fork() as forked:
            after_start()
            forked.launch(EXAMPLE | {"kvferry": own}, model_path=model, **arguments)
            yield forked

    return server


@pytest.fixture
def hits(server):
    """Starts a server, which finds the page or else saves it."""

    def hits(model, **arguments):
        with server(model, **arguments) as it:
            # A save waits for the weights' digest, and a lookup does not.
            assert it.save(["another page"], [0]) == [True], it.warnings()
            found = it.exists(["page"])
            assert it.save(["page"], [0]) == [True]
            return bool(found)

    return hits


def test_one_changed_tensor_shares_nothing_and_another_path_shares_all(hits, tmp_path):
    assert not hits(write_model(tmp_path / "a"))
    assert not hits(write_model(tmp_path / "a", variant=1))
    assert hits(write_model(tmp_path / "b"), served_model_name="other", mem_fraction_static=0.5)


def test_a_name_on_the_hub_stands_for_its_snapshot(hits, hub, tmp_path):
    assert not hits(write_model(tmp_path))
    repository = hub / "models--kvferry--small"
    (repository / "refs").mkdir(parents=True)
    for variant in (0, 1):
        write_model(repository / "snapshots" / (str(variant) * 40), variant)
        (repository / "refs/main").write_text(str(variant) * 40)
        assert hits("kvferry/small") == (variant == 0)


def test_other_settings_share_nothing(hits, tmp_path):
    model, scales = write_model(tmp_path / "a"), tmp_path / "scales.json"
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5}})
    for other in [{}, {"dtype": "bfloat16"}, {"quantization": "fp8"}, {"json_model_override_args": rope}]:
        assert not hits(model, **other), other
    for scale in "12":
        scales.write_text(scale)
        assert not hits(model, quantization_param_path=str(scales))
    assert hits(model)


def test_an_adapter_replaced_at_its_path_shares_nothing(hits, tmp_path):
    model = write_model(tmp_path / "model")
    for change, shared in [({}, False), ({"variant": 1}, False), ({"alpha": 16}, False), ({}, True)]:
        adapter = write_adapter(tmp_path / "adapter", **change)
        assert hits(model, lora_paths=[f"name={adapter}"]) == shared, change


def test_longrope_is_shared_only_within_the_original_length(hits, server, tmp_path):
    model = write_model(tmp_path, rope_parameters=LONGROPE)
    assert [hits(model, context_length=512) for _ in range(2)] == [False, True]
    with server(model, context_length=1024) as it:
        assert (it.save(["page"], [0]), it.exists(["page"])) == ([False], 0)
        assert "LongRoPE" in it.warnings()


@pytest.mark.parametrize("doubt", ["dummy", "attached", "changed"])
def test_weights_in_doubt_stay_out_of_the_store_unless_named(hits, server, tmp_path, doubt):
    model, other = write_model(tmp_path / "a"), write_model(tmp_path / "b", variant=1)
    arguments = {
        "dummy": {"load_format": "dummy"},
        "attached": {"hicache_storage_backend": None},
        "changed": {"after_start": lambda: shutil.copytree(other, model, dirs_exist_ok=True)},
    }[doubt]
    with server(model, **arguments) as it:
        assert (it.save(["page"], [0]), it.exists(["page"]), it.load(["page"], [0])) == ([False], 0, [False])
        assert it.warnings().count(doubt + ("'" if doubt == "dummy" else " ")) == 1
        assert "weights_id" in it.warnings()
    assert [hits(model, settings={"weights_id": "mine"}, **arguments) for _ in range(2)] == [False, True]
