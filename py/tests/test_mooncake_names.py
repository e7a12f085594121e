"""Engines that find each other by name, through real metadata servers."""

import json

import pytest

from mooncake.engine import TransferEngine
from support import LOOPBACK, address_of, command, eventually, http, initialized, program, promptly

#: The port in a name is only a label.
NAME = f"{LOOPBACK}:1"


def start_etcd(processes, spare_ports, folder):
    server = processes.etcd(folder, [(f"{LOOPBACK}:{spare_ports()}", f"{LOOPBACK}:{spare_ports()}")])[0]
    server.url = f"etcd://{server.address}"
    return server


def start_redis(processes, spare_ports, folder, *options):
    port = str(spare_ports())
    server = processes.start(
        program("redis-server"), "--bind", LOOPBACK, "--port", port, "--dir", folder, *options
    )
    server.expect("Ready to accept")
    server.url = f"redis://{LOOPBACK}:{port}"
    return server


def start_http(processes, *_):
    server = processes.http_metadata_server()
    server.url = f"http://{server.address}/metadata"
    return server


def start_master(processes, *_):
    flags = (
        f"--rpc_address={LOOPBACK}",
        f"--http_metadata_server_host={LOOPBACK}",
        "--http_metadata_server_port=0",
    )
    server = processes.listening(
        command("mooncake_master"), "--port=0", "--enable_http_metadata_server", *flags
    )
    server.url = server.expect(r"metadata server at (\S+)")[1]
    return server


@pytest.fixture(
    params=[start_http, start_master, start_etcd, start_redis], ids=lambda start: start.__name__[6:]
)
def server(request, processes, spare_ports, tmp_path):
    return request.param(processes, spare_ports, tmp_path)


def named_target(processes, url):
    target = processes.python()
    target("engine = initialized(name, url); base = engine.allocate_managed_buffer(4)", name=NAME, url=url)
    return target


def write(engine, data):
    room = bytearray(data)
    return engine.transfer_sync_write(NAME, address_of(room), engine.get_first_buffer_address(NAME), 4)


def test_a_name_leads_to_its_engine_and_then_to_its_successor(processes, server):
    engine = initialized(LOOPBACK, server.url)
    assert engine.send_probe(NAME) == -1
    for data in (b"1111", b"2222"):
        target = named_target(processes, server.url)
        # For a moment the last address is still trusted.
        eventually(lambda: engine.send_probe(NAME) == 0)
        assert write(engine, data) == 0
        assert target("engine.read_bytes_from_buffer(base, 4)") == data
        assert TransferEngine().initialize(NAME, server.url, "tcp", "") == -1
        target.stop()


def test_an_engine_that_exits_takes_its_name_along(processes, server):
    target, asker = named_target(processes, server.url), processes.python()
    asker("engine = initialized(LOOPBACK, url)", url=server.url)
    target.popen.stdin.close()
    assert target.popen.wait() == 0
    assert asker("engine.send_probe(name)", name=NAME) == -1
    assert f"knows no engine named '{NAME}'" in asker.log


def test_known_peers_outlast_the_server(processes, server):
    target, engine = named_target(processes, server.url), initialized(LOOPBACK, server.url)
    assert write(engine, b"1111") == 0
    server.stop()
    assert engine.transfer_sync_write(NAME, 0, 0, 1 << 62) == -1
    assert write(engine, b"2222") == 0
    assert target("engine.read_bytes_from_buffer(base, 4)") == b"2222"
    with promptly():
        assert engine.send_probe(f"{LOOPBACK}:2") == -102


def test_etcd_may_be_a_bare_list_with_a_dead_member(processes, spare_ports, tmp_path, refusing):
    address = start_etcd(processes, spare_ports, tmp_path).url.removeprefix("etcd://")
    named_target(processes, f"{refusing},{address}")
    engine = TransferEngine()
    assert engine.initialize_ext(LOOPBACK, address, "tcp", "", "etcd") == engine.send_probe(NAME) == 0


def test_redis_with_a_password_and_a_database(processes, spare_ports, tmp_path, monkeypatch):
    url = start_redis(processes, spare_ports, tmp_path, "--requirepass", "sesame").url
    assert TransferEngine().initialize(LOOPBACK, url, "tcp", "") == -1
    monkeypatch.setenv("MC_REDIS_PASSWORD", "sesame")
    named_target(processes, url)
    assert initialized(LOOPBACK, url).send_probe(NAME) == 0
    monkeypatch.setenv("MC_REDIS_DB_INDEX", "1")
    assert initialized(LOOPBACK, url).send_probe(NAME) == -1


def test_records_are_mooncakes_and_clusters_are_apart(processes, spare_port, monkeypatch):
    server, name = processes.http_metadata_server().address, f"{LOOPBACK}:{spare_port}"
    outsider = initialized(LOOPBACK, f"http://{server}")
    monkeypatch.setenv("MC_METADATA_CLUSTER_ID", "blue")
    monkeypatch.setenv("MC_LEGACY_RPC_PORT_BINDING", "1")
    engine = TransferEngine()
    assert engine.initialize_ext(name, server, "tcp", "", "http") == 0
    _, record = http(server, "GET", f"/metadata?key=mooncake/blue/rpc_meta/{name}")
    assert json.loads(record) == {"ip_or_host_name": LOOPBACK, "rpc_port": spare_port}
    assert (engine.send_probe(name), outsider.send_probe(name)) == (0, -1)


def test_a_bad_record_fails_lookups_until_an_engine_takes_the_name(processes):
    server = start_http(processes)
    assert http(server.address, "PUT", f"/metadata?key=mooncake/rpc_meta/{NAME}", b"[1]")[0] == 200
    engine = initialized(LOOPBACK, server.url)
    assert engine.send_probe(NAME) == -1
    named_target(processes, server.url)
    assert engine.send_probe(NAME) == 0


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{refusing}", "{refusing}"),
        ("etcd://{refusing}", "{refusing}"),
        ("redis://{refusing}", "{refusing}"),
        ("http://{other}/elsewhere", "status 404"),
        ("etcd://{other}", "is it etcd"),
        ("zookeeper://{refusing}", "zookeeper"),
        ("etcd://", "no address"),
    ],
)
def test_an_unusable_server_fails_initialize_with_the_cause(processes, refusing, url, cause):
    names, python = {"refusing": refusing, "other": start_http(processes).address}, processes.python()
    python("from mooncake.engine import TransferEngine; engine = TransferEngine()")
    assert python("engine.initialize(LOOPBACK, url, 'tcp', '')", url=url.format(**names)) == -1
    assert cause.format(**names) in python.log
    assert python("engine.initialize(LOOPBACK, 'P2PHANDSHAKE', 'tcp', '')") == 0
