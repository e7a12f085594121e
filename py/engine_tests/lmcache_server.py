"""Starts LMCache's multiprocess server as its users do, with the example's L2 adapter."""

import json
from pathlib import Path

from cpu_lab import LOOPBACK, OTHERS_PYTHON

EXAMPLE = json.loads((Path(__file__).parents[1] / "examples/lmcache-l2.json").read_text())


def start(lab, master, *, serde=None, **params):
    """Returns at once; wait with `ready`. Clients connect to the server's `client_port`."""
    adapter = EXAMPLE | {"adapter_params": {"master": master.address, **params}}
    if serde:
        adapter["serde"] = serde
    port, client_port = lab.port(), lab.port()
    words = [OTHERS_PYTHON.with_name("lmcache"), "server", "--l1-size-gb", 0.1, "--eviction-policy", "LRU"]
    words += ["--host", LOOPBACK, "--port", client_port, "--http-host", LOOPBACK, "--http-port", port]
    # A client without CUDA copies its blocks itself.
    words += ["--supported-transfer-mode", "auto"]
    words += ["--l2-adapter", json.dumps(adapter)]
    server = lab.start("lmcache", port, *words, env=lab.environment("kvferry"))
    server.client_port = client_port
    return server


def status(server):
    """The adapter's part of the server's status page."""
    return json.loads(server.get("/status"))["storage_manager"]["l2_adapters"][0]


def stop(server):
    """Asks the server to end, and waits until it has."""
    server._process.terminate()
    server._process.wait(60)
