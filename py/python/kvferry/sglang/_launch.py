"""What shapes the KV cache of an SGLang server, from the arguments that it was launched with."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context, process_model_config

from kvferry._cache import fingerprint
from kvferry._checkpoint import CheckpointError
from kvferry.sglang._files import Digests, checkpoint, known, process_start, small_file, unknown

#: Every argument in SGLang's group `model` is in the key, new ones too, unless its name begins with one of
#: these. They say where the weights are and how they are fetched, or name a file whose contents count.
_HARMLESS = (
    "checkpoint_engine_wait_weights_before_ready",
    "custom_weight_loader",
    "decrypted_",
    "delete_ckpt_after_loading",
    "download_dir",
    "engine_info_bootstrap_port",
    "load_format",
    "model_checksum",
    "model_loader_extra_config",
    "model_path",
    "modelexpress_config",
    "modelopt_checkpoint_save_path",
    "modelopt_export_path",
    "quantization_param_path",
    "remote_instance_weight_loader_",
    "revision",
    "startup_weight_load_mode",
    "weight_cache_",
    "weight_loader_",
    # These two are in the key as the model's configuration has resolved them.
    "context_length",
    "dtype",
)
#: Arguments of other groups that change the model, or the format of a pool.
_SHAPING = (
    "device",
    "dllm_algorithm",
    "dllm_algorithm_config",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_fp4_indexer",
    "enable_fp4_indexer",
    "enable_int8_mamba_checkpoint",
    "enable_precise_embedding_interpolation",
    "kt_method",
    "mamba_ssm_dtype",
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
)
#: With any of these, some weights do not come from the model's path.
_OTHER_SOURCES = (
    "checkpoint_engine_wait_weights_before_ready",
    "kt_weight_path",
    "modelopt_checkpoint_restore_path",
)
_NOT_CONFIGURATION = ("_name_or_path", "name_or_path", "transformers_version")


@functools.cache
def arguments() -> Mapping[str, Any]:
    """Empty outside a server. Read once, because a weight update overwrites the model's path."""
    context = get_context()
    return context.resolved_server_args_dict() if context.is_config_namespace_published("model") else {}


@functools.cache
def configuration() -> str:
    """A digest of everything but the weights."""
    if not (given := arguments()):
        return ""
    model, groups = process_model_config(), namespace_of(type(get_context().server_args))
    names = [name for name, group in groups.items() if group == "model" and not name.startswith(_HARMLESS)]
    facts = {name: given.get(name) for name in [*names, *_SHAPING]}
    resolved = [model.hf_config.to_dict(), model.dtype, model.quantization, model.context_len]
    return fingerprint(sglang.__version__, json.dumps(_plain([facts, resolved]), sort_keys=True, default=str))


@functools.cache
def weights() -> Digests:
    """Begins to hash the model, its draft model and the adapters that were named at launch."""
    if cause := _obstacle():
        return unknown(cause)
    given, start = arguments(), process_start()
    hash_files = functools.partial(checkpoint, since=start, cache=given["download_dir"])
    digests = hash_files(given["model_path"], load_format=given["load_format"], revision=given["revision"])
    if (draft := given["speculative_draft_model_path"]) not in (None, given["model_path"]):
        load_format = given["speculative_draft_load_format"] or given["load_format"]
        digests += hash_files(
            draft, load_format=load_format, revision=given["speculative_draft_model_revision"]
        )
    # A page's hash covers its adapter's id. That is random for an adapter that is loaded later, but for these
    # it is made from the name and the path.
    for adapter in sorted(get_context().config_leaf("lora_paths") or [], key=lambda it: it.lora_id):
        digests += known(adapter.lora_id) + checkpoint(adapter.lora_path, start)
    if scales := given["quantization_param_path"]:
        try:
            digests += known(small_file(Path(scales), start))
        except (OSError, CheckpointError) as error:
            return unknown(str(error))
    return digests


def _obstacle() -> str | None:
    if not (given := arguments()):
        return "this process is not an SGLang server"
    if given["hicache_storage_backend"] != "dynamic" or any(
        "hicache_storage_backend" in fields for _, fields in get_context().overrides_log()
    ):
        return "the backend was attached to a running server, whose weights may have been updated before"
    if given["weight_cache_mode"] == "client":
        return "the weights come from a weight cache daemon"
    for name in _OTHER_SOURCES:
        if given.get(name):
            return f"--{name.replace('_', '-')} takes weights from outside the model's path"
    model = process_model_config()
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    original = getattr(model.hf_text_config, "original_max_position_embeddings", None)
    original = rope.get("original_max_position_embeddings", original) or 0
    if rope.get("rope_type", rope.get("type")) in ("longrope", "su") and model.context_len > original:
        return (
            f"with a --context-length above {original}, SGLang chooses LongRoPE's factors anew for each batch"
        )
    return None


def _plain(value: object) -> object:
    """Drops paths, and turns keys into text so that they can be sorted."""
    if isinstance(value, Mapping):
        return {str(key): _plain(it) for key, it in value.items() if key not in _NOT_CONFIGURATION}
    if isinstance(value, list | tuple):
        return [_plain(it) for it in value]
    return value
