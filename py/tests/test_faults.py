"""Each process on a host of its own, and each fault as a kill and as a freeze. Every byte is compared."""

import signal
import time

import pytest

import kvferry
from namespaces import lan
from support import command, eventually, promptly

PORT = 50051
TTL = 3

HELPERS = """
def put(name, **options):
    store.put_batch(*zip(*values(name).items()), **options)

def upsert(name, by):
    store.put_batch(list(values(name)), list(values(by).values()), replace=True, replicas=2)

def has(name, by=None):
    return store.get_batch(list(values(name))) == list(values(by or name).values())

def lacks(name):
    return not any(store.get_batch(list(values(name))))

def holders(name):
    return [set(location.nodes) for location in store.locate_batch(list(values(name)))]
"""


@pytest.fixture(scope="module")
def hosts():
    with lan(6) as hosts:
        yield hosts


class Cluster:
    def __init__(self, processes, hosts):
        self.processes = processes
        self.client_host, *self.master_hosts = hosts[:3]
        self.node_hosts = hosts[3:]
        self.address = self.master_hosts[0].at(PORT)
        self.options = []

    def elect(self, folder):
        here = self.client_host
        (self.etcd,) = self.processes.etcd(folder, [(here.at(2379), here.at(2380))], here.prefix)
        self.address, self.options = f"etcd://{self.etcd.address}", ["--etcd", here.ip, "--leader-lease=3s"]
        self.master().expect("leads etcd")
        self.leader, self.standby = self.last_master, self.master(1)
        self.standby.expect("standing by while")

    def master(self, number=0):
        words = [*self.master_hosts[number].prefix, command("kvferry-master"), f"--node-ttl={TTL}s"]
        self.last_master = self.processes.listening(*words, *self.options)
        return self.last_master

    def node(self, number, *options, lend="64MiB"):
        words = [command("kvferry"), "node", "--master", self.address, "--lend", lend, "--port=7000"]
        return self.processes.lending(*self.node_hosts[number].prefix, *words, *options)

    def nodes(self):
        return [self.node(number) for number in range(3)]

    def client(self):
        client = self.processes.python(self.client_host.prefix)
        client("store = kvferry.Store(master, timeout=PATIENCE)", master=self.address)
        client(HELPERS)
        return client


@pytest.fixture
def cluster(processes, hosts):
    return Cluster(processes, hosts)


@pytest.fixture
def lone(cluster):
    cluster.master()
    return cluster


@pytest.fixture
def elected(cluster, tmp_path):
    cluster.elect(tmp_path)
    return cluster


def fails(client, source):
    try:
        client(source)
    except kvferry.Error as error:
        return str(error)
    return None


# Sick nodes


def test_reads_and_writes_go_round_a_lost_node_and_its_replicas_are_made_again(lone, blow):
    (first, second, third), client = lone.nodes(), lone.client()
    client("put('old', replicas=2, prefer=pair)", pair=[first.address, second.address])
    first.strike(blow)
    assert client("has('old')")
    client("put('new', replicas=2, prefer=[sick])", sick=first.address)
    assert client("has('new')")
    healthy = {second.address, third.address}
    eventually(lambda: all(nodes == healthy for nodes in client("holders('old') + holders('new')")))
    second.strike(blow)
    assert client("has('old') and has('new')")


def test_a_get_from_a_lost_node_with_no_replica_is_a_miss_once_that_is_expelled(lone, blow):
    node, client = lone.node(0), lone.client()
    client("put('only')")
    node.strike(blow)
    if blow == signal.SIGKILL:
        eventually(lambda: not fails(client, "lacks('only')"))
    assert client("lacks('only')")


def test_a_node_that_only_the_client_cannot_reach_is_avoided_and_then_used_again(lone):
    (first, second, _), client = lone.nodes(), lone.client()
    client("put('old', replicas=2, prefer=pair)", pair=[first.address, second.address])
    with lone.node_hosts[0].deaf_to(lone.client_host):
        assert all(client("has('old')") for _ in range(5))
        client("put('new', prefer=[sick])", sick=first.address)
        assert client("has('new')")
        assert first.address not in set().union(*client("holders('new')"))
    placed = "store.put('probe', b'x', replace=True, prefer=[sick]) or store.locate('probe').nodes"
    eventually(lambda: client(placed) == [first.address])
    assert "expelled" not in lone.last_master.log


