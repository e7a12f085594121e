"""Masters and a real etcd on loopback. `test_faults.py` kills and freezes the masters."""

import base64
import json
import signal

import pytest

import kvferry
from mooncake.store import MooncakeDistributedStore
from support import LOOPBACK, MIB, PATIENCE, command, eventually, http


@pytest.fixture
def start_etcd(processes, spare_ports, tmp_path):
    def start(count):
        addresses = (f"{LOOPBACK}:{spare_ports()}" for _ in range(2 * count))
        return processes.etcd(tmp_path, list(zip(addresses, addresses, strict=True)))

    return start


@pytest.fixture
def etcd(start_etcd):
    return start_etcd(1)[0]


def leading(processes, members, *options):
    master = processes.master("--etcd", members, *options)
    master.expect("leads etcd")
    return master


def ask_etcd(etcd, method, **fields):
    request = {name: base64.b64encode(text.encode()).decode() for name, text in fields.items()}
    assert http(etcd.address, "POST", f"/v3/kv/{method}", json.dumps(request))[0] == 200


def test_a_leader_that_is_asked_to_stop_hands_over_without_waiting_for_its_lease(processes, etcd):
    leader = leading(processes, etcd.address, "--leader-lease=1h")
    processes.master("--etcd", etcd.address).expect("standing by while")
    with kvferry.Store(f"etcd://{etcd.address}", lend=MIB, address=LOOPBACK, timeout=PATIENCE) as store:
        store.put("key", b"value")
        assert leader.stop(signal.SIGTERM) == 0
        assert store.get("key") == b"value"


def test_losing_any_one_member_of_etcd_changes_nothing(processes, start_etcd, blow):
    members = start_etcd(3)
    url = "etcd://" + ";".join(member.address for member in members)
    leader = leading(processes, url, "--leader-lease=10s")
    members[0].strike(blow)
    with kvferry.Store(url, lend=MIB, address=LOOPBACK, connect_timeout=PATIENCE) as store:
        store.put("key", b"old")
        # This has to be recorded in etcd.
        store.put("key", b"new", replace=True)
        assert store.get("key") == b"new"
    assert "no longer leads" not in leader.log


def test_clusters_share_an_etcd_by_name(processes, etcd, monkeypatch):
    for name in ("red", "blue"):
        processes.node(leading(processes, f"{etcd.address}/{name}").address)
    monkeypatch.setenv("MC_STORE_CLUSTER_ID", "blue")
    with kvferry.Store(f"etcd://{etcd.address}/red") as red, kvferry.Store(f"etcd://{etcd.address}") as blue:
        red.put("key", b"red")
        blue.put("key", b"blue")
        assert (red.get("key"), blue.get("key")) == (b"red", b"blue")


def test_mooncakes_flags_and_address_elect_and_find_a_master(processes, etcd, spare_ports):
    def start():
        flags = f"--rpc_address={LOOPBACK}", f"--port={spare_ports()}", f"--metrics_port={spare_ports()}"
        return processes.listening(
            command("mooncake_master"), *flags, "--enable_ha", "--etcd_endpoints", etcd.address
        )

    (leader := start()).expect("leads etcd")
    pages = (standby := start()).expect(r"pages at http://(\S+)")[1]
    store = MooncakeDistributedStore()
    assert store.setup(LOOPBACK, "P2PHANDSHAKE", MIB, 0, "tcp", "", f"etcd://{etcd.address}") == 0
    assert store.put("key", b"value") == 0
    assert http(pages, "GET", "/get_all_segments") == (200, f"{store.get_hostname()}\n".encode())
    assert http(pages, "GET", "/role") == (200, b"standby")
    assert json.loads(http(pages, "GET", "/leader")[1])["leader_address"] == leader.address
    assert b"\nkvferry_master_leads 0\n" in http(pages, "GET", "/metrics")[1]
    assert http(pages, "GET", "/get_all_keys")[0] == 503
    leader.stop(signal.SIGTERM)
    assert store.get("key") == b"value"
    assert http(pages, "GET", "/get_all_keys") == (200, b"key\n")
    assert "ignoring flags" not in standby.log
    assert store.close() == 0


def test_a_leader_whose_key_is_deleted_steps_down_and_stands_again(processes, etcd):
    leader = leading(processes, etcd.address)
    ask_etcd(etcd, "deleterange", key="kvferry/mooncake_cluster/leader")
    eventually(lambda: leader.log.count("leads etcd") == 2)
    assert "no longer leads" in leader.log


def test_what_keeps_a_client_from_its_leader_is_named(processes, etcd, refusing, taken):
    def cause(members):
        with pytest.raises(kvferry.Error) as raised:
            kvferry.Store(f"etcd://{members}", connect_timeout=1.5)
        return str(raised.value)

    assert "no master leads; start `kvferry-master --etcd`" in cause(etcd.address)
    assert f"etcd {refusing}: " in cause(refusing)
    assert f"etcd {taken}: timeout" in cause(taken)
    assert "status 404" in cause(processes.http_metadata_server().address)
    ask_etcd(etcd, "put", key="kvferry/other/leader", value="\n")
    assert "kvferry/other/leader: its value is not kvferry's" in cause(f"{etcd.address}/other")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("etcd://", "names no member"),
        ("etcd://host:port", "not a number"),
        ("etcd://https://host", "KVFERRY_ETCD_TLS_DIR"),
        ("etcd://host/a b", "no cluster name"),
        ("etcd://" + "host," * 17, "limit is 16"),
        ("redis://host", "neither host:port nor etcd://"),
    ],
)
def test_a_bad_address_is_refused(address, cause):
    with pytest.raises(kvferry.InvalidArgumentError, match=cause):
        kvferry.Store(address)
