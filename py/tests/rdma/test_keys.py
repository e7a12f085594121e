"""Registration, peers that come and go, and GPU memory."""

import re
import signal

import pytest

import kvferry
from rigs import SIZE, Engines, Stores, checksum_of, packets_of
from support import MIB, eventually


def test_memory_that_is_registered_again_is_never_addressed_with_the_old_key(hosts):
    rig = Engines(hosts).join()
    for seed in (1, 2):
        rig.round_trip(seed)
        rig.far("engine.unregister(base)", base=rig.base)
        with pytest.raises(kvferry.OutOfRangeError):
            rig.near("engine.write(peer, back[1:], base)")
        assert rig.far("checksum(region)") == checksum_of(seed)
        rig.far("engine.register(region)")
    # A stale key would have cost a rail.
    assert "WARN kvferry_rdma" not in rig.near.log
    assert rig.near.log.count("2 of 2") == 1


def test_unregistering_does_not_wait_for_a_frozen_peer(hosts):
    rig = Engines(hosts).join()
    rig.round_trip(3)
    rig.near.signal(signal.SIGSTOP)
    rig.far("engine.unregister(base); engine.register(region)", base=rig.base)
    assert eventually(lambda: hosts[1].queue_pairs() == 0)
    rig.near.signal(signal.SIGCONT)
    rig.round_trip(4)


def test_a_bad_range_or_a_read_only_region_changes_no_byte(hosts):
    rig = Engines(hosts).join()
    rig.fill(5)
    guarded = rig.far("engine.register(guarded := memory(MIB), writable=False)")
    for address in (rig.base + SIZE - 1, guarded):
        with pytest.raises(kvferry.OutOfRangeError):
            rig.near("engine.write(peer, pieces(source, MIB)[:2], [base, address])", address=address)
    assert rig.far("region == bytes(len(region)) and guarded == bytes(MIB)")
    with packets_of(hosts[0]) as moved:
        rig.near("engine.read(peer, back[:MIB], address)")
    assert sum(moved) >= MIB


def test_a_restarted_peer_is_reached_with_its_own_keys(hosts):
    rig = Engines(hosts).join()
    rig.round_trip(6)
    rig.far.signal(signal.SIGKILL)
    rig.serve(hosts[1].python(), rig.port)
    rig.aim()
    rig.round_trip(7)
    assert "has failed" not in rig.near.log
    assert eventually(lambda: rig.near.log.count("2 of 2") == 2 and hosts[0].queue_pairs() == 2)


@pytest.mark.parametrize("dead", ["near", "far"])
def test_a_dead_peers_queue_pairs_are_freed(hosts, dead):
    rig = Engines(hosts).join()
    survivor = hosts[dead == "near"]
    assert survivor.queue_pairs() == 2
    getattr(rig, dead).signal(signal.SIGKILL)
    eventually(lambda: survivor.queue_pairs() == 0)


def test_both_ends_dialling_at_once_end_with_one_rail_for_each_cable(hosts):
    rig = Engines(hosts)
    for _ in range(3):
        ends = []
        for process, host in zip((rig.near, rig.far), hosts, strict=True):
            process("engine.close(); engine, page = kvferry.Engine(), memory(4096)")
            address, base = process("engine.address, engine.register(page)")
            ends.append((f"{host.ips[0]}:{address.rpartition(':')[2]}", base))
        for process, (peer, base) in zip((rig.near, rig.far), reversed(ends), strict=True):
            process.send("engine.write(peer, page, base)", peer=peer, base=base)
        rig.near.receive(), rig.far.receive()
        eventually(lambda: [host.queue_pairs() for host in hosts] == [2, 2])
        assert [host.shell("rdma resource show qp").count("type RC state RTS") for host in hosts] == [2, 2]


def test_regions_and_messages_above_the_limits_are_split(hosts):
    rig = Engines(hosts, far={"MC_MAX_MR_SIZE": str(3 * MIB + 1)}).join()
    assert hosts[1].shell("rdma resource show mr").count(f"mrlen {3 * MIB + 1} ") == 2
    rig.round_trip(8)
    # The device's largest message is 8 MiB.
    base = rig.far("engine.register(large := memory(20 * MIB))")
    with packets_of(hosts[0]) as moved:
        rig.near("engine.register(large := memory(20 * MIB, 9)), engine.write(peer, large, at)", at=base)
    assert sum(moved) >= 20 * MIB
    assert rig.far("checksum(large)") == checksum_of(9, 20 * MIB)


