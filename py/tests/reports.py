"""The configurations of five failures that Mooncake's users reported, and a way to ask the doctor.

Their addresses are those for documentation, so they are used only offline or on a test's own hosts.
"""

import contextlib
import json
import time

from support import command, run

SGLANG = """\
export MOONCAKE_TE_META_DATA_SERVER="http://192.0.2.1:8080/metadata"
export MOONCAKE_MASTER="192.0.2.1:50051"
export MOONCAKE_PROTOCOL="rdma"
export MOONCAKE_DEVICE="mlx5_8"
export MOONCAKE_GLOBAL_SEGMENT_SIZE=53687091200
"""
LOCALHOST = {
    "local_hostname": "localhost",
    "metadata_server": "etcd://localhost:2379",
    "protocol": "tcp",
    "device_name": "",
    "master_server_address": "localhost:50001",
}
WILDCARD = LOCALHOST | {
    "local_hostname": "0.0.0.0",
    "metadata_server": "etcd://0.0.0.0:2379",
    "global_segment_size": 33554432000,
    "local_buffer_size": 10737418240,
    "master_server_address": "0.0.0.0:50001",
}
PIPE_ON_ONE_HOST = {
    "prefill_url": "192.0.2.1:13003",
    "decode_url": "192.0.2.1:13008",
    "metadata_server": "http://192.0.2.9:8999",
    "metadata_backend": "http",
    "protocol": "rdma",
    "device_name": "mlx5_1",
}
PIPE_ON_TWO_HOSTS = PIPE_ON_ONE_HOST | {"decode_url": "192.0.2.2:13008"}


def save(path, config):
    path.write_text(config if isinstance(config, str) else json.dumps(config, indent=4))
    return str(path)


@contextlib.contextmanager
def within_five_seconds():
    started = time.monotonic()
    yield
    assert time.monotonic() - started < 5


class Diagnosis:
    def __init__(self, status, output):
        print(output)
        self.findings = json.loads(output)["findings"]
        assert status == bool(self.said("fault"))
        assert all(bool(it["remedy"]) == (it["level"] != "ok") for it in self.findings)

    def said(self, level, check=None):
        """The findings of that level as text, with one on each line."""
        found = [it for it in self.findings if it["level"] == level and check in (None, it["check"])]
        return "".join(f"{it['message']} => {it['remedy']}\n" for it in found)


def doctor(*words, prefix=(), **settings):
    settings = {"KVFERRY_TRANSPORT": ""} | settings
    result = run(*prefix, command("kvferry"), "doctor", "--json", *words, **settings)
    assert "panic" not in result.stderr
    return Diagnosis(result.returncode, result.stdout)