def test_a_lost_writers_key_can_be_put_again_and_its_room_is_reclaimed(lone, blow):
    node, writer, client = lone.node(0, lend="8MiB"), lone.client(), lone.client()
    writer("store.put('warm', b'x'); store.remove('warm')")
    node.pause()
    writer.send("store.put('key', noise(5 * MIB, 1), timeout=2)")
    watcher = lone.processes.python(lone.node_hosts[0].prefix)
    eventually(lambda: watcher("unread_bytes(address)", address=node.address))
    writer.strike(blow)
    node.resume()
    client("store.put('key', noise(8 * MIB, 2))")
    if blow == signal.SIGSTOP:
        writer.resume()
        with pytest.raises(kvferry.DeadlineError):
            writer.receive()
    assert client("store.get('key') == noise(8 * MIB, 2)")


# Lost masters


def test_every_key_outlives_the_master_and_no_answer_is_a_guess(lone, blow):
    _, client = lone.nodes(), lone.client()
    client("put('single'); put('double', replicas=2); put('gone'); store.remove_batch(list(values('gone')))")
    lone.last_master.strike(blow)
    if blow == signal.SIGSTOP:
        time.sleep(TTL + 1)
        lone.last_master.resume()
    else:
        lone.master()
    eventually(lambda: not fails(client, "assert has('single') and has('double') and lacks('gone')"))


def test_the_next_master_knows_how_many_replicas_were_asked_for(lone):
    (first, second, third), client = lone.nodes(), lone.client()
    client("put('key', replicas=2, prefer=pair)", pair=[first.address, second.address])
    lone.last_master.stop()
    first.stop()
    lone.master()
    eventually(lambda: client("holders('key')") == [{second.address, third.address}] * 24)
    assert client("has('key')")


@pytest.mark.parametrize("masters", [1, 2], ids=["while it is expelled", "by a master that it never met"])
def test_what_is_removed_while_a_node_is_cut_off_does_not_come_back(lone, masters):
    (absent, witness, _), client = lone.nodes(), lone.client()
    client("put('gone', prefer=[absent]); put('replaced', prefer=[absent])", absent=absent.address)
    client("put('kept', prefer=[witness])", witness=witness.address)
    with lone.node_hosts[0].deaf_to(lone.master_hosts[0]):
        if masters == 2:
            lone.last_master.stop()
            lone.master()
        client("store.remove_batch(list(values('gone'))); upsert('replaced', 'better')")
        lone.last_master.stop()
    lone.master()
    absent.expect("drops the values in its memory")
    assert client("lacks('gone') and has('replaced', 'better') and has('kept')")


def test_a_standby_takes_over_and_calls_ride_it_out(elected, blow):
    _, client = elected.nodes(), elected.client()
    client("put('kept'); put('gone'); put('replaced')")
    elected.leader.strike(blow)
    assert client("has('kept') and has('gone')")
    assert "leads etcd" in elected.standby.log
    client("store.remove_batch(list(values('gone'))); upsert('replaced', 'better'); put('new')")

    if blow == signal.SIGSTOP:
        elected.leader.resume()
    successor = elected.leader if blow == signal.SIGSTOP else elected.master()
    successor.expect("standing by while")
    elected.standby.strike(blow)
    assert client("has('kept') and has('new') and lacks('gone') and has('replaced', 'better')")


def test_a_starting_node_waits_for_a_master_that_answers_but_does_not_lead_yet(elected):
    words = [*elected.node_hosts[0].prefix, command("kvferry"), "node", "--lend=8MiB"]
    words += ["--master", elected.master_hosts[1].at(PORT)]
    hasty = elected.processes.start(*words, "--connect-timeout=1s")
    patient = elected.processes.start(*words, "--connect-timeout=60s")
    hasty.expect("kvferry: .* it is a standby")
    patient.expect("waits to join: .* it is a standby")
    elected.leader.stop(signal.SIGTERM)
    patient.expect("lends")


def test_a_client_whose_calls_are_all_short_still_finds_the_next_leader(elected, blow):
    _, client = elected.node(0), elected.client()
    client("put('kept')")
    elected.leader.strike(blow)
    eventually(lambda: not fails(client, "store.exists('kept-0', timeout=0.2)"))
    assert client("has('kept')")


