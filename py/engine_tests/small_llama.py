"""Writes a two-layer Llama with random weights, using only the standard library."""

import json
import random
import struct

HIDDEN, WIDTH, KV_HEADS, LAYERS, VOCABULARY = 128, 64, 2, 2, 512
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "head_dim": WIDTH,
    "num_attention_heads": KV_HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
CHANGED = "model.layers.0.self_attn.k_proj.weight"


def write_model(folder, variant=0, **config):
    """Variants differ in the tensor `CHANGED` alone."""
    shapes = {"model.embed_tokens.weight": [VOCABULARY, HIDDEN], "model.norm.weight": [HIDDEN]}
    for layer in range(LAYERS):
        for name in ["input_layernorm", "post_attention_layernorm"]:
            shapes[f"model.layers.{layer}.{name}.weight"] = [HIDDEN]
        for name in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
            shapes[f"model.layers.{layer}.{name}_proj.weight"] = [HIDDEN, HIDDEN]
    _write_tensors(folder / "model.safetensors", shapes, lambda name: variant if name == CHANGED else 0)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return str(folder)


def write_adapter(folder, variant=0, alpha=8):
    prefix = "base_model.model.model.layers.0.self_attn.k_proj"
    shapes = {f"{prefix}.lora_A.weight": [8, HIDDEN], f"{prefix}.lora_B.weight": [HIDDEN, 8]}
    _write_tensors(folder / "adapter_model.safetensors", shapes, lambda _: variant)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": alpha, "target_modules": ["k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def _write_tensors(file, shapes, seed_of):
    header, data = {}, b""
    for name, shape in shapes.items():
        draw = random.Random(f"{name} {seed_of(name)}").gauss
        values = [draw(0, 0.1) for _ in range(shape[0] * shape[1])] if len(shape) == 2 else [1.0] * shape[0]
        packed = struct.pack(f"<{len(values)}f", *values)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(packed)]}
        data += packed
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
