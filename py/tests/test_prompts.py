"""How much of the prompts the master says that it has served, and why not the rest."""

import json
import random

import pytest

import kvferry
from disks import overview
from support import KIB, command, eventually, http, run

BLOCK = bytes(4 * KIB)


def counts(master):
    rows = {(it.pop("tenant"), it.pop("model")): it for it in overview(master)["prompts"]}
    return {name: {cause: count for cause, count in row.items() if count} for name, row in rows.items()}


def put(store, keys, **options):
    store.put_batch(keys, [BLOCK] * len(keys), **options)


def test_each_miss_has_its_cause(processes):
    master = processes.master("--eviction=lru", "--node-ttl=1s")
    processes.node(master.address, "40KiB")
    with kvferry.Store(master.address, tenant="team") as store:
        for number in range(40):
            put(store, [f"k{number}"])
        doomed = processes.node(master.address)
        put(store, ["lost"], prefer=[doomed.address])
        store.remove("k39")
        doomed.stop()
        eventually(lambda: overview(master)["totals"]["lost"]["keys"])
        store.exists_batch(["k30", "k31", "k29", "k20", "k19", "k32", "lost", "k39", "new", "newer"])
    expected = {"served": 2, "evicted_recently": 2, "evicted_earlier": 1, "after_gap": 1}
    assert counts(master) == {("team", None): expected | {"lost": 1, "removed": 1, "never_stored": 2}}
    shown = run(command("kvferry"), "status", "--master", master.address).stdout
    assert "served  20.0% of 10 prompt blocks; twice the memory would serve about 40.0%" in shown


def test_an_engine_that_reports_is_counted_in_tokens_and_only_once(processes):
    master = processes.watched_master()
    processes.node(master.address)
    with kvferry.Store(master.address) as store:
        put(store, ["a", "b", "c"])
        store.remove("b")
        store._client.begin_reporting_prompts()
        store.exists_batch(["a", "b", "c", "d"])
        store._client.report_prompt('big "model"', [32, 16, 0, 53], ["b", "c", "d"], 16).wait(20)
    expected = {"in_engine": 32, "served": 16, "removed": 16, "after_gap": 16, "never_stored": 21}
    assert counts(master) == {("default", 'big "model"'): expected}
    line = r'kvferry_master_prompt_tokens_total{model="big \"model\"",result="served",tenant="default"} 16'
    assert line.encode() in http(master.pages, "GET", "/metrics")[1]


def test_models_past_the_limit_share_one_row(master, store):
    for number in range(1030):
        store._client.report_prompt(f"model-{number}", [0, 1, 0, 0], [], 16).wait(20)
    rows = overview(master)["prompts"]
    assert (len(rows), [it["served"] for it in rows if it["model"] == "(others)"]) == (1025, [6])


@pytest.mark.parametrize("blocks", [1000, 20_000])
def test_the_shares_are_those_that_a_replay_gives(processes, tmp_path, blocks):
    """The larger pool has more keys than the master samples."""
    chance, chats, trace = random.Random(1), {}, []
    for _ in range(2500):
        chat = chance.randrange(150) + len(trace) // 10
        known = chats.get(chat, [])
        chats[chat] = [*known, *(chance.getrandbits(60) for _ in range(blocks // 300))]
        trace.append(chats[chat])
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps({"hash_ids": it}) + "\n" for it in trace))
    words = "replay", str(path), "--eviction=lru", "--json", f"--blocks={blocks},{2 * blocks}"
    single, double = (it["kvferry"] for it in json.loads(run(command("transfer_bench"), *words).stdout))

    master = processes.master("--eviction=lru")
    processes.node(master.address, str(blocks * len(BLOCK)))
    with kvferry.Store(master.address) as store:
        for keys in ([str(block) for block in it] for it in trace):
            found = [*store._client.exists(keys, "use").wait(20), False]
            put(store, keys[found.index(False) :])
    row, asked = overview(master)["prompts"][0], sum(map(len, trace))
    assert double > single + 0.1
    assert row["served"] / asked == pytest.approx(single, abs=0.01)
    assert (row["served"] + row["evicted_recently"]) / asked == pytest.approx(double, abs=0.08)
