"""NIXL, on UCX, behind the calls of Mooncake's engine that the benchmark makes."""

import os
import socket
import time
from collections.abc import Sequence

import numpy as np

from versus.hosts import DEVICE

_Ints = Sequence[int]


class NixlEngine:
    def __init__(self, host: str, place: str) -> None:
        if place == "wire":
            # UCX would see that both ends share a kernel, and go around the wire.
            os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES=DEVICE)
        from nixl_cu12 import nixl_agent, nixl_agent_config

        with socket.create_server((host, 0)) as free:
            self._port: int = free.getsockname()[1]
        config = nixl_agent_config(enable_prog_thread=True, enable_listen_thread=True, listen_port=self._port)
        self._agent = nixl_agent(f"{host}:{self._port}", config)
        self._known: set[str] = set()

    def get_rpc_port(self) -> int:
        return self._port

    def register_memory(self, address: int, size: int) -> int:
        self._agent.register_memory([(address, size, 0, "")], "DRAM")
        return 0

    def batch_transfer_sync_write(self, peer: str, local: _Ints, remote: _Ints, lengths: _Ints) -> int:
        return self._move("WRITE", peer, local, remote, lengths)

    def batch_transfer_sync_read(self, peer: str, local: _Ints, remote: _Ints, lengths: _Ints) -> int:
        return self._move("READ", peer, local, remote, lengths)

    def transfer_sync_write(self, peer: str, local: int, remote: int, length: int) -> int:
        return self._move("WRITE", peer, [local], [remote], [length])

    def _meet(self, peer: str) -> None:
        host, port = peer.split(":")
        self._agent.fetch_remote_metadata(peer, host, int(port))
        while not self._agent.check_remote_metadata(peer):
            time.sleep(0.01)
        self._known.add(peer)

    def _move(self, verb: str, peer: str, local: _Ints, remote: _Ints, lengths: _Ints) -> int:
        if peer not in self._known:
            self._meet(peer)
        sides = []
        for addresses in (local, remote):
            rows = np.zeros((len(lengths), 3), np.uint64)
            rows[:, 0], rows[:, 1] = addresses, lengths
            sides.append(self._agent.get_xfer_descs(rows, "DRAM"))
        handle = self._agent.initialize_xfer(verb, *sides, peer)
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        self._agent.release_xfer_handle(handle)
        return 0 if state == "DONE" else -1
