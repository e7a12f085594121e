"""The commands and variables that the Helm chart renders, run on hosts of the tests' own."""

import base64
import json
import signal

import pytest

from certificates import Authority
from chart import CHOICES, container, pod_template, render
from namespaces import lan
from pods import Pods
from support import MIB, command, eventually, program, run, values
from test_cgroup import cgroup  # noqa: F401

SMALL = {"node": {"lend": "32MiB"}, "vllm": CHOICES["everything"]["vllm"]}


@pytest.fixture
def deploy(processes, tmp_path, default_token):
    with lan(3) as hosts:
        yield lambda chosen: Pods(render(SMALL | chosen), hosts, tmp_path, processes)


def client_settings(pods):
    """The master and the variables that the chart gives to vLLM."""
    words, variables = pods.invocation("vllm", 2, container(pods.objects, "vllm"))
    transfer = json.loads(words[words.index("--kv-transfer-config") + 1])
    return transfer["kv_connector_extra_config"]["master"], variables


def connect(pods):
    """A client with vLLM's settings, once every probe passes."""
    master, variables = client_settings(pods)
    client = pods.processes.python(pods.prefix(2), **variables)

    def passes(address, path, scheme):
        """As a kubelet does, it shows no certificate and checks none."""
        url = f"{(scheme or 'HTTP').lower()}://{address}{path}"
        return (
            run(*pods.prefix(2), program("curl"), "--insecure", "--fail", "--noproxy", "*", url).returncode
            == 0
        )

    eventually(lambda: all(passes(*probe) for probe in pods.probes))
    client("store, kept = kvferry.Store(master), values('kept')", master=master)
    return client


def put_on(client, host):
    client("for key, value in kept.items(): store.put(key, value, prefer=[node])", node=host.ip)


def has_all(client):
    return client("{key: store.get(key) for key in kept}") == values("kept")


@pytest.mark.parametrize("mode", ["none", "bundled", "existing"])
def test_a_store_keeps_its_values_through_an_upgrade_of_every_pod(deploy, processes, tmp_path, mode):
    pods = deploy({"etcd": {"mode": mode, "endpoints": ["192.0.2.3:2379"] if mode == "existing" else []}})
    if mode == "existing":
        processes.etcd(tmp_path, [("192.0.2.3:2379", "192.0.2.3:2380")], pods.hosts[2].prefix)
    for number in range(3 if mode == "bundled" else 0):
        pods.start("etcd", number)
    masters = [pods.start("master", number) for number in range(1 if mode == "none" else 2)]
    nodes = [pods.start("node", number) for number in range(2)]
    client = connect(pods)
    put_on(client, pods.hosts[0])

    # An upgrade replaces the masters while the first node drains.
    nodes[0].popen.send_signal(signal.SIGTERM)
    for number, master in enumerate(masters):
        assert master.stop(signal.SIGTERM) == 0
        pods.start("master", number).expect("listening on")
    assert nodes[0].popen.wait(60) == 0
    pods.delete("node", 0)
    pods.start("node", 0).expect("lends")
    assert nodes[1].stop(signal.SIGTERM) == 0
    assert has_all(client)

    master, _ = client_settings(pods)
    stranger = run(*pods.prefix(2), command("kvferry"), "status", "--master", master)
    assert (stranger.returncode, "token" in stranger.stderr) == (1, True), stranger.stderr


def test_a_disk_and_the_state_file_keep_the_values_when_every_pod_has_stopped(deploy):
    disk = {"hostPath": "/mnt/nvme", "size": "256MiB"}
    pods = deploy({"etcd": {"mode": "none"}, "node": {"lend": "32MiB", "drainSeconds": 0, "disk": disk}})
    started = [pods.start("node", 0), pods.start("master", 0)]
    put_on(connect(pods), pods.hosts[0])
    assert [process.stop(signal.SIGTERM) for process in started] == [0, 0]
    pods.delete("node", 0)
    pods.start("master", 0)
    pods.start("node", 0)
    client = connect(pods)
    eventually(lambda: has_all(client))
    assert (pods.volume("master", 0, "data") / "master-50051.json").exists()
    [directory] = pods.volume("node", 0, "disk").iterdir()
    user = pod_template(pods.objects, "node")["spec"]["securityContext"]["runAsUser"]
    assert directory.stat().st_uid == user


@pytest.mark.parametrize("host_path", ["", "/dev/shm"])
def test_under_tls_a_killed_nodes_successor_has_its_values(deploy, tmp_path, host_path):
    # A pool file must be its node's own. Pods run as root here, as the chart has them do only with RDMA.
    node = {"lend": "32MiB", "poolHostPath": host_path, "rdma": {"resource": "rdma/hca"}}
    pods = deploy({"etcd": {"mode": "none"}, "tls": {"existingSecret": "ours"}, "node": node})
    Authority(tmp_path / "authority").issue(tmp_path / "tls")
    data = {it.name: base64.b64encode(it.read_bytes()) for it in (tmp_path / "tls").iterdir()}
    pods.objects["Secret", "tls"] = {"metadata": {"name": "ours"}, "data": data}
    pods.start("master", 0)
    killed = pods.start("node", 0)
    client = connect(pods)
    put_on(client, pods.hosts[0])
    killed.stop()
    if host_path:
        pods.delete("node", 0)
    pods.start("node", 0).expect("pages at https")
    assert has_all(client)


def test_the_master_has_the_quotas_whatever_the_tenants_are_called(deploy):
    quotas = {"team-a": "8MiB", "007": "1.5 MB", 'a: "b" # $(c)': "4Mi"}
    pods = deploy({"etcd": {"mode": "none"}, "quotas": quotas})
    pods.start("master", 0).expect("listening on")
    master, variables = client_settings(pods)
    listed = run(*pods.prefix(2), command("kvferry"), "tenants", "--json", "--master", master, **variables)
    assert listed.returncode == 0, listed.stderr
    seen = {tenant["name"]: tenant["quota_bytes"] for tenant in json.loads(listed.stdout)}
    assert seen == dict(zip(quotas, [8 * MIB, 3 * MIB // 2, 4 * MIB], strict=True))


@pytest.mark.parametrize("disk", [{}, {"hostPath": "/mnt/nvme", "size": "256MiB"}], ids=["memory", "disk"])
def test_a_node_lends_everything_within_its_memory_limit(cgroup, deploy, disk):  # noqa: F811
    # The usual extraMemory is so large that it would hide a wrong sum.
    pods = deploy({"etcd": {"mode": "none"}, "node": {"lend": "1GiB", "extraMemory": "48MiB", "disk": disk}})
    limit = container(pods.objects, "node")["resources"]["limits"]["memory"]
    [file] = [path for name in ("memory.max", "memory.limit_in_bytes") if (path := cgroup / name).exists()]
    file.write_text(str(int(limit.removesuffix("Mi")) * MIB))
    pods.start("master", 0)
    node = pods.start("node", 0, wrapper=["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"])
    client = connect(pods)
    client("for n in range(1100): store.put(str(n), bytes(MIB))")
    status = json.loads(client("http(address, 'GET', '/status')[1]", address=pods.hosts[0].at(9003)))
    [lender] = status["nodes"]
    assert (lender["capacity_bytes"], "instead of" in node.log) == (1024 * MIB, False)
    assert lender["used_bytes"] > 900 * MIB
    node.stop()
