"""A node whose memory is in a pool file, and the process that takes that over."""

import contextlib
import itertools
import os
import signal
import struct
import tempfile
import threading
from pathlib import Path

import pytest

import kvferry
from disks import overview
from support import KIB, LOOPBACK, MIB, command, eventually, noise, run, values

LARGE = 24 * MIB


@pytest.fixture
def pool(same_host):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder, "pool")


def start(processes, master, pool, lend="64MiB", *options):
    return processes.node(master.address, lend, f"--pool-file={pool}", "--drain-timeout=0s", *options)


def read(store, keys):
    return {key: it for key, it in zip(keys, store.get_batch(list(keys)), strict=True) if it is not None}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_the_next_process_has_every_value_and_none_counts_as_lost(processes, pool, stop):
    master, stored = processes.master(), values("kept") | {"k" * 4000: b"a long key"}
    node = start(processes, master, pool)
    with kvferry.Store(master.address) as store:
        # Values that fill the gaps of removed ones lie in many pieces.
        store.put_batch([f"gap-{n}" for n in range(400)], [bytes(64 * KIB)] * 400)
        store.remove_batch([f"gap-{n}" for n in range(0, 400, 2)])
        store.put_batch(list(stored), list(stored.values()))
        for generation in range(3):
            stored[f"new-{generation}"] = noise(MIB, generation)
            store.put(f"new-{generation}", stored[f"new-{generation}"])
            node.stop(stop)
            node = start(processes, master, pool)
            assert read(store, stored) == stored
    report = overview(master)
    assert (report["totals"]["lost"]["keys"], report["totals"]["expulsions"], len(report["nodes"])) == (
        0,
        0,
        1,
    )


@pytest.mark.parametrize("restarts_master", [False, True])
def test_what_was_removed_or_replaced_meanwhile_stays_so(processes, pool, spare_port, restarts_master):
    master = processes.master("--node-ttl=2s", port=spare_port)
    node = start(processes, master, pool)
    with kvferry.Store(master.address) as store:
        store.put_batch(["kept", "removed", "replaced", "in-bulk"], [b"old"] * 4)
        node.stop()
        other = processes.node(master.address)
        store.remove("removed")
        store.put("replaced", b"new", replace=True)
        run(command("kvferry"), "remove", "--master", master.address, "--match=bulk")
        other.stop()
        if restarts_master:
            master.stop()
            master = processes.master("--node-ttl=2s", port=spare_port)
        node = start(processes, master, pool)
        eventually(lambda: len(overview(master)["nodes"]) == 1)
        # A new master knows only that the file has missed something.
        assert read(store, ["kept", "removed", "replaced", "in-bulk"]) == (
            {} if restarts_master else {"kept": b"old"}
        )
        assert ("empties its pool file" in node.log) == restarts_master


def test_a_restart_of_the_master_and_the_node_together_keeps_the_values(processes, pool, spare_port):
    master, stored = processes.master(port=spare_port), values("kept")
    node = start(processes, master, pool)
    with kvferry.Store(master.address) as store:
        store.put_batch([*stored, "removed"], [*stored.values(), b"old"])
        store.remove("removed")
        master.stop(), node.stop()
        start(processes, processes.master(port=spare_port), pool)
        assert read(store, [*stored, "removed"]) == stored


def test_a_rolling_restart_under_load_loses_no_value(processes, pool, spare_port):
    master, paths = processes.master(port=spare_port), [pool.with_name(name) for name in "abc"]
    nodes = [start(processes, master, path) for path in paths]
    latest, has_ended = {}, threading.Event()

    def load():
        with kvferry.Store(master.address) as store:
            for number in itertools.takewhile(lambda _: not has_ended.is_set(), itertools.count()):
                key, value = f"key-{number % 700 if number % 2 else number % 8}", noise(20 * KIB, number)
                # A call that fails may or may not have taken effect.
                latest.pop(key, None)
                with contextlib.suppress(kvferry.Error):
                    store.put(key, value, replace=True)
                    latest[key] = value

    loader = threading.Thread(target=load)
    loader.start()
    try:
        with kvferry.Store(master.address) as store:
            eventually(lambda: len(latest) > 300)
            for turn, stop in enumerate([signal.SIGKILL, signal.SIGTERM] * 3):
                nodes[turn % 3].stop(stop)
                nodes[turn % 3] = start(processes, master, paths[turn % 3])
                if turn == 2:
                    master.stop(signal.SIGTERM)
                    master = processes.master(port=spare_port)
                    store.put("settled", b"1", replace=True)
                    eventually(lambda master=master: len(overview(master)["nodes"]) == 3)
                # These are never written again, so a loss cannot be hidden by a later upsert.
                once = values(f"once-{turn}", 6)
                store.put_batch(list(once), list(once.values()))
                latest.update(once)
    finally:
        has_ended.set()
        loader.join()
    with kvferry.Store(master.address) as store:
        assert read(store, latest) == latest


def is_locked_for_a_write(pool):
    return any(
        "OFDLCK" in line and f":{pool.stat().st_ino} " in line
        for line in Path("/proc/locks").read_text().splitlines()
    )


