"""Engines that find each other by name, through real metadata servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import namespaces
from mooncake import _metadata
from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore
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


def start_http(processes, spare_ports=lambda: 0, *_):
    server = processes.http_metadata_server(spare_ports())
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


def test_a_running_engine_keeps_its_token_when_the_file_changes(default_token, processes):
    url = start_http(processes).url
    target = named_target(processes, url)
    target("asker = initialized(LOOPBACK, url)")
    default_token.write_text("the token for the next start")
    assert target("asker.send_probe(name)") == 0


def test_known_peers_outlast_the_server(processes, server):
    target, engine = named_target(processes, server.url), initialized(LOOPBACK, server.url)
    assert write(engine, b"1111") == 0
    server.stop()
    assert engine.transfer_sync_write(NAME, 0, 0, 1 << 62) == -1
    assert write(engine, b"2222") == 0
    assert target("engine.read_bytes_from_buffer(base, 4)") == b"2222"
    with promptly():
        assert engine.send_probe(f"{LOOPBACK}:2") == -102


@pytest.mark.parametrize("start", [start_http, start_etcd, start_redis], ids=lambda start: start.__name__[6:])
def test_a_name_is_registered_again_with_a_server_that_comes_back_empty(
    processes, spare_ports, tmp_path, monkeypatch, start
):
    monkeypatch.setattr("mooncake._names._RENEW_SECONDS", 0.05)
    ports = [spare_ports(), spare_ports()]
    server = start(processes, iter(ports).__next__, tmp_path)
    engine = initialized(NAME, server.url)
    server.stop()
    (tmp_path / "empty").mkdir()
    start(processes, iter(ports).__next__, tmp_path / "empty")
    asker = initialized(LOOPBACK, server.url)
    eventually(lambda: asker.send_probe(NAME) == 0)
    del engine
    assert _metadata.connect(server.url).get(f"mooncake/rpc_meta/{NAME}") is None


def test_a_name_is_followed_although_its_old_address_still_answers(processes, monkeypatch):
    monkeypatch.setattr("mooncake._peers._TRUST_SECONDS", 0.1)
    server = start_http(processes)
    old, engine = initialized("old", server.url), initialized(LOOPBACK, server.url)
    new, path = initialized("new", server.url), "/metadata?key=mooncake/rpc_meta/"
    for target, name in [(old, "old"), (new, "new")]:
        base = target.allocate_managed_buffer(4)
        http(server.address, "DELETE", path + NAME)
        http(server.address, "PUT", path + NAME, http(server.address, "GET", path + name)[1])
        eventually(lambda base=base: engine.get_first_buffer_address(NAME) == base)


def test_a_call_to_a_silent_engine_ends_once_its_name_has_moved(processes, monkeypatch):
    for constant in ("_names._RENEW_SECONDS", "_names._CONTEST_SECONDS", "_peers._TRUST_SECONDS"):
        monkeypatch.setattr(f"mooncake.{constant}", 0.1)
    server, room = start_http(processes), bytearray(b"data")
    old, engine = named_target(processes, server.url), initialized(LOOPBACK, server.url)
    call = NAME, address_of(room), engine.get_first_buffer_address(NAME), 4
    old.pause()
    batch = engine.transfer_submit_write(*call)
    with ThreadPoolExecutor() as pool, promptly():
        blocked = pool.submit(engine.transfer_sync_write, *call)
        new = initialized(NAME, server.url)
        assert blocked.result() == engine.get_batch_transfer_status([batch]) == -1
    base = new.allocate_managed_buffer(4)
    assert (write(engine, b"data"), new.read_bytes_from_buffer(base, 4)) == (0, b"data")


def test_a_server_that_hangs_holds_up_no_transfer(processes, monkeypatch):
    monkeypatch.setattr("mooncake._peers._TRUST_SECONDS", 0)
    server = start_http(processes)
    target, engine = initialized(NAME, server.url), initialized(LOOPBACK, server.url)
    assert engine.get_first_buffer_address(NAME) == 0 < target.allocate_managed_buffer(4)
    server.pause()
    with promptly():
        assert [write(engine, b"1111") for _ in range(10)] == [0] * 10
    server.resume()


def test_an_engine_may_be_called_anything(processes):
    with namespaces.pair() as (near, far):
        url = f"http://{near.at(8080)}/metadata"
        processes.listening(*near.prefix, command("mooncake_http_metadata_server"))
        names = [near.at(8080), far.at(99999), "localhost:80", "192.0.2.99:1", "decode 0/é?&#"]
        target, asker = processes.python(far.prefix), processes.python(near.prefix)
        target("engines = [initialized(name, url) for name in names]", names=names, url=url)
        asker("engine = initialized('asker', url)", url=url)
        assert asker("[engine.send_probe(name) for name in names]", names=names) == [0] * len(names)


def test_an_engine_announces_ipv6_when_asked_to(processes):
    with namespaces.pair() as (host, _):
        namespaces.ip(f"-n {host.namespace} address add 2001:db8::1/64 dev wire nodad")
        server = processes.listening(*host.prefix, command("mooncake_http_metadata_server"), "--host=::1")
        python = processes.python(host.prefix, MC_USE_IPV6="1")
        python("engine = initialized('label', f'http://{server}')", server=server.address)
        _, record = python("http(server, 'GET', '/metadata?key=mooncake/rpc_meta/label')")
        assert json.loads(record)["ip_or_host_name"] == "2001:db8::1"


def test_mooncakes_bearer_token_guards_the_http_server(processes, monkeypatch):
    monkeypatch.setenv("MC_METADATA_HTTP_TOKEN", "sesame")
    server = start_http(processes)
    assert initialized(NAME, server.url)
    assert http(server.address, "GET", "/metadata?key=a", Authorization="Bearer sesame")[0] == 404
    for wrong in ("", "sesam"):
        monkeypatch.setenv("MC_METADATA_HTTP_TOKEN", wrong)
        assert TransferEngine().initialize(LOOPBACK, server.url, "tcp", "") == -1


def test_etcds_members_may_be_urls(processes, spare_ports, tmp_path, refusing):
    address = start_etcd(processes, spare_ports, tmp_path).address
    flags = f"--rpc_address={LOOPBACK}", "--port=0", "--enable_ha", f"--etcd_endpoints=http://{address}/"
    processes.listening(command("mooncake_master"), *flags).expect("leads etcd")
    for url in (f"etcd://http://{address}", f"ETCD://http://{refusing}/; etcd://{address}/"):
        assert initialized(url, url).send_probe(url) == 0
        assert MooncakeDistributedStore().setup(LOOPBACK, url, 0, 0, "tcp", "", url) == 0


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
        ("etcd://https://{refusing}", "KVFERRY_ETCD_TLS_DIR"),
    ],
)
def test_an_unusable_server_fails_initialize_with_the_cause(processes, refusing, url, cause):
    names, python = {"refusing": refusing, "other": start_http(processes).address}, processes.python()
    python("from mooncake.engine import TransferEngine; engine = TransferEngine()")
    assert python("engine.initialize(LOOPBACK, url, 'tcp', '')", url=url.format(**names)) == -1
    assert cause.format(**names) in python.log
    assert python("engine.initialize(LOOPBACK, 'P2PHANDSHAKE', 'tcp', '')") == 0
