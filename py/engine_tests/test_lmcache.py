"""The remote backend of LMCache's in-process mode, in two processes and outside an engine."""

import pytest

from cpu_lab import command
from remote import Remote

#: Tokens, by the chunk's number. A prompt's last chunk is short.
CHUNKS = {1: 256, 2: 256, 3: 100}


@pytest.fixture(scope="class")
def pair(lab, request):
    env = lab.environment(*request.cls.packages)
    with Remote("in_lmcache", env) as writer, Remote("in_lmcache", env) as reader:
        yield writer, reader


def plug_in(master, **settings):
    own = {"master": master.address, "weights_ids": {"model": "test"}, **settings}
    return {"extra_config": {f"remote_storage_plugin.kvferry.{name}": it for name, it in own.items()}}


def assert_chunks_move(writer, reader):
    assert reader.exists(list(CHUNKS)) == 0
    saved = writer.save(CHUNKS)
    assert reader.exists([1, 2, 99, 3]) == 2
    assert reader.load([1, 99, 2, 3]) == [saved[0], None, *saved[1:]]
    return saved


class TestPlugIn:
    packages = ("kvferry",)

    @pytest.fixture
    def master(self, lab):
        master = lab.master()
        yield master
        master.kill()

    def test_chunks_move(self, pair, master):
        writer, reader = pair
        for side in pair:
            assert not side.has_mooncake()
            assert side.start(plug_in(master, lend="64 MiB")) == "kvferry.lmcache._remote"
        saved = assert_chunks_move(writer, reader)
        assert reader.prefetch([1, 2, 99, 3]) == saved[:2]
        assert writer.remove(2)
        assert reader.exists([1, 2, 3]) == 1
        assert writer.chunks_in_use() == reader.chunks_in_use() == 0

    def test_other_weights_or_another_shape_share_nothing(self, pair, master):
        writer, reader = pair
        writer.start(plug_in(master, lend="64 MiB"))
        writer.save(CHUNKS)
        reader.start(plug_in(master), layers=2)
        assert (writer.exists([1]), reader.exists([1])) == (1, 0)
        reader.start(plug_in(master, weights_ids={"model": "other"}))
        assert reader.exists([1]) == 0

    def test_unnamed_weights_stay_out_of_the_store(self, pair, master):
        side = pair[0]
        side.start(plug_in(master, lend="64 MiB", weights_ids={}))
        side.save(CHUNKS)
        assert (side.exists([1]), side.load([1, 2]), side.prefetch([1])) == (0, [None, None], [])
        assert not side.remove(1)
        assert side.chunks_in_use() == 0

    def test_a_dead_store_is_a_miss(self, pair, master, lab):
        node, side = lab.node(master), pair[0]
        side.start(plug_in(master))
        assert side.save(CHUNKS) == side.load(list(CHUNKS))
        assert side.ping() == 0
        node.kill()
        assert side.load([1, 2]) == [None, None]
        master.kill()
        side.save({4: 256})
        assert side.exists([4]) == 0
        assert side.ping() != 0
        assert side.chunks_in_use() == 0


class TestDropIn:
    packages = ("kvferry", "mooncake")

    @pytest.mark.parametrize("with_header", [True, False])
    def test_mooncakestore_connector(self, pair, lab, with_header):
        master = lab.mooncake_master(command("mooncake_master"))
        extra = {
            "local_hostname": "127.0.0.1",
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": master.address,
            "global_segment_size": 256 << 20,
            "save_chunk_meta": with_header,
        }
        for side in pair:
            loaded = side.start({"remote_url": f"mooncakestore://{master.address}/", "extra_config": extra})
            assert loaded.endswith("mooncakestore_connector")
        assert_chunks_move(*pair)
