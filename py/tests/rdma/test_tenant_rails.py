"""A tenant's token over RDMA."""

import re

import pytest

import kvferry
from rigs import SIZE, checksum_of, packets_of
from support import MIB, command, port_of


def test_a_tenant_gets_rails_only_to_a_node_that_is_no_server_and_reaches_only_its_keys(hosts):
    far, program = hosts[1].python(), str(command("kvferry"))
    far("import subprocess; store = kvferry.Store(address='0.0.0.0', lend='64 MiB')")
    master = f"{hosts[1].ips[0]}:{port_of(far('store.master'))}"
    token = far("subprocess.check_output(words, text=True).strip()", words=[program, "token", "--tenant=a"])
    near = hosts[0].python(KVFERRY_TOKEN=token)
    near("store = kvferry.Store(master, connect_timeout=20)", master=master)
    near("source, back = memory(size, 1), memory(size)", size=SIZE)
    near("store.register(source), store.register(back)")

    def bytes_over_rdma(key, node):
        near("back[:] = bytes(len(back))")
        with packets_of(hosts[0]) as moved:
            near("store.put(key, source, prefer=[node]), store.get_into(key, back)", key=key, node=node)
        assert near("checksum(back)") == checksum_of(1)
        return sum(moved)

    assert bytes_over_rdma("in a server", far("store.address")) < MIB
    words = [program, "node", f"--master={master}", "--lend=32MiB"]
    far("child = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)", words=words)
    try:
        node = re.search(r"node (\S+) lends", far("next(it for it in child.stderr if ' lends ' in it)"))[1]
        assert bytes_over_rdma("in a node", node) > SIZE
        far("store.put('of another', memory(size, 2), prefer=[node])", size=SIZE, node=node)
        assert not near("store.exists('of another')")
        with pytest.raises(kvferry.AuthenticationError):
            near("kvferry.Store(master, tenant='default').get('of another')", master=master)
    finally:
        far("child.kill(), child.wait()")
