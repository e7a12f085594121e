"""Mutual TLS on the store's and the engines' connections, on the pages, and to etcd."""

import http.client
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

import kvferry
from certificates import Authority
from support import LOOPBACK, MIB, command, connect, eventually, noise, program, run, values

CONNECT = "import kvferry; store = kvferry.Store(master)"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def tls(authority, tmp_path, monkeypatch):
    """The folder of every process that is started from then on."""
    monkeypatch.setenv("KVFERRY_TLS_DIR", authority.issue(tmp_path / "tls"))
    return tmp_path / "tls"


def status(master, **settings):
    return run(command("kvferry"), "status", "--master", master, **settings)


def relay(listener, address, seen):
    """Forwards each connection, and keeps what passes in either direction."""

    def copy(source, sink):
        with source, sink:
            try:
                while data := source.recv(MIB):
                    seen.append(data)
                    sink.sendall(data)
            except OSError:
                pass

    while True:
        try:
            near, far = listener.accept()[0], connect(address)
        except OSError:
            return
        for ends in ((near, far), (far.dup(), near.dup())):
            threading.Thread(target=copy, args=ends, daemon=True).start()


@pytest.mark.parametrize("is_encrypted", [True, False])
def test_no_key_or_value_can_be_seen_on_the_wire(processes, tls, spare_port, monkeypatch, is_encrypted):
    monkeypatch.setenv("KVFERRY_TLS_DIR", str(tls) if is_encrypted else "")
    master, seen, stored = processes.master().address, [], values("key") | {"the-prompt": b"the-cache" * 999}
    with socket.create_server((LOOPBACK, 0)) as listener:
        threading.Thread(target=relay, args=(listener, f"{LOOPBACK}:{spare_port}", seen), daemon=True).start()
        processes.node(master, "64MiB", f"--port={listener.getsockname()[1]}", f"--bind=:{spare_port}")
        client = processes.python()
        client(
            CONNECT + "; store.put_batch(list(stored), list(stored.values()))", master=master, stored=stored
        )
        assert client("store.get_batch(list(stored))") == list(stored.values())
    assert [text in b"".join(seen) for text in (b"the-prompt", b"the-cache")] == [not is_encrypted] * 2


def test_engines_move_bytes_and_a_bad_pointer_is_an_error(processes, tls):
    target, python, data = processes.target(8 * MIB), processes.python(), noise(8 * MIB)
    python("import kvferry; engine = kvferry.Engine(host)", host=LOOPBACK)
    python("engine.write(peer, data, base)", peer=target.address, data=data, base=target.base)
    python("into = bytearray(len(data)); engine.read(peer, into, base)")
    assert python("into == data")
    for call in ("write", "read"):
        with pytest.raises(kvferry.InvalidArgumentError, match="not mapped"):
            python(f"engine.{call}(peer, kvferry.Pointer(4096, 1 << 20), base)")


def test_processes_on_one_host_still_share_memory(processes, tls, same_host):
    master, client = processes.master().address, processes.python()
    processes.node(master)
    client(CONNECT + "; store.put('key', bytes(1 << 20))", master=master)
    assert client.mapped_pools() == 1


EXPIRED = {"until": "20210101000000Z"}


@pytest.mark.parametrize(
    ("faulty", "fault", "at_client", "at_master"),
    [
        ("client", EXPIRED, "this process's certificate has expired", "its certificate has expired"),
        ("master", EXPIRED, "its certificate has expired", "this process's certificate has expired"),
        ("client", "foreign", "does not know the authority", "authority that is unknown here"),
        ("master", "foreign", "authority that is unknown here", "does not know the authority"),
        ("client", {"uses": "serverAuth"}, "serverAuth and clientAuth", "is for another use"),
        ("client", None, "only one end uses TLS", "only one end uses TLS"),
        ("master", None, "it does not use TLS", "TLS"),
    ],
)
def test_both_ends_say_what_is_wrong_with_a_certificate(
    processes, authority, tls, tmp_path, faulty, fault, at_client, at_master
):
    if fault == "foreign":
        folder = Authority(tmp_path / "foreign").issue(tmp_path / "faulty", trusting=authority)
    else:
        folder = authority.issue(tmp_path / "faulty", **fault) if fault else ""
    folders = {"client": str(tls), "master": str(tls), faulty: folder}
    words = command("kvferry-master"), "--host", LOOPBACK, "--port=0"
    master = processes.listening(*words, KVFERRY_TLS_DIR=folders["master"])
    refused = status(master.address, KVFERRY_TLS_DIR=folders["client"])
    assert (refused.returncode, at_client in refused.stderr) == (1, True), refused.stderr
    master.expect(f"drops the connection.*{at_master}")


def test_new_certificates_are_taken_while_running_and_damaged_ones_are_not(
    processes, authority, tls, tmp_path
):
    master, client = processes.master(), processes.python()
    processes.node(master.address)
    client(CONNECT + "; store.put('key', b'value')", master=master.address)
    (tls / "tls.key").write_text("half-written")
    old = authority.issue(tmp_path / "old")
    eventually(
        lambda: status(master.address, KVFERRY_TLS_DIR=old).returncode == 0 and "stay in use" in master.log
    )
    Authority(tmp_path / "successor").issue(tls)
    eventually(lambda: status(master.address).returncode == 0)
    assert status(master.address, KVFERRY_TLS_DIR=old).returncode == 1
    assert client("store.get('key')") == b"value"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("ca.crt", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), None),
        ("tls.key", lambda text: b"# The key\n" + text.rstrip(), None),
        ("ca.crt", lambda text: b"", "has no certificate"),
        ("tls.key", lambda text: b"", "has no private key"),
        ("tls.key", None, "is not that of its certificate"),
    ],
)
def test_files_are_read_as_people_save_them_or_refused_by_name(
    processes, authority, tls, tmp_path, name, change, words
):
    master, other = processes.master().address, Path(authority.issue(tmp_path / "other"), name)
    other.write_bytes(change(other.read_bytes()) if change else (tls / name).read_bytes())
    asked = status(master, KVFERRY_TLS_DIR=str(other.parent))
    assert (asked.returncode, (words or "") in asked.stderr) == (int(bool(words)), True), asked.stderr