def test_a_thawed_leader_serves_nothing_even_if_it_cannot_reach_etcd(elected):
    _, client = elected.nodes(), elected.client()
    client("put('key'); direct = kvferry.Store(old)", old=elected.master_hosts[0].at(PORT))
    assert client("direct.exists('key-0')")
    elected.leader.pause()
    client("store.remove('key-0')")
    elected.etcd.pause()
    elected.leader.resume()
    assert "its lease has lapsed" in fails(client, "direct.exists('key-0')")
    elected.etcd.resume()
    elected.leader.expect("no longer leads")
    eventually(lambda: "it is a standby" in fails(client, "direct.exists('key-0')"))


def test_with_etcd_an_expulsion_needs_no_witness(elected, blow):
    node, client = elected.node(0), elected.client()
    client("put('gone')")
    with elected.node_hosts[0].deaf_to(elected.master_hosts[0]):
        client("store.remove_batch(list(values('gone')))")
        elected.leader.strike(blow)
        node.expect("drops the values in its memory")
    assert client("lacks('gone')")


def test_every_key_outlives_an_outage_of_etcd(elected, blow):
    _, client = elected.nodes(), elected.client()
    client("put('kept')")
    elected.etcd.strike(blow)
    eventually(lambda: "lease has lapsed" in (fails(client, "store.exists('kept-0')") or ""))
    elected.etcd.resume() if blow == signal.SIGSTOP else elected.processes.start(*elected.etcd.popen.args)
    eventually(lambda: not fails(client, "assert has('kept')"))


# Leaving politely

READER = """
import threading
rounds, faults, stop = 0, [], threading.Event()

def read():
    global rounds
    while not stop.is_set():
        try:
            assert has('old'), 'a miss'
            store.put(f'new-{rounds}', noise(KIB, rounds), prefer=[leaver])
            rounds += 1
        except Exception as error:
            faults.append(repr(error))

reader = threading.Thread(target=read)
reader.start()
"""


def test_a_node_that_is_asked_to_stop_moves_its_values_and_no_read_fails(lone):
    (first, second, third), client = lone.nodes(), lone.client()
    client("put('old', prefer=[first])", first=first.address)
    client(READER, leaver=first.address)
    for node in (first, second):
        before = client("rounds")
        eventually(lambda: client("rounds > before + 3 or faults", before=before))  # noqa: B023
        assert node.stop(signal.SIGTERM) == 0
        assert "other nodes have all of its values" in node.log
    client("stop.set(); reader.join()")
    assert client("faults") == []
    assert client("has('old') and all(store.get(f'new-{n}') == noise(KIB, n) for n in range(rounds))")
    assert client("holders('old')") == [{third.address}] * 24


def test_a_leaver_waits_for_a_master_that_is_restarting(lone):
    leaver, client = lone.node(0), lone.client()
    client("put('kept')")
    lone.node(1)
    lone.last_master.stop()
    leaver.popen.terminate()
    # Longer than calls wait for a master.
    time.sleep(2.5)
    lone.master()
    leaver.expect("other nodes have all of its values")
    assert client("has('kept')")


def test_a_leaver_displaces_nothing_unless_pinned_and_says_what_it_loses(lone):
    leaver, full, client = lone.node(0), lone.node(1, lend="2MiB"), lone.client()
    client("store.put('cold', noise(MIB, 1), prefer=[full])", full=full.address)
    client("store.put('warm', noise(MIB, 2), prefer=[full])")
    client("store.put('plain', noise(MIB, 3)); store.put('pinned', noise(MIB, 4), pin='hard')")
    assert leaver.stop(signal.SIGTERM) == 0
    assert "with 1 values that no other has room for" in leaver.log
    found = "store.get_batch(['cold', 'warm', 'plain', 'pinned'])"
    assert client(f"{found} == [None, noise(MIB, 2), None, noise(MIB, 4)]")


def test_a_leaver_turns_to_another_node_if_the_first_is_lost(lone, blow):
    leaver, lost, client = lone.node(0), lone.node(1, lend="1GiB"), lone.client()
    lone.node(2)
    client("put('key', prefer=[leaver])", leaver=leaver.address)
    lost.strike(blow)
    assert leaver.stop(signal.SIGTERM) == 0
    assert client("has('key')")


@pytest.mark.parametrize("limit", ["1s", "1h"], ids=["by its timeout", "by a second signal"])
def test_a_drain_that_cannot_end_is_cut_short(lone, blow, limit):
    node = lone.node(0, f"--drain-timeout={limit}")
    lone.last_master.strike(blow)
    with promptly():
        node.popen.terminate()
        if limit == "1h":
            time.sleep(0.5)
            node.popen.terminate()
        assert node.popen.wait() == 0
    assert "values that have not been moved" in node.log
