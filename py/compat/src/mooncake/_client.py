"""`mooncake_client`, which lends memory, and how a store that `setup_dummy` points at it learns the rest."""

import contextlib
import json
import signal
import sys
import time

from kvferry import ProtocolError, UnreachableError, _native
from mooncake import _command, _http, _settings
from mooncake._flags import Flags
from mooncake._setup import CONNECT_SECONDS, Setup

_PROGRAM = "mooncake_client"
_HELP = """\
Lends memory to a kvferry store, with Mooncake's flags, written --name=value or --name value.

  --master_server_address   the master (127.0.0.1:50051)
  --global_segment_size     how much to lend (4 GB)
  --host                    where clients find the memory, as host or host:port (the route to the master)
  --port                    where stores that use setup_dummy find this process (50052)
  --enable_offload          spill to the directory MOONCAKE_OFFLOAD_FILE_STORAGE_PATH
  --protocol, --device_names, --tenant_id
                            as in a store's setup; those stores take them over

--metadata_server and --local_buffer_size are not needed. Other flags are ignored with a warning.
On SIGTERM it first moves its values to other nodes, for up to 20 s.

Example:
  mooncake_client --master_server_address=cache-master:50051 --global_segment_size=64GB"""

_PORT = 50052
_DRAIN_SECONDS = 20.0
_PATH = "/kvferry/setup"
#: The key in `setup`'s dict for each flag.
_KEYS = {
    "host": "local_hostname",
    "master_server_address": "master_server_addr",
    "global_segment_size": "global_segment_size",
    "protocol": "protocol",
    "device_names": "rdma_devices",
    "tenant_id": "tenant_id",
}


def main() -> int:
    with _command.exit_on_error(_PROGRAM), contextlib.ExitStack() as parts:
        flags = Flags(
            sys.argv[1:], [*_KEYS, "port", "metadata_server", "local_buffer_size"], ["enable_offload"]
        )
        flags.answer_questions(_PROGRAM, _HELP)
        flags.warn_of_others(_PROGRAM)
        config = {"global_segment_size": "4 GB"} | {_KEYS[it]: flags[it] for it in _KEYS if it in flags}
        config["enable_ssd_offload"] = str(flags.is_on("enable_offload"))
        setup, port = Setup.from_mapping(config), flags.port("port", _PORT)
        wait = _command.catch_termination()
        client, node = setup.connect()
        client.close()
        if node is not None:
            parts.callback(node.close)
            config["local_hostname"] = node.address
            _command.say(_PROGRAM, f"node {node.address} lends {setup.global_segment_size} bytes")
        answer = json.dumps(config | {"global_segment_size": "0"}).encode()

        def describe(request: _http.Request) -> tuple[int, bytes]:
            return (200, answer) if request.path == _PATH else (404, b"this port serves only setup_dummy")

        # Stores usually come over loopback, whatever --host says.
        host, _ = _native.parse_address(setup.local_hostname)
        host = host if host.startswith("127.") or host == "::1" else ""
        _command.say(_PROGRAM, f"listening on {parts.enter_context(_http.serving(host, port, describe))}")
        if wait() == signal.SIGTERM and node is not None:
            node.drain(_DRAIN_SECONDS, signal.sigpending)
    return 0


def setup_from(server_address: str) -> Setup:
    """The settings of a store that joins the same pool as the `mooncake_client` there, and lends nothing."""
    host, port = _native.parse_address(server_address)
    address = _settings.join_address(host or "127.0.0.1", port or _PORT)
    deadline = time.monotonic() + CONNECT_SECONDS
    while True:
        try:
            status, body = _http.request(f"{_PROGRAM} {address}", "GET", f"http://{address}{_PATH}")
            break
        except UnreachableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    if status != 200 or (config := _http.json_object(body)).get("global_segment_size") != "0":
        raise ProtocolError(f"what answers at {address} is not kvferry's {_PROGRAM}")
    return Setup.from_mapping(config)