def test_the_pages_need_a_certificate_except_for_a_probe(processes, tls):
    master = processes.master("--admin-port=0")
    pages = master.expect(r"pages at https://(\S+)\n")[1]

    def get(path, has_certificate):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(tls / "ca.crt")
        if has_certificate:
            context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
        connection = http.client.HTTPSConnection(pages, context=context, timeout=20)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status

    assert [get(path, has) for has in (True, False) for path in ("/health", "/metrics")] == [
        200,
        200,
        200,
        403,
    ]
    with connect(pages) as plain:
        plain.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert b"kvferry_master" not in plain.recv(4096)
    master.expect("its pages are at https://")


def test_the_drop_ins_engines_find_each_other_through_an_encrypted_metadata_server(processes, tls):
    url, python = f"https://{processes.http_metadata_server().address}/metadata", processes.python()
    python("from mooncake.engine import TransferEngine; first, second = TransferEngine(), TransferEngine()")
    assert python(
        "first.initialize('127.0.0.1:11', url, 'tcp', ''), second.initialize('127.0.0.1:12', url, 'tcp', '')",
        url=url,
    ) == (0, 0)
    python("source, sink = first.allocate_managed_buffer(5), second.allocate_managed_buffer(5)")
    python("first.write_bytes_to_buffer(source, b'hello', 5)")
    assert python("first.transfer_sync_write('127.0.0.1:12', source, sink, 5)") == 0
    assert python("second.read_bytes_from_buffer(sink, 5)") == b"hello"


def test_a_master_is_elected_through_an_etcd_with_tls_and_users(processes, authority, tmp_path, spare_ports):
    folder, (clients, peers) = (
        authority.issue(tmp_path / "etcd"),
        (f"{LOOPBACK}:{spare_ports()}" for _ in range(2)),
    )
    words = [program("etcd"), f"--data-dir={tmp_path}/data", f"--initial-cluster=default=http://{peers}"]
    words += [f"--{flag}-client-urls=https://{clients}" for flag in ("listen", "advertise")]
    words += [f"--{flag}-peer-urls=http://{peers}" for flag in ("listen", "initial-advertise")]
    words += [
        f"--cert-file={folder}/tls.crt",
        f"--key-file={folder}/tls.key",
        f"--trusted-ca-file={folder}/ca.crt",
    ]
    processes.start(*words, "--client-cert-auth", "--heartbeat-interval=50", "--election-timeout=500").expect(
        "serving client"
    )
    etcdctl = [program("etcdctl"), f"--endpoints=https://{clients}", f"--cacert={folder}/ca.crt"]
    etcdctl += [f"--cert={folder}/tls.crt", f"--key={folder}/tls.key"]
    for change in (
        "user add root:rootpass",
        "user grant-role root root",
        "user add ferry:s3cret",
        "role add ferry",
        "role grant-permission ferry --prefix readwrite kvferry/",
        "user grant-role ferry ferry",
        "auth enable",
    ):
        assert run(*etcdctl, *change.split()).returncode == 0, change
    settings = tmp_path / "kvferry.json"
    settings.write_text(f'{{"etcd_tls_dir": "{folder}", "etcd_user": "ferry", "etcd_password": "s3cret"}}')
    master = processes.master("--etcd", clients, "--config", str(settings))
    good = {"KVFERRY_ETCD_TLS_DIR": folder, "KVFERRY_ETCD_USER": "ferry", "KVFERRY_ETCD_PASSWORD": "s3cret"}
    eventually(lambda: status(f"etcd://{clients}", **good).returncode == 0)

    # A change of its password ends a user's tokens. The leader must log in again to persist the quota.
    passwd = "--user=root:rootpass", "user", "passwd", "ferry", "--interactive=false"
    subprocess.run([*etcdctl, *passwd], input=b"s3cret\n", check=True)
    assert (
        run(
            command("kvferry"), "tenants", "set", "a", "1MiB", "--master", f"etcd://{clients}", **good
        ).returncode
        == 0
    )

    foreign = Authority(tmp_path / "foreign").issue(tmp_path / "stranger")
    for change, why in (
        ({"KVFERRY_ETCD_PASSWORD": "wrong"}, "check KVFERRY_ETCD_USER"),
        ({"KVFERRY_ETCD_USER": "", "KVFERRY_ETCD_PASSWORD": ""}, "check KVFERRY_ETCD_USER"),
        ({"KVFERRY_ETCD_USER": ""}, "set both"),
        ({"KVFERRY_ETCD_TLS_DIR": foreign}, "authority that is unknown here"),
        ({"KVFERRY_ETCD_TLS_DIR": ""}, "KVFERRY_ETCD_TLS_DIR"),
    ):
        refused = status(f"etcd://{clients}", **good | change)
        assert refused.returncode != 0
        assert why in refused.stderr
    assert "s3cret" not in master.log + run(command("kvferry"), "config", str(settings)).stdout
