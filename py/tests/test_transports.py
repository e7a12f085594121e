"""Asking for RDMA where there is none. `rdma/` has the tests for where there is."""

import re
import shutil

import pytest

import kvferry
from support import LOOPBACK, run

ABSENT = "absent_0"


def test_the_module_needs_neither_libibverbs_nor_libcuda():
    if not shutil.which("readelf"):
        pytest.skip("it needs readelf, from binutils")
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", kvferry._native.__file__).stdout)
    assert "libc.so.6" in needed
    assert [name for name in needed if not re.match(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux", name)] == []


def test_mooncakes_rdma_warns_once_and_uses_tcp(processes, master):
    process = processes.python(KVFERRY_TRANSPORT="")
    process("from mooncake.store import MooncakeDistributedStore as Store; stores = [Store(), Store()]")
    setup = "[it.setup(LOOPBACK, 'P2PHANDSHAKE', MIB, 0, 'rdma', device, master) for it in stores]"
    assert process(setup, device=ABSENT, master=master.address) == [0, 0]
    assert process("stores[0].put('key', b'value'), stores[1].get('key')") == (0, b"value")
    assert process.log.count("using TCP instead of RDMA") == 1


@pytest.mark.parametrize(
    ("transport", "settings"),
    [("rdma", {}), ("tcp", {"KVFERRY_TRANSPORT": "rdma"}), ("auto", {"MC_FORCE_HCA": "1"})],
)
@pytest.mark.parametrize("kind", ["Engine(LOOPBACK, ", "Store("])
def test_a_strict_setting_makes_it_an_error(processes, kind, transport, settings):
    process = processes.python(**{"KVFERRY_TRANSPORT": ""} | settings)
    with pytest.raises(kvferry.Error, match="cannot use RDMA, which is required: "):
        process(f"kvferry.{kind}transport=transport, devices=[device])", transport=transport, device=ABSENT)


def test_an_unknown_transport_is_refused():
    message = '"udp" is no transport; use auto, local, tcp or rdma'
    with pytest.raises(kvferry.InvalidArgumentError, match=message):
        kvferry.Engine(LOOPBACK, transport="udp")


def test_a_store_holds_a_registered_buffer_until_it_is_unregistered(embedded):
    cache = bytearray(b"value")
    address = embedded.register(cache)
    with pytest.raises(kvferry.OverlapError):
        embedded.register(cache)
    with pytest.raises(BufferError):
        cache.clear()
    embedded.put("key", cache)
    embedded.unregister(address)
    cache.clear()
    assert embedded.get("key") == b"value"
    with pytest.raises(kvferry.NotFoundError):
        embedded.unregister(address)
