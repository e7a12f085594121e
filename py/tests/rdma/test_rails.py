"""With no settings: both rails carry the bytes, and losing one or both fails no call."""

import signal

import pytest

import kvferry
from rigs import SIZE, Engines, Stores, checksum_of, packets_of
from support import KIB, MIB, eventually

both = pytest.mark.parametrize("rig", [Engines, Stores])


@both
@pytest.mark.parametrize("registered", [True, False], ids=["in-place", "bounced"])
def test_the_bytes_are_exact_and_take_both_rails(hosts, rig, registered):
    rig = rig(hosts, registered=registered).join()
    with packets_of(hosts[0]) as moved:
        for seed in (1, 2):
            rig.round_trip(seed)
    assert sum(moved) >= 3 * SIZE
    assert min(moved) > SIZE / 4
    assert "rxe1 GID 1 (198.51.100.1) to rxe1 GID 1 (198.51.100.2) [RoCE v2 in one subnet" in rig.near.log


def test_each_port_gets_more_queue_pairs_under_load_and_they_survive_a_cut(hosts):
    rig = Engines(hosts, near={"MC_NUM_QP_PER_EP": "3"}).join()
    assert hosts[0].queue_pairs() == 2
    rig.round_trip(18)
    eventually(lambda: [host.queue_pairs() for host in hosts] == [6, 6])
    hosts[1].cut(1)
    rig.round_trip(19)
    eventually(lambda: hosts[0].shell("rdma resource show qp link rxe0/1").count("type RC state RTS") == 3)
    eventually(lambda: "1 of 2 RDMA rails" in rig.near.log, patience=60)
    assert "does not answer on it, but does on other rails" in rig.near.log


def test_scattered_pieces_of_odd_sizes_land_in_their_places(hosts):
    rig = Engines(hosts).join()
    rig.fill(3)
    rig.near("order = random.Random(0).sample(range(2000), 2000); parts = pieces(source, 1001)[:2000]")
    rig.near("engine.write(peer, parts, [base + 1001 * n for n in order])")
    rig.near("engine.read(peer, [back[1001 * n :][:1001] for n in order], [base + 1001 * n for n in order])")
    assert rig.near("[back[1001 * n :][:1001] for n in order] == parts")
    assert rig.near("checksum(back)") == rig.far("checksum(region)")


@pytest.mark.parametrize("registered", [True, False], ids=["in-place", "bounced"])
def test_ranges_and_misses_leave_the_other_bytes_alone(hosts, registered):
    rig = Stores(hosts, registered=registered).join()
    rig.round_trip(4)
    rig.near("back[:] = bytes(len(back)); parts = pieces(back, 100 * KIB)[:3]")
    wanted = "store.get_into_batch([keys[1], 'absent', keys[2]], parts, offsets=[7, 0, 0])"
    with packets_of(hosts[0]) as moved:
        assert rig.near(wanted) == [100 * KIB, None, 100 * KIB]
    assert sum(moved) >= 200 * KIB
    assert rig.near(
        "parts[0] == source[MIB + 7 :][: 100 * KIB] and parts[2] == source[2 * MIB :][: 100 * KIB]"
    )
    assert rig.near("parts[1] == bytes(100 * KIB)")


@both
@pytest.mark.parametrize("cable", [1, 0], ids=["other-cable", "tcps-cable"])
def test_a_rail_that_is_cut_before_a_batch_is_left_out_and_comes_back(hosts, rig, cable):
    rig = rig(hosts).join()
    rig.round_trip(5)
    hosts[1].cut(cable)
    rig.round_trip(6)
    eventually(lambda: "1 of 2 RDMA rails" in rig.near.log, patience=60)
    with packets_of(hosts[0]) as moved:
        rig.round_trip(7)
    assert moved[1 - cable] >= SIZE
    hosts[1].mend(cable)
    eventually(lambda: rig.near.log.rstrip().rpartition(" has ")[2].startswith("2 of 2"), patience=60)
    with packets_of(hosts[0]) as moved:
        rig.round_trip(8)
    assert moved[cable] > MIB / 4