def test_a_refused_registration_rolls_back_and_names_the_limit_and_the_amount(hosts):
    process = hosts[0].python()
    process("""
        import resource, mooncake.engine
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))
        engine, pages = mooncake.engine.TransferEngine(), [memory(MIB), memory(6 * MIB)]
        assert engine.initialize("localhost", "P2PHANDSHAKE", "rdma", "") == 0
        os.setuid(65534)
    """)
    before = hosts[0].shell("rdma resource show mr").count("mrlen")
    assert process("engine.batch_register_memory([address_of(it) for it in pages], [MIB, 6 * MIB])") < 0
    assert "cannot register 6 MiB" in process.log
    assert "the limit on locked memory is 8 MiB" in process.log
    assert hosts[0].shell("rdma resource show mr").count("mrlen") == before
    assert process("engine.register_memory(address_of(pages[0]), MIB)") == 0


def test_a_fork_disturbs_nothing(hosts):
    rig = Engines(hosts).join()
    rig.near("""
        if (pid := os.fork()) == 0:
            del engine
            os._exit(0)
        os.waitpid(pid, 0)
    """)
    rig.round_trip(10)
    assert "WARN kvferry_rdma" not in rig.near.log


def test_a_dead_peer_is_not_kept_alive_by_its_forked_child(hosts):
    rig = Engines(hosts).join()
    rig.round_trip(12)
    child = rig.far("os.fork() or time.sleep(600)")
    try:
        rig.far.signal(signal.SIGKILL)
        eventually(lambda: "ESTAB" not in hosts[0].shell("ss -tn"))
        with pytest.raises(kvferry.UnreachableError):
            rig.near(rig.WRITE)
    finally:
        hosts[1].shell(f"kill -9 {child}")


@pytest.mark.parametrize("rig", [Engines, Stores])
def test_gpu_memory_that_the_device_refuses_is_staged_and_still_takes_the_rails(hosts, rig):
    rig = rig(hosts).join()
    rig.fill(11)
    rig.near(
        "import gpu; cuda = gpu.Cuda(); first, second = cuda.array(bytes(source)), cuda.array(bytes(back))"
    )
    rig.near("owner = globals().get('engine') or store; owner.register(first)")
    assert re.search(
        "GPU memory is staged through the host.*by DMA-BUF .* or by nvidia-peermem", rig.near.log
    )
    rig.near("mixed = lambda array, host: [host[:100], array.at(100, len(host) - 100)]")
    with packets_of(hosts[0]) as moved:
        if isinstance(rig, Engines):
            rig.near(
                "engine.write(peer, mixed(first, source), base); engine.read(peer, mixed(second, back), base)"
            )
        else:
            rig.near("store.put('k', mixed(first, source)); store.get_into('k', mixed(second, back))")
    assert sum(moved) >= SIZE
    assert rig.near("checksum(bytes(back[:100]) + second.read()[100:])") == checksum_of(11)


def test_read_only_gpu_memory_is_not_mistaken_for_the_host_pages_at_its_address(hosts):
    rig = Engines(hosts).join()
    rig.far("import gpu; cuda = gpu.Cuda(); cache = cuda.array(pattern(MIB, 13))")
    rig.near("engine.read(peer, back[:MIB], there)", there=rig.far("engine.register(cache, writable=False)"))
    assert rig.near("checksum(back[:MIB])") == checksum_of(13, MIB)


@pytest.mark.parametrize("rig", [Engines, Stores])
def test_small_pieces_of_a_gpu_are_gathered_and_take_the_rails(hosts, rig):
    rig = rig(hosts).join()
    rig.fill(12)
    rig.near(
        "import gpu; cuda = gpu.Cuda(); first, second = cuda.array(bytes(source)), cuda.array(len(back))"
    )
    rig.near(
        "starts = range(0, 256 * 4096, 4096)[::-1]; small = lambda it: [it.at(at, 4096) for at in starts]"
    )
    if isinstance(rig, Engines):
        # The target's device refuses this memory, so only its own bounce buffers can keep the bytes off TCP.
        rig.far("import gpu; region = gpu.Cuda().array(256 * 4096)")
        rig.near("remote = [there + at for at in starts]", there=rig.far("engine.register(region)"))
        calls = "engine.write(peer, small(first), remote); engine.read(peer, small(second), remote)"
    else:
        calls = "store.put('k', small(first)); store.get_into('k', small(second))"
    with packets_of(hosts[0]) as moved:
        rig.near(calls)
    assert sum(moved) >= 256 * 4096
    assert rig.near("second.read()[: 256 * 4096] == bytes(source[: 256 * 4096])")
