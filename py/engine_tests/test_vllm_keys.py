"""What may share KV, and what must not, in real vLLM with small random models."""

import shutil

import pytest

from completions import assert_same, checked, hand_off, prompt
from cpu_lab import kvferry_config

pytestmark = pytest.mark.every_release

TOKENS = prompt("keys", 100)
#: Its whole blocks of 32 tokens.
HIT = 96
LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}


def replace(folder, source):
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(source, folder)


def test_a_rolling_update_at_one_path_shares_nothing(llm, models, tmp_path):
    old = llm(replace(tmp_path / "model", models / "llama"))
    before = old.generate(TOKENS)
    new = llm(replace(tmp_path / "model", models / "llama-changed"))
    after = checked(new.generate, TOKENS)
    assert after.cached == 0
    assert after.logprobs != pytest.approx(before.logprobs, abs=2e-3)
    for server, expected in ((old, before), (new, after)):
        answer = server.generate(TOKENS)
        assert answer.cached == HIT
        assert_same(answer, expected)


def test_the_same_weights_share_at_any_path_or_revision(lab, llm, models):
    expected = llm(models / "llama").generate(TOKENS)
    options = {"served_model_name": "other", "max_model_len": 256, "seed": 7, "max_num_seqs": 2}
    # The layout in which the Hugging Face Hub's client keeps what it has downloaded.
    repository, commit = lab.folder / "hub/models--somebody--llama", "c0ffee00" * 5
    shutil.copytree(models / "llama", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for model, more in [
        (models / "llama-in-shards", options),
        ("somebody/llama", {}),
        ("somebody/llama", {"revision": commit}),
    ]:
        answer = llm(model, **more).generate(TOKENS)
        assert answer.cached == HIT
        assert_same(answer, expected)


def test_dummy_weights_share_only_with_their_like(llm, models):
    llm(models / "llama", load_format="dummy").generate(TOKENS)
    assert checked(llm(models / "llama").generate, TOKENS).cached == 0
    # As in RL, where replicas start with dummy weights and are then sent the real ones.
    first, second = (llm(models / "llama", load_format="dummy") for _ in range(2))
    assert first.generate(TOKENS).cached == HIT
    for server, cached in ((first, 0), (second, HIT)):
        server.overwrite_weights(models / "llama-changed/model.safetensors")
        assert checked(server.generate, TOKENS).cached == cached


def test_an_operator_can_name_the_weights(llm, models, store):
    def named(weights_id, **options):
        return llm(
            models / "llama",
            kvferry_config("kv_both", master=store.address, weights_id=weights_id),
            **options,
        )

    named("run 1").generate(TOKENS)
    # No file is read, so the setting holds for loaders that have none.
    other = named("run 1", load_format="dummy")
    assert other.generate(TOKENS).cached == HIT
    other.scale_weights("qkv_proj", 2)
    assert other.generate(TOKENS).cached == named("run 2").generate(TOKENS).cached == 0


def test_with_hidden_weights_any_unknown_call_ends_the_sharing(llm, models):
    servers = [llm(models / "llama") for _ in range(2)]
    for server, cached in zip(servers, (0, HIT), strict=True):
        server.hide_a_weight()
        server.call("sleep")
        server.call("wake_up")
        assert server.generate(TOKENS).cached == cached
    for server in servers:
        server.call("collective_rpc", "check_health")
        assert server.generate(TOKENS).cached == 0


def test_kv_on_top_of_a_stale_prefix_cache_is_not_saved(llm, models):
    stale, clean = llm(models / "llama", enable_prefix_caching=True), llm(models / "llama")
    stale.generate(TOKENS[:70])
    for server in (stale, clean):
        server.overwrite_weights(models / "llama-changed/model.safetensors")
    assert clean.generate(TOKENS[:70]).cached == 0
    assert stale.generate(TOKENS).cached == 64
    assert checked(clean.generate, TOKENS).cached == 64
    # Once its own cache is reset, the server saves again.
    assert stale.call("reset_prefix_cache")
    longer = TOKENS + prompt("longer", 40)
    assert stale.generate(longer).cached == HIT
    assert checked(clean.generate, longer).cached == 128


def test_an_adapter_is_named_by_its_tensors(llm, models, tmp_path):
    path = str(replace(tmp_path / "adapter", models / "adapter-a"))
    first, second, adapter = llm(models / "llama", **LORA), llm(models / "llama", **LORA), ("name", 1, path)
    assert first.generate(TOKENS).cached == 0
    assert first.generate(TOKENS, adapter=adapter).cached == 0
    elsewhere = "other name", 2, str(models / "adapter-a")
    assert second.generate(TOKENS, adapter=elsewhere).cached == HIT

    # The first server keeps the adapter that it has loaded, and the second loads the new files.
    replace(path, models / "adapter-b")
    assert second.generate(TOKENS, adapter=adapter).cached == 0
    other = prompt("other", 100)
    assert first.generate(other, adapter=adapter).cached == 0
    assert second.generate(other, adapter=adapter).cached == 0

    only_b = prompt("only b", 100)
    expected = second.generate(only_b, adapter=adapter)
    first.add_adapter(*adapter, load_inplace=True)
    answer = first.generate(only_b, adapter=adapter)
    assert (answer.cached, answer.tokens) == (HIT, expected.tokens)

    # vLLM holds one adapter, so this drops the first, which then comes back from files that have changed.
    first.generate(TOKENS, adapter=elsewhere)
    replace(path, models / "adapter-a")
    assert first.generate(only_b, adapter=adapter).cached == 0


def test_media_that_vllm_names_by_a_counter(llm, models):
    tokens, options = [1, 3, *TOKENS], {"mm_processor_cache_gb": 0}
    red = llm(models / "llava", **options).generate(tokens, colour="red")
    other = llm(models / "llava", **options)
    blue = checked(other.generate, tokens, colour="blue")
    assert blue.cached == 0
    assert blue.logprobs != pytest.approx(red.logprobs, abs=2e-3)
    again = other.generate(tokens, colour="red")
    assert again.cached == HIT
    assert_same(again, red)


def test_kv_from_a_stale_encoder_cache_is_not_saved(llm, models):
    stale, clean = llm(models / "llava"), llm(models / "llava")
    stale.generate([1, 3, 7], colour="red")
    for server in (stale, clean):
        server.scale_weights("multi_modal_projector", 4)
    stale.generate([1, 3, *TOKENS], colour="red")
    assert checked(clean.generate, [1, 3, *TOKENS], colour="red").cached == 0
    stale.reset_encoder_cache()
    stale.generate([1, 3, 7, *TOKENS], colour="red")
    assert checked(clean.generate, [1, 3, 7, *TOKENS], colour="red").cached == HIT


def test_longrope_depends_on_the_longest_context(llm, models):
    llm(models / "longrope", max_model_len=256).generate(TOKENS)
    assert checked(llm(models / "longrope", max_model_len=512).generate, TOKENS).cached == 0
    assert checked(llm(models / "longrope", max_model_len=1024).generate, TOKENS).cached == HIT


def test_a_hand_off_of_other_embeddings_is_refused(llm, models):
    prefill, decode = (
        llm(models / "llama", kvferry_config(role), enable_prompt_embeds=True)
        for role in ("kv_producer", "kv_consumer")
    )
    assert hand_off(prefill, decode, TOKENS, TOKENS, as_embeddings=True).cached == len(TOKENS) - 1
    hand_off(prefill, decode, TOKENS, [*TOKENS[:-3], 4, 5, 6], as_embeddings=True)


def test_a_hand_off_between_other_weights_is_refused(llm, models, tmp_path):
    prefill = llm(replace(tmp_path / "model", models / "llama"), kvferry_config("kv_producer"))
    decode = llm(replace(tmp_path / "model", models / "llama-changed"), kvferry_config("kv_consumer"))
    hand_off(prefill, decode, TOKENS, TOKENS)


def test_the_draft_model_is_in_the_key(llm, models):
    def with_draft(name):
        draft = {"method": "draft_model", "model": str(models / name), "num_speculative_tokens": 2}
        return llm(models / "llama", speculative_config=draft)

    assert with_draft("llama-changed").generate(TOKENS).cached == 0
    assert with_draft("llama-in-shards").generate(TOKENS).cached == 0
    assert checked(with_draft("llama-changed").generate, TOKENS).cached >= 64