@both
@pytest.mark.parametrize("cable", [1, 0], ids=["other-cable", "tcps-cable"])
@pytest.mark.parametrize("call", ["WRITE", "READ"])
def test_a_rail_that_is_cut_during_a_batch_fails_no_call(hosts, rig, cable, call):
    rig = rig(hosts).join()
    rig.fill(9)
    if call == "READ":
        rig.near(rig.WRITE)
    # Slowed down, the batch is sure to be under way when the cut comes.
    sender = hosts[call == "READ"]
    sender.shell(f"tc qdisc add dev eth{cable} root handle 1: netem rate 2mbit limit 10000")
    before = hosts[0].packets()[cable]
    rig.near.send(getattr(rig, call))
    eventually(lambda: hosts[0].packets()[cable] > before + 20)
    sender.shell(f"tc qdisc replace dev eth{cable} root handle 2: netem loss 100%")
    rig.near.receive()
    if call == "WRITE":
        rig.near(rig.READ)
    assert rig.near("checksum(back)") == checksum_of(9)
    assert "has failed" in rig.near.log + rig.far.log or "does not answer" in rig.near.log


def test_mooncakes_engine_outlives_the_cable_of_its_own_address(hosts):
    near, far = (host.python() for host in hosts)
    for process, host, seed in zip((near, far), hosts, (17, None), strict=True):
        process("from mooncake.engine import TransferEngine; engine = TransferEngine()")
        process("pages = [memory(MIB, seed), memory(MIB, seed)]", seed=seed)
        assert process("engine.initialize(ip, 'P2PHANDSHAKE', 'rdma', '')", ip=host.ips[0]) == 0
        assert process("[engine.register_memory(address_of(page), MIB) for page in pages]") == [0, 0]
    port, remote = far("engine.get_rpc_port(), [address_of(page) for page in pages]")
    write = "engine.transfer_sync_write(peer, address_of(pages[0]), address, MIB)"
    assert near(write, peer=f"{hosts[1].ips[0]}:{port}", address=remote[0]) == 0
    hosts[1].cut(0)
    # The keys of the second page have yet to be asked for.
    assert near(write, address=remote[1]) == 0
    assert far("checksum(pages[1])") == checksum_of(17, MIB)


def test_a_rail_that_is_cut_from_the_start_is_found_later(hosts):
    hosts[1].cut(1)
    rig = Engines(hosts)
    rig.round_trip(10)
    eventually(lambda: "1 of 2 RDMA rails" in rig.near.log)
    hosts[1].mend(1)
    eventually(lambda: "2 of 2 RDMA rails" in rig.near.log, patience=60)


def test_a_link_that_goes_down_here_is_left_out(hosts):
    rig = Engines(hosts).join()
    hosts[0].shell("ip link set eth1 down")
    rig.round_trip(11)
    hosts[0].shell("ip link set eth1 up")
    eventually(lambda: rig.near.log.count("2 of 2 RDMA rails") == 2, patience=60)
    assert "RDMA port rxe1:1 is down" in rig.near.log


def separate_roce(host):
    """Puts UDP on both cables into the class 1:4, and nothing else."""
    for device in ("dev eth0", "dev eth1"):
        udp = f"tc filter add {device} parent 1: protocol {{}} u32 match {{}} protocol 17 0xff flowid 1:4"
        root = f"tc qdisc add {device} root handle 1: prio bands 4"
        host.shell(" && ".join([root, udp.format("ip", "ip"), udp.format("ipv6", "ip6")]))


def drop_roce(host):
    separate_roce(host)
    host.shell(" && ".join(f"tc qdisc add dev eth{n} parent 1:4 netem loss 100%" for n in (0, 1)))


# What half of a write takes over TCP, since the cables have an MTU of 9,000 bytes.
MANY_SEGMENTS = SIZE / 2 / 9000
# Starting a program takes long in a guest, so one `tc` that already runs begins and ends the pause.
PAUSE = """
import subprocess, threading
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
tc = subprocess.Popen("stdbuf -oL tc -batch -".split(), **pipes)
tc.stdin.writelines(f"qdisc add dev eth{n} parent 1:4 netem loss 100%\\n" for n in (0, 1))
tc.stdin.write("qdisc show dev lo\\n")
assert "qdisc" in tc.stdout.readline()
threading.Timer(2, tc.communicate, ["qdisc del dev eth0 root\\nqdisc del dev eth1 root\\n"]).start()
"""


