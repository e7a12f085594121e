"""Names the LoRA adapters of a worker by their tensors, since a name or a path can be pointed at others."""

import itertools
import uuid
import weakref
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest

from kvferry import _checkpoint
from kvferry._cache import fingerprint
from kvferry.vllm import _tensors
from kvferry.vllm._messages import Adapter, AdapterVersion

_log = init_logger("vllm.kvferry")


class Adapters:
    """Hashes each adapter as vLLM's LoRA manager loads it. Use it on vLLM's thread."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._load_unhashed = manager, manager._load_adapter
        manager._load_adapter = self._load
        self._serials = itertools.count()
        self._versions: weakref.WeakKeyDictionary[Any, AdapterVersion] = weakref.WeakKeyDictionary()
        #: For each id, the state of the files that were last loaded, and what they held.
        self._latest: dict[int, tuple[object, AdapterVersion]] = {}

    def version_for(self, request: Any) -> AdapterVersion | None:
        """The adapter that a request would be computed with now."""
        if (resident := self._resident(request.lora_int_id)) is not None and not request.load_inplace:
            return self._versions.get(resident)
        try:
            return self._known(request, _file_states(request)) or self._versions[self._load(request)]
        except Exception as error:
            # vLLM meets the same failure when it loads the adapter, and reports it.
            _log.warning("kvferry: the adapter %s shares no KV: %r", request.lora_path, error)
            return None

    def is_current(self, adapter: Adapter) -> bool:
        if (resident := self._resident(adapter.id)) is not None:
            return self._versions.get(resident) in adapter.versions
        return self._latest[adapter.id][1] in adapter.versions

    def _resident(self, adapter_id: int) -> Any:
        return self._manager._adapter_manager.list_adapters().get(adapter_id)

    def _known(self, request: Any, files: object) -> AdapterVersion | None:
        latest = self._latest.get(request.lora_int_id)
        return latest[1] if files and latest and latest[0] == files else None

    def _load(self, request: Any) -> Any:
        before = _file_states(request)
        adapter = self._load_unhashed(request)
        version = self._known(request, before if before == _file_states(request) else None)
        if version is None:
            digest, latest = self._digest(request, adapter, before), self._latest.get(request.lora_int_id)
            is_same = latest is not None and latest[1].digest == digest
            version = latest[1] if latest and is_same else AdapterVersion(digest, next(self._serials))
        files = before if before == _file_states(request) else None
        self._latest[request.lora_int_id] = files, version
        self._versions[adapter] = version
        return adapter

    def _digest(self, request: Any, adapter: Any, files: object) -> str:
        """An adapter that cannot be hashed gets a name that no other has."""
        try:
            if self._manager._adapter_manager.moe_ep_load_spec is None:
                return _tensors.digest({name: it for name, it in vars(adapter).items() if name != "id"})
            # With expert parallelism, a worker has loaded only its own experts.
            folder = Path(request.lora_path).expanduser()
            found = _checkpoint.digest(folder, None), (folder / "adapter_config.json").read_bytes()
            if files and files == _file_states(request):
                return fingerprint(found, request.is_3d_lora_weight)
        except Exception as error:
            _log.warning(
                "kvferry: the adapter %s shares KV with no other server: %r", request.lora_path, error
            )
        return uuid.uuid4().hex


def _file_states(request: Any) -> object:
    """Changes when an adapter's files do. It is false for an adapter that has no local folder."""
    # RL frameworks pass tensors in a subclass, with a path that means nothing.
    if type(request) is not LoRARequest:
        return None
    try:
        states = {file: file.stat() for file in Path(request.lora_path).expanduser().iterdir()}
    except OSError:
        return None
    return {file: (it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for file, it in states.items()}
