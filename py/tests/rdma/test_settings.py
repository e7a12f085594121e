"""What users pin, rightly and wrongly."""

import pytest

import kvferry
from rigs import SIZE, Engines, packets_of
from support import MIB, eventually


def test_a_device_list_is_honoured(hosts):
    rig = Engines(hosts, options={"devices": "rxe1, mlx5_9"}).join(1)
    with packets_of(hosts[0]) as moved:
        rig.round_trip(1)
    assert moved[0] == 0
    assert moved[1] >= SIZE
    assert 'there is no RDMA device ["mlx5_9"]; this host has rxe0, rxe1' in rig.near.log


def test_mooncakes_variables_are_honoured(hosts):
    settings = {"MC_GID_INDEX": "1", "MC_IB_PORT": "1", "MC_MTU": "1024", "MC_IB_TC": "96", "MC_IB_SL": "3"}
    rig = Engines(hosts, near=settings).join()
    with packets_of(hosts[0]) as moved:
        rig.near("engine.write(peer, source[:MIB], base)")
    assert "MTU 1024" in rig.near.log
    assert sum(moved) >= 4 * MIB


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("MC_GID_INDEX", "3", r"MC_GID_INDEX=3 is empty.*rxe0 GID 1 \(192.0.2.1\)"),
        ("MC_GID_INDEX", "three", "use a number from 0 to 255"),
        ("MC_IB_PORT", "2", "no RDMA device has that port"),
        ("MC_MTU", "1500", "use 256, 512, 1024, 2048 or 4096"),
        ("MC_IB_SL", "16", "from 0 to 15"),
        ("MC_PKEY_INDEX", "65536", "from 0 to 65535"),
    ],
)
def test_a_setting_that_cannot_work_fails_at_the_start(hosts, name, value, message):
    with pytest.raises(kvferry.InvalidArgumentError, match=message):
        hosts[0].python(**{name: value})("engine = kvferry.Engine()")


def test_a_wrong_pinned_gid_gives_an_error_that_lists_those_that_work(hosts, decoy):
    pinned = {"MC_GID_INDEX": "2"}
    rig = Engines(hosts, near=pinned, far=pinned)
    with pytest.raises(kvferry.InvalidArgumentError) as caught:
        rig.round_trip(2)
    assert "transport retry counter exceeded" in str(caught.value)
    assert "rxe0 GID 1 (192.0.2.1) here with rxe0 GID 1 (192.0.2.2) there" in str(caught.value)
    assert "rxe1 GID 1 (198.51.100.1) here" in str(caught.value)


def test_a_gid_that_fails_its_proof_gives_way_to_the_next(hosts):
    hosts[0].shell("ip neighbour replace 198.51.100.2 lladdr 02:00:00:00:00:99 dev eth1")
    try:
        rig = Engines(hosts).join()
        assert "rxe1 GID 0 (fe80::5054:ff:fe00:101) to rxe1 GID 0" in rig.near.log
        rig.round_trip(3)
    finally:
        hosts[0].shell("ip neighbour del 198.51.100.2 dev eth1")


def test_a_peer_without_rdma_is_reached_over_tcp_unless_rdma_is_required(hosts):
    rig = Engines(hosts, far={"MC_FORCE_TCP": "0"})
    with packets_of(hosts[0]) as moved:
        rig.round_trip(4)
    assert moved == [0, 0]
    assert eventually(lambda: rig.near.log.count("is reached over TCP, as it has no RDMA")) == 1
    with pytest.raises(kvferry.UnreachableError, match="RDMA is required"):
        rig.near("kvferry.Engine(transport='rdma').read(peer, back, base)")


def test_mooncakes_store_takes_rdma_with_its_registered_buffers(hosts):
    far, near = hosts[1].python(), hosts[0].python()
    far("store = kvferry.Store(address='0.0.0.0')")
    near(
        """
        from mooncake.store import MooncakeDistributedStore
        store, cache = MooncakeDistributedStore(), memory(2 * MIB, 5)
        assert store.setup("localhost", "P2PHANDSHAKE", 0, 0, "rdma", "", master) == 0
        assert store.register_buffer(address_of(cache), 2 * MIB) == 0
        """,
        master=f"{hosts[1].ips[0]}:{far('store.master').rpartition(':')[2]}",
    )
    assert hosts[0].shell("rdma resource show mr").count(f"mrlen {2 * MIB} ") == 2
    assert near("store.put_from('first', address_of(cache), MIB)") == 0
    eventually(lambda: "RDMA rails" in near.log)
    with packets_of(hosts[0]) as moved:
        assert near("store.put_from('k', address_of(cache), MIB)") == 0
        assert near("store.get_into('k', address_of(cache) + MIB, MIB)") == MIB
    assert near("cache[:MIB] == cache[MIB:]")
    assert sum(moved) >= MIB
