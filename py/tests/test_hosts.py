"""Two hosts: network namespaces of the test's own, joined by a veth pair and to nothing else."""

import contextlib
import json
import os
import tempfile

import pytest

import kvferry
from namespaces import ip, pair
from support import MIB, command, noise, port_of, promptly, run

#: What people give as their host's name, though no other host can use it.
VAGUE_NAMES = ["", "localhost", "0.0.0.0", "[::]"]


@pytest.fixture(scope="module")
def hosts():
    with pair() as hosts:
        yield hosts


@pytest.fixture
def near(processes, hosts):
    """An interpreter on the master's host."""
    return processes.python(hosts[0].prefix)


@pytest.fixture
def far(processes, hosts):
    return processes.python(hosts[1].prefix)


@pytest.fixture
def master(processes, hosts):
    """The address of a master with no options."""
    process = processes.listening(*hosts[0].prefix, command("kvferry-master"))
    return f"{hosts[0].ip}:{port_of(process.address)}"


def assert_shared(lender, client):
    client("store.put('theirs', noise(3 * MIB, 1))")
    lender("store.put('ours', noise(3 * MIB, 2))")
    assert lender("store.get('theirs')") == noise(3 * MIB, 1)
    assert client("store.get('ours')") == noise(3 * MIB, 2)


@pytest.mark.parametrize("name", [*VAGUE_NAMES, "127.0.0.1"])
def test_a_lender_announces_its_address_on_the_route_to_the_master(hosts, master, near, far, name):
    far("store = kvferry.Store(master, lend='8 MiB', address=name)", master=master, name=name)
    near("store = kvferry.Store('localhost')")
    assert far("store.address").startswith(f"{hosts[1].ip}:")
    assert_shared(far, near)


@pytest.mark.parametrize("name", VAGUE_NAMES)
def test_a_lender_that_knows_its_master_as_localhost_is_found_beside_it(master, near, far, name):
    near("store = kvferry.Store('localhost', lend='8 MiB', address=name)", name=name)
    far("store = kvferry.Store(master)", master=master)
    assert_shared(near, far)


def test_a_node_with_no_host_serves_the_other_host(processes, hosts, master, near):
    words = [command("kvferry"), "node", "--master", hosts[0].ip, "--lend", "8MiB"]
    address = processes.start(*hosts[1].prefix, *words).expect(r"node (\S+) lends")[1]
    near("store = kvferry.Store(master); store.put('key', b'value')", master=master)
    assert near("store.get('key'), store.locate('key').nodes") == (b"value", [address])


def test_an_embedded_master_is_private_unless_given_an_address(hosts, near, far):
    near("private, store = kvferry.Store(), kvferry.Store(address='0.0.0.0')")
    private = f"{hosts[0].ip}:{port_of(near('private.master'))}"
    with pytest.raises(kvferry.UnreachableError):
        far("kvferry.Store(master, connect_timeout=0.2)", master=private)
    far("store = kvferry.Store(master)", master=near("store.master"))
    assert_shared(near, far)


@pytest.mark.parametrize("name", VAGUE_NAMES)
def test_an_engines_address_works_from_the_other_host(hosts, near, far, name):
    far("engine, memory = kvferry.Engine(name), bytearray(3 * MIB)", name=name)
    peer, base = far("engine.address, engine.register(memory)")
    assert peer.startswith(f"{hosts[1].ip}:")
    near("kvferry.Engine().write(peer, noise(3 * MIB), base)", peer=peer, base=base)
    assert far("memory") == noise(3 * MIB)


def test_mooncake_stores_that_both_call_themselves_localhost(master, near, far):
    for python, size in [(far, 8 * MIB), (near, 0)]:
        python("import mooncake.store; store = mooncake.store.MooncakeDistributedStore()")
        arguments = ("localhost", "P2PHANDSHAKE", size, MIB, "tcp", "", master)
        assert python("store.setup(*arguments)", arguments=arguments) == 0
    assert_shared(far, near)


@pytest.mark.parametrize("shares", [True, False])
def test_containers_are_neighbours_only_with_a_socket_directory(processes, hosts, master, shares):
    with tempfile.TemporaryDirectory() as directory:
        settings = {"KVFERRY_TRANSPORT": "local", "KVFERRY_SOCKET_DIR": directory if shares else ""}
        lender, client = (processes.python(host.prefix, **settings) for host in hosts)
        lender("store = kvferry.Store(master, lend='8 MiB')", master=master)
        client("store = kvferry.Store(master)", master=master)
        assert_shared(lender, client)
        assert client.mapped_pools() == len(os.listdir(directory)) == shares
        lender("store.close()")
        assert os.listdir(directory) == []


def test_the_bench_runs_across_hosts(processes, hosts):
    processes.listening(*hosts[1].prefix, command("transfer_bench"), "target")
    sweep = ["--block", "64KiB", "--batch", "2", "--duration", "20ms", "--span", "4MiB", "--json"]
    result = run(*hosts[0].prefix, command("transfer_bench"), "initiator", hosts[1].ip, *sweep)
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["results"]) == 4


def test_calls_take_the_other_cable_when_theirs_is_cut(processes, hosts, near, far):
    first, second = (host.namespace for host in hosts)
    ip(f"-n {first} link add spare type veth peer name spare netns {second}")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(run, "ip", "-n", first, "link", "delete", "spare")
        for number, namespace in enumerate((first, second), 1):
            ip(f"-n {namespace} address add 198.51.100.{number}/24 dev spare")
            ip(f"-n {namespace} link set spare up")
        # A server names the addresses that it has when it starts.
        listening = processes.listening(*hosts[0].prefix, command("kvferry-master")).address
        master = f"{hosts[0].ip}:{port_of(listening)}"
        near(
            "store, engine, memory = kvferry.Store(master, lend='8 MiB'), kvferry.Engine(), bytearray(4)",
            master=master,
        )
        address, base = near("engine.address, engine.register(memory)")
        far("store, engine = kvferry.Store(master), kvferry.Engine()", master=master)
        far(
            "store.put('before', b'old'), engine.write(peer, b'old', base)",
            peer=f"{hosts[0].ip}:{port_of(address)}",
            base=base,
        )

        cleanup.callback(run, "ip", "-n", second, "neighbour", "delete", hosts[0].ip, "dev", "wire")
        ip(f"-n {second} neighbour replace {hosts[0].ip} lladdr 02:00:00:00:00:99 dev wire")
        with promptly():
            far("store.put('after', b'new'), engine.write(peer, b'new', base)")
            assert far("store.get('before')") == b"old"
        assert near("store.get('after'), memory") == (b"new", b"new\0")
        assert "so it is reached as 198.51.100.1" in far.log
