"""Disks serve the whole pool: nodes with none, lookups before their gets, and nodes that are leaving."""

import signal
from pathlib import Path

import kvferry
from disks import SIZE, fill, kept, overview, written
from mooncake.store import MooncakeDistributedStore
from support import LOOPBACK, MIB, eventually, noise


def put(store, name, count, **options):
    keys = [f"{name}-{number}" for number in range(count)]
    for key in keys:
        store.put(key, noise(SIZE, key), **options)
    return keys


def pool_with_one_disk(processes, folder):
    master = processes.master()
    diskless = processes.node(master.address, "4MiB")
    return master, diskless, processes.node(master.address, "1MiB", f"--disk={folder}")


def test_what_a_diskless_node_evicts_reaches_anothers_disk_and_outlasts_both(processes, tmp_path):
    master, diskless, host = pool_with_one_disk(processes, tmp_path)
    with kvferry.Store(master.address) as store:
        # No put can then go to the node with the disk.
        store.put("pinned", bytes(MIB), pin="hard", prefer=[host.address])
        keys = put(store, "key", 256)
        assert kept(store, keys) == keys
        assert store.locate(keys[0]).nodes == [host.address]
        store.remove(keys[0])
        diskless.stop(signal.SIGTERM), host.stop(signal.SIGTERM)
        processes.node(master.address, "1MiB", f"--disk={tmp_path}")
        assert kept(store, keys[:192]) == keys[1:192]


def test_puts_go_on_while_the_node_with_the_disk_is_frozen(processes, tmp_path):
    master, diskless, host = pool_with_one_disk(processes, tmp_path)
    with kvferry.Store(master.address) as store:
        store.put("pinned", bytes(MIB), pin="hard", prefer=[host.address])
        host.pause()
        keys = put(store, "key", 256, prefer=[diskless.address], timeout=2)
        host.resume()
        assert kept(store, keys)[-64:] == keys[-64:]


def test_a_pool_with_room_copies_nothing(processes, tmp_path):
    master = processes.master()
    diskless = processes.node(master.address, "16MiB")
    processes.node(master.address, "1MiB", f"--disk={tmp_path}")
    with kvferry.Store(master.address) as store:
        put(store, "key", 100, prefer=[diskless.address])
    assert [node["disk_bytes"] for node in overview(master)["nodes"]] == [0, 0]


def test_a_lookup_starts_reading_the_value_that_the_get_then_takes(processes, tmp_path):
    master = processes.master()
    node = processes.node(master.address, "1MiB", f"--disk={tmp_path}")
    with kvferry.Store(master.address) as store:
        keys = fill(store, "key")
        written(tmp_path, keys[-1])
        node.stop(signal.SIGTERM)
        node = processes.node(master.address, "1MiB", f"--disk={tmp_path}")

        def read_bytes():
            return int(Path(f"/proc/{node.popen.pid}/io").read_text().split("read_bytes: ")[1].split()[0])

        before = read_bytes()
        assert store.exists_batch(keys, lease=True) == [True] * len(keys)
        eventually(lambda: read_bytes() >= before + len(keys) * SIZE)
        assert kept(store, keys) == keys


def test_the_drop_in_says_which_replicas_are_on_a_disk(processes, tmp_path):
    master = processes.master()
    node = processes.node(master.address, "1MiB", f"--disk={tmp_path}")
    with kvferry.Store(master.address) as store:
        store.put("cold", bytes(MIB))
        store.put("hot", bytes(MIB), pin="hard")
        assert [it.on_disk for it in store.locate_batch(["hot", "cold", "hot"])] == [[False], [True], [False]]
    drop_in = MooncakeDistributedStore()
    assert drop_in.setup(LOOPBACK, "P2PHANDSHAKE", 0, MIB, "tcp", "", master.address) == 0
    [cold], [hot] = drop_in.get_replica_desc("cold"), drop_in.get_replica_desc("hot")
    drop_in.close()
    assert [(it.is_memory_replica(), it.is_local_disk_replica()) for it in (cold, hot)] == [
        (False, True),
        (True, False),
    ]
    assert hot.get_memory_descriptor().buffer_descriptor.transport_endpoint == node.address


def test_on_sigterm_only_what_finds_no_room_goes_to_the_disk(processes, tmp_path):
    master = processes.master()
    leaving = processes.node(master.address, "8MiB", f"--disk={tmp_path}")
    with kvferry.Store(master.address) as store:
        keys = put(store, "key", 96)
        processes.node(master.address, "2MiB")
        leaving.stop(signal.SIGTERM)
        assert len(kept(store, keys)) == 32
        returned = processes.node(master.address, "8MiB", f"--disk={tmp_path}")
        assert "has 64 values" in returned.log
        assert kept(store, keys) == keys
