"""vLLM's own `MooncakeConnector`, which asks for the index of its GPU. On a CPU that raises, so it gets 0."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector

torch.accelerator.current_device_index = lambda: 0


class CpuMooncakeConnector(mooncake_connector.MooncakeConnector):  # type: ignore[misc]
    pass
