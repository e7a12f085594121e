"""`transfer_bench replay`, on a trace whose answers are known."""

import json
from xml.etree import ElementTree

import pytest

from support import command, run

#: Two prompts of four blocks take turns, three times each.
TRACE = "".join(json.dumps({"hash_ids": ids}) + "\n" for ids in [[1, 2, 3, 4], [-5, 6, 7, 2**63]] * 3)


def replay(tmp_path, content, *words):
    (tmp_path / "trace").write_bytes(content)
    return run(command("transfer_bench"), "replay", tmp_path / "trace", *words)


@pytest.mark.parametrize("how", [[], ["--cluster"]], ids=["policy", "cluster"])
def test_the_rates_are_those_worked_out_by_hand(tmp_path, how):
    def rates(*words):
        rows = json.loads(replay(tmp_path, TRACE.encode(), "--blocks=8,4,6", "--json", *how, *words).stdout)
        return [[round(24 * row[name]) for name in ("kvferry", "lru", "clairvoyant")] for row in rows]

    small, (ours, *others), large = rates()
    assert (small, others, large) == ([0, 0, 8], [0, 12], [16, 16, 16])
    # At least the second turn of each finds the first half of its prompt.
    assert 4 <= ours <= 8
    # A batch's later keys count as the older ones.
    assert [row[0] for row in rates("--eviction=lru")] == [0, 4, 16]


def test_a_disk_adds_to_the_memory(tmp_path):
    trace = "".join(json.dumps({"hash_ids": [block % 1000]}) + "\n" for block in range(2000))
    result = replay(tmp_path, trace.encode(), "--blocks=200", "--cluster", "--disk", tmp_path, "--json")
    assert json.loads(result.stdout)[0]["kvferry"] == 0.5
    assert [path.name for path in tmp_path.iterdir()] == ["trace"]


def test_a_trace_saved_on_windows_gives_a_table_and_a_plot(tmp_path):
    content = ("\ufeff" + TRACE + "\n").replace("\n", "\r\n").encode()
    result = replay(tmp_path, content, "--plot", tmp_path / "hits.svg")
    assert result.stdout.splitlines()[-1].split() == ["8", "66.7%", "66.7%", "1.00x", "66.7%"]
    assert len(ElementTree.parse(tmp_path / "hits.svg").findall("{*}polyline")) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TRACE.encode() + b'{"hash_ids": [1, 2', "line 7: EOF"),
        (b'\n{"ids": []}', "line 2: missing field `hash_ids`"),
        (b'{"hash_ids": ["one"]}', "line 1: "),
        (TRACE.encode("utf-16"), "line 1: it is not UTF-8"),
        (b" " * (9 << 20), "line 1: it is longer than"),
        (b"", "no request"),
    ],
    ids=["cut", "no ids", "words", "utf-16", "long", "empty"],
)
def test_a_malformed_line_is_named(tmp_path, content, cause):
    result = replay(tmp_path, content)
    assert result.returncode == 1
    assert cause in result.stderr
