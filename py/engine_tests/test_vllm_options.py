from cpu_lab import VLLM_PYTHON
from remote import Remote


def test_options_that_would_give_wrong_output(lab):
    with Remote("in_vllm", lab.environment("kvferry"), VLLM_PYTHON) as vllm:
        assert vllm.verdict() == vllm.verdict(pooler_config=True, is_prefix_caching_supported=True) == "auto"
        assert vllm.verdict(enable_sleep_mode=True) == "local"
        assert "sleep mode" in vllm.verdict({"transport": "rdma"}, enable_sleep_mode=True)
        assert "causal" in vllm.verdict(non_causal=True)
        assert "pooling" in vllm.verdict(pooler_config=True, is_prefix_caching_supported=False)
        assert vllm.handoff_prompt("/v1") == vllm.handoff_prompt("/v1") != vllm.handoff_prompt("/v2")