@both
def test_with_every_rail_gone_tcp_takes_over(hosts, rig):
    rig = rig(hosts).join()
    drop_roce(hosts[1])
    before = hosts[0].tcp_segments_sent()
    rig.round_trip(12)
    assert hosts[0].tcp_segments_sent() - before > MANY_SEGMENTS
    eventually(lambda: "is reached over TCP while no RDMA rail works" in rig.near.log, patience=60)
    assert "status 12, vendor error" in rig.near.log + rig.far.log


@both
def test_a_pause_of_every_rail_sends_nothing_to_tcp(hosts, rig):
    rig = rig(hosts).join()
    rig.fill(20)
    before = hosts[0].tcp_segments_sent()
    separate_roce(hosts[0])
    rig.near(f"{PAUSE}waited, _ = timed(lambda: {rig.WRITE})")
    assert rig.near("waited > 1 and tc.wait() == 0")
    assert hosts[0].tcp_segments_sent() - before < MANY_SEGMENTS
    rig.near(rig.READ)
    assert rig.near("checksum(back)") == checksum_of(20)


@pytest.mark.parametrize(("rig", "host"), [(Engines, 0), (Engines, 1), (Stores, 1)])
def test_a_device_that_is_removed_and_added_again_carries_bytes(hosts, rig, host):
    rig = rig(hosts).join()
    rig.round_trip(21)
    # Soft-RoCE finishes the removal only when every process has closed the device.
    hosts[host].shell("timeout 60 rdma link delete rxe1")
    try:
        rig.round_trip(22)
        assert "RDMA device rxe1 failed or was reset or removed" in (rig.near, rig.far)[host].log
    finally:
        hosts[host].shell("rdma link add rxe1 type rxe netdev eth1")
    eventually(lambda: rig.near.log.rstrip().rpartition(" has ")[2].startswith("2 of 2"), patience=60)
    with packets_of(hosts[host]) as moved:
        rig.round_trip(23)
    assert moved[1] > MIB / 4


@both
def test_rails_on_two_shards_carry_bytes_and_survive_a_cut(hosts, rig):
    rig = rig(hosts, near={"KVFERRY_SHARDS": "2"}, far={"KVFERRY_SHARDS": "2"}).join()
    with packets_of(hosts[0]) as moved:
        rig.round_trip(24)
    assert min(moved) > SIZE / 8
    hosts[1].cut(1)
    rig.round_trip(25)
    eventually(lambda: "1 of 2 RDMA rails" in rig.near.log, patience=60)


@pytest.mark.parametrize("call", ["read", "write"])
def test_a_call_to_a_peer_that_is_cut_off_ends_and_leaves_its_buffer_alone(hosts, call):
    rig = Engines(hosts).join()
    rig.round_trip(13)
    for cable in (0, 1):
        hosts[1].cut(cable)
    seconds, error = rig.near(f"timed(engine.{call}, peer, back, base, timeout=0.3)")
    assert isinstance(error, kvferry.DeadlineError)
    assert seconds < 5
    rig.near("back[:] = pattern(len(back), 14)")
    for cable in (0, 1):
        hosts[1].mend(cable)
    rig.near("time.sleep(1); engine.read(peer, source, base)")
    assert rig.near("checksum(back)") == checksum_of(14)
    assert rig.far("checksum(region)") == checksum_of(13)


def test_a_frozen_node_never_touches_the_buffers_of_calls_that_timed_out(hosts):
    rig = Stores(hosts)
    node = hosts[1].python()
    node("lender = kvferry.Store(master, lend='64 MiB')", master=rig.far("store.master"))
    rig.near("store.put('kept', source[:MIB], prefer=node)", node=node("lender.address"))
    rig.fill(15)
    rig.near("store.put('value', source, prefer=node)")
    node.signal(signal.SIGSTOP)
    seconds, error = rig.near("timed(store.get_into, 'value', back, timeout=0.5)")
    assert isinstance(error, kvferry.DeadlineError)
    assert seconds < 5
    rig.near("back[:] = pattern(len(back), 16)")
    node.signal(signal.SIGCONT)
    assert rig.near("time.sleep(2) or checksum(store.get('value'))") == checksum_of(15)
    assert rig.near("checksum(back)") == checksum_of(16)
