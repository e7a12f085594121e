"""Tenants' tokens, and the commands that list and remove keys. The crate's tests send forged requests."""

import json

import pytest

import kvferry
from support import LOOPBACK, MIB, command, noise, run

CLUSTER_TOKEN = "the-cluster-token-0123456789"
CONNECT = "import kvferry; store = kvferry.Store(master, **options)"


@pytest.fixture
def master(processes, monkeypatch, same_host):
    monkeypatch.setenv("KVFERRY_TOKEN", CLUSTER_TOKEN)
    master = processes.master().address
    processes.node(master, "16MiB")
    return master


def token_of(tenant):
    return run(command("kvferry"), "token", "--tenant", tenant).stdout.strip()


def client(processes, master, tenant, /, **options):
    python = processes.python(KVFERRY_TOKEN=token_of(tenant))
    python(CONNECT, master=master, options=options)
    return python


def ask(master, *words, **settings):
    return run(command("kvferry"), *words, "--master", master, **settings)


def test_a_token_opens_its_tenants_keys_and_never_maps_the_pool(processes, master):
    alice, bob, value = client(processes, master, "alice"), client(processes, master, "bob"), noise(4 * MIB)
    alice("store.put('key', value)", value=value)
    assert alice("store.get('key')") == value
    assert (bob("store.exists('key')"), bob("store.clear(force=True)")) == (False, 0)
    assert (alice.mapped_pools(), alice.log) == (0, "")
    with kvferry.Store(master, tenant="alice") as store:
        assert store.get("key") == value


def test_the_default_tenant_has_a_token_too(processes, master):
    with kvferry.Store(master) as store:
        store.put("key", b"value")
    assert client(processes, master, "default")("store.get('key')") == b"value"


@pytest.mark.parametrize(
    ("options", "words"), [({"tenant": "bob"}, "only the keys of"), ({"lend": MIB}, "need the cluster token")]
)
def test_a_token_names_no_other_tenant_and_lends_no_memory(processes, master, options, words):
    with pytest.raises(kvferry.AuthenticationError, match=words):
        client(processes, master, "alice", **options)


def test_a_flood_under_a_token_evicts_nothing_of_a_tenant_within_its_quota(processes, master):
    assert ask(master, "tenants", "set", "alice", "8MiB").returncode == 0
    alice, bob = client(processes, master, "alice"), client(processes, master, "bob")
    alice("for n in range(6): store.put(f'k{n}', bytes(1 << 20))")
    bob("for n in range(64): store.put(f'k{n}', bytes(1 << 20))")
    assert alice("store.exists_batch([f'k{n}' for n in range(6)])") == [True] * 6
    refused = ask(master, "tenants", "set", "alice", "1MiB", KVFERRY_TOKEN=token_of("bob"))
    assert (refused.returncode, "need the cluster token" in refused.stderr) == (1, True)


@pytest.mark.parametrize(("owner", "is_admitted"), [("alice", True), ("bob", False), (None, False)])
def test_an_engine_admits_only_its_own_token(processes, master, owner, is_admitted):
    python = processes.python(KVFERRY_TOKEN=token_of(owner) if owner else CLUSTER_TOKEN)
    target, alice = processes.target(64, python), processes.python(KVFERRY_TOKEN=token_of("alice"))
    write = "import kvferry; kvferry.Engine(host).write(peer, b'hello', base)"
    if is_admitted:
        alice(write, host=LOOPBACK, peer=target.address, base=target.base)
    else:
        with pytest.raises(kvferry.AuthenticationError, match="not those of one tenant"):
            alice(write, host=LOOPBACK, peer=target.address, base=target.base)
    assert target("bytes(memory[:5])") == (b"hello" if is_admitted else bytes(5))


def test_a_tenants_token_makes_no_other(master):
    for token, words in (
        (token_of("alice"), "needs the cluster token"),
        ("none", "made from the cluster token"),
    ):
        made = run(command("kvferry"), "token", "--tenant", "bob", KVFERRY_TOKEN=token)
        assert (made.returncode, made.stdout, words in made.stderr) == (1, "", True)


def test_keys_are_listed_as_text_by_tenant_pattern_and_limit(master):
    many = [f"block-{number}" for number in range(9000)]
    with kvferry.Store(master) as plain, kvferry.Store(master, tenant="alice") as alice:
        plain.put_batch(many, [b"1"] * len(many))
        alice.put_batch(["two\nlines\x1b[2J", b"\xff"], [b"12", b"123"])
    assert sorted(ask(master, "keys").stdout.split()) == sorted(many)
    assert len(ask(master, "keys", "--tenant=default", "--limit=5").stdout.split()) == 5
    assert ask(master, "keys", "--match=-8999$").stdout == "block-8999\n"
    listed = ask(master, "keys", KVFERRY_TOKEN=token_of("alice")).stdout.splitlines()
    assert sorted(listed) == ["\\xff", "two\\nlines\\u{1b}[2J"]
    listed = json.loads(ask(master, "keys", "--tenant=alice", "--json").stdout)
    assert {it["key"]: it["bytes"] for it in listed} == {"two\nlines\x1b[2J": 2, "\\xff": 3}
    assert json.loads(ask(master, "keys", "--tenant=nobody", "--json").stdout) == []
    for words, token, why in (
        ("--match=(", CLUSTER_TOKEN, "regular expression"),
        ("--tenant=alice", token_of("bob"), "only"),
    ):
        refused = ask(master, "keys", words, "--json", KVFERRY_TOKEN=token)
        assert (refused.returncode, refused.stdout, why in refused.stderr) == (1, "", True)


def test_remove_takes_keys_a_pattern_or_all_and_nothing_by_default(master):
    with kvferry.Store(master) as store, kvferry.Store(master, tenant="alice") as alice:
        keys = ["a", "b-1", "b-2", "c", "leased"]
        store.put_batch(keys, [b"1"] * 5)
        alice.put("a", b"1")
        store.exists("leased", lease=True)
        for words in ([], ["--match="], ["--all", "--tenant="], ["a", "--all"]):
            assert ask(master, "remove", *words).returncode != 0
        assert store.exists_batch(keys) == [True] * 5
        named = ask(master, "remove", "a", "absent", "leased", "--json")
        report = json.loads(named.stdout)
        assert (named.returncode, report["removed"], report["missing"]) == (1, 1, ["absent"])
        assert "leased: a reader has a lease" in named.stderr
        assert ask(master, "remove", "--match=^b-").stdout.startswith("removed 2 keys")
        assert store.exists_batch(keys) == [False, False, False, True, True]
        assert json.loads(ask(master, "remove", "--all", "--force", "--json").stdout)["removed"] == 2
        assert alice.exists("a")
