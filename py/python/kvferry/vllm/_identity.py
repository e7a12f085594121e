"""Names everything in a server's configuration and checkpoint that shapes the bytes of its KV."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE
from vllm import envs
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from kvferry import _checkpoint
from kvferry._cache import fingerprint
from kvferry._checkpoint import CheckpointError
from kvferry.vllm import _fields

_log = init_logger("vllm.kvferry")

#: The load formats that read the files at the model's path, and nothing else.
_FILE_FORMATS = (
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "mistral",
    "pt",
)
#: vLLM's hash of an image covers neither these files nor what they make of it.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
#: In a Hugging Face configuration, these say where it was read, what wrote it, and how it is served.
_NOT_THE_MODEL = ("_", "transformers_version", "max_model_len")
#: The kinds of RoPE whose frequencies do not depend on `max_model_len`.
_FIXED_ROPE = {"default", "mrope", "linear", "llama3", "ntk", "proportional", "yarn", "deepseek_yarn"}
#: The kinds that depend only on whether it is above a length in the model's configuration.
_SWITCHED_ROPE = {"longrope", "su", "dynamic"}


def config_digest(config: Any) -> str:
    """The same for any path of the model and any parallel layout. A field that is not classified counts."""
    described = _describe(config)
    # It counts only for requests with an adapter. See `lora_config_digest`.
    del described["lora_config"]
    if draft_of(config) is None:
        # Speculation without a draft model writes no KV of its own.
        del described["speculative_config"]
    else:
        described["speculative_config"] = _without(described["speculative_config"], _fields.COPIED_TO_DRAFT)
    variables = {name: value for name in _fields.VARIABLES if (value := getattr(envs, name, None))}
    return fingerprint(described, variables)


def lora_config_digest(config: Any) -> str:
    return fingerprint(_describe(config.lora_config))


def draft_of(config: Any) -> Any:
    """The draft model's configuration, if there is such a model."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is speculation.target_model_config:
        return None
    return speculation.draft_model_config


def checkpoint_in_background(config: Any) -> "Future[str]":
    """Hashes the model's files and its draft's. Gives `CheckpointError` if other weights were loaded."""
    # vLLM sets this to the time in nanoseconds, before it loads the model.
    created = re.match(r"\d{19}", config.instance_id)
    started = int(created[0]) / 1e9 if created else 0.0
    models = [(config.model_config, config.load_config)]
    if (draft := draft_of(config)) is not None:
        load = config.speculative_config.draft_load_config or config.load_config
        # A draft such as MTP is part of the model's own checkpoint.
        if (draft.model, load) != (config.model_config.model, config.load_config):
            models.append((draft, load))
    return _checkpoint.in_background(lambda: fingerprint([_files_digest(*it, started) for it in models]))


def _files_digest(model: Any, load: Any, started: float) -> str:
    if load.load_format not in _FILE_FORMATS or model.model_weights:
        raise CheckpointError(f"the load format '{load.load_format}' did not read them from local files")
    is_local = Path(model.model).exists()
    folder = Path(model.model) if is_local else _snapshot(model, load)
    # A commit's files never change, and this server may itself have downloaded them.
    unchanged_since = started if is_local else None
    weights = _checkpoint.digest(folder, unchanged_since, safetensors_first=load.load_format != "pt")
    # A folder can hold both Mistral's files and Hugging Face's.
    reads_mistral = load.load_format in ("auto", "mistral") and any(folder.glob("consolidated*.safetensors"))
    runs_own_code = model.trust_remote_code and model.using_transformers_backend()
    code = {file.name: file.read_bytes() for file in sorted(folder.glob("*.py")) if runs_own_code}
    return fingerprint(weights, reads_mistral, code)


def _snapshot(model: Any, load: Any) -> Path:
    """Where the Hugging Face Hub's client has put the commit that vLLM loaded."""
    if (commit := getattr(model.revision, "resolved", None)) is None:
        raise CheckpointError(f"the commit of {model.model} is not known")
    return Path(
        load.download_dir or HF_HUB_CACHE, f"models--{model.model.replace('/', '--')}", "snapshots", commit
    )


def _describe(value: Any) -> Any:
    """Plain data whose `repr` is the same in every process."""
    if hasattr(value, "to_diff_dict"):
        return _describe(_without(value.to_dict(), _NOT_THE_MODEL))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _describe_fields(value)
    if isinstance(value, Mapping):
        return {str(name): _describe(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_describe(it) for it in value]
    return value


def _describe_fields(config: Any) -> dict[str, Any]:
    classified = next(
        (_fields.FIELDS[it.__name__] for it in type(config).__mro__ if it.__name__ in _fields.FIELDS), None
    )
    described = {}
    for name in sorted(field.name for field in dataclasses.fields(config)):
        if classified is not None and name in classified.harmless:
            continue
        if classified is not None and name not in classified.in_key:
            _log.info_once(
                "kvferry: the unknown setting %s.%s is part of the keys", type(config).__name__, name
            )
        value = getattr(config, name, None)
        described[name] = Path(value).read_bytes() if value and name in _fields.FILES else _describe(value)
    if classified is _fields.FIELDS["ModelConfig"]:
        described["max_model_len"] = _length_for_rope(config)
        if config.multimodal_config is not None:
            files = [get_hf_file_to_dict(name, config.model, config.revision) for name in _PROCESSOR_FILES]
            described["processors"] = _describe(files)
    return described


def _without(value: Any, beginnings: tuple[str, ...]) -> Any:
    """Drops from nested dictionaries the names that begin with one of these."""
    if not isinstance(value, dict):
        return value
    return {
        name: _without(it, beginnings) for name, it in value.items() if not str(name).startswith(beginnings)
    }


def _length_for_rope(model: Any) -> object:
    """As much of `max_model_len` as the rotation of the keys depends on."""
    entries = list(_entries(model.hf_config.to_dict()))
    kinds = {str(it) for name, it in entries if name == "rope_type"}
    if kinds <= _FIXED_ROPE:
        return None
    # A length that is fitted to the memory is set after the model has been built with the longest.
    if model.original_max_model_len == -1:
        return "longest"
    if not kinds <= _FIXED_ROPE | _SWITCHED_ROPE:
        return model.max_model_len
    limits = {it for name, it in entries if name.endswith("max_position_embeddings") and it is not None}
    return [model.max_model_len > limit for limit in sorted(limits)]


def _entries(nested: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from _entries(value)
        else:
            yield str(name), value