def test_a_writer_that_was_frozen_in_its_copy_corrupts_nothing(processes, pool):
    master = processes.master()
    node, writer = start(processes, master, pool), processes.python()
    writer(
        "import kvferry, os; store = kvferry.Store(master); ones = b'\\xff' * size",
        master=master.address,
        size=LARGE,
    )
    writer.send(
        "while not os.path.exists(end):\n"
        "  try: store.put('ones', ones, timeout=1, replace=True)\n"
        "  except kvferry.Error: pass",
        end=f"{pool}.end",
    )

    def freezes_in_its_copy():
        writer.pause()
        return is_locked_for_a_write(pool) or writer.resume()

    eventually(freezes_in_its_copy)
    node.stop()
    start(processes, master, pool)
    with kvferry.Store(master.address) as store:
        store.remove("ones")
        stored = {f"key-{number}": noise(MIB, number) for number in range(32)}
        store.put_batch(list(stored), list(stored.values()), pin="hard")
        Path(f"{pool}.end").touch()
        writer.resume()
        writer.receive()
        assert read(store, stored) == stored
        store.clear(force=True)

        def takes_the_whole_pool():
            with contextlib.suppress(kvferry.NoSpaceError):
                store.put("whole", bytes(64 * MIB))
                return True

        eventually(takes_the_whole_pool)


def test_a_reader_that_was_frozen_in_its_copy_gets_no_wrong_byte(processes, pool):
    master = processes.master()
    node, reader = start(processes, master, pool, "32MiB"), processes.python()
    reader(
        "import kvferry, os; store = kvferry.Store(master); into = bytearray(size)",
        master=master.address,
        size=LARGE,
    )
    loop = "while not os.path.exists(end):\n"
    loop += "  try: got = store.get_into('key', into)\n  except kvferry.Error: got = 0"
    with kvferry.Store(master.address) as store:
        for turn in range(1, 4):
            store.put("key", bytes([turn]) * LARGE)
            reader("store.get_into('key', into)")
            reader.send(loop, end=f"{pool}.{turn}")
            eventually(lambda: overview(master)["totals"]["gets"]["hits"]["keys"] > 0)
            reader.pause()
            node.stop()
            node = start(processes, master, pool, "32MiB")
            store.remove("key", force=True)
            store.put("other", b"\xff" * LARGE)
            Path(f"{pool}.{turn}").touch()
            reader.resume()
            reader.receive()
            assert reader("not got or into == bytes([turn]) * size", turn=turn)


def test_lending_more_keeps_the_values_and_lending_less_begins_anew(processes, pool):
    master = processes.master()
    node = start(processes, master, pool, "8MiB")
    with kvferry.Store(master.address) as store:
        store.put("first", noise(4 * MIB))
        node.stop()
        node = start(processes, master, pool, "32MiB")
        store.put("second", noise(LARGE))
        assert store.get_batch(["first", "second"]) == [noise(4 * MIB), noise(LARGE)]
        node.stop(signal.SIGTERM)
        assert "is begun anew" in start(processes, master, pool, "8MiB").log
        store.put("third", noise(6 * MIB))
        assert read(store, ["first", "second", "third"]) == {"third": noise(6 * MIB)}
    assert pool.stat().st_size < 9 * MIB


def test_the_files_have_the_documented_format_and_a_damaged_record_costs_only_its_value(processes, pool):
    master, index = processes.master(), pool.with_suffix(".index")
    node = start(processes, master, pool, "1MiB")
    with kvferry.Store(master.address) as store:
        store.put("first", b"12345", pin="hard")
        store.put("second", b"67890")
        node.stop()
        magic, version, nonce, generation = struct.unpack_from("<8s3Q", pool.read_bytes())
        assert (magic, version, generation) == (b"kvferryP", 1, 1)
        assert struct.unpack_from("<8s2Q", index.read_bytes()) == (b"kvferryI", 1, nonce)
        record = struct.unpack_from("<8x2I4Q8xQ2B6s", index.read_bytes(), 256)
        assert record == (0, 56, 5, 1, 2048, 64, 1, 2, 1, b"\0first")
        assert pool.read_bytes()[2048:2053] == b"12345"
        with index.open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("<Q", 2048 + 64), 256 + 32)
        start(processes, master, pool, "1MiB")
        assert read(store, ["first", "second"]) == {"second": b"67890"}


@pytest.mark.parametrize(
    ("contents", "mode", "lend", "words"),
    [
        (b"my notes", 0o600, "1MiB", "holds something else"),
        (b"kvferryP" + struct.pack("<Q", 2), 0o600, "1MiB", "has format 2"),
        (b"", 0o666, "1MiB", "others cannot open"),
        (b"", 0o600, "15TiB", "its file system has"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_as_it_is(
    processes, pool, contents, mode, lend, words
):
    pool.write_bytes(contents)
    pool.chmod(mode)
    node = ["node", "--master", processes.master().address, "--host", LOOPBACK, "--lend", lend]
    refused = run(command("kvferry"), *node, "--pool-file", str(pool))
    assert (refused.returncode, words in refused.stderr, pool.read_bytes()) == (1, True, contents)


def test_a_path_that_is_not_in_memory_is_refused(processes):
    path = Path(__file__).with_name("pool")
    if run("stat", "--file-system", "--format=%T", str(path.parent)).stdout == "tmpfs\n":
        pytest.skip("the tests are on tmpfs")
    refused = run(
        command("kvferry"),
        "node",
        "--master",
        processes.master().address,
        "--lend=1MiB",
        f"--pool-file={path}",
    )
    assert (refused.returncode, "tmpfs or hugetlbfs" in refused.stderr, path.exists()) == (1, True, False)


def test_a_second_node_waits_until_the_first_has_gone(processes, pool):
    master = processes.master()
    first = start(processes, master, pool)
    with kvferry.Store(master.address) as store:
        store.put("key", b"value")
        second = processes.start(*first.popen.args)
        eventually(lambda: f"{pool}.index" in run("ls", "-l", f"/proc/{second.popen.pid}/fd").stdout)
        assert (store.get("key"), "lends" in second.log) == (b"value", False)
        first.stop(signal.SIGTERM)
        second.expect("lends")
        assert store.get("key") == b"value"
