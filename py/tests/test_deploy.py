"""The systemd units, the Dockerfile and the seccomp profile in `tools/deploy`."""

import contextlib
import ctypes.util
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from chart import container, render
from namespaces import lan
from support import LOOPBACK, command, eventually, run, script

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "tools/deploy"
TOKEN = "the-right-token-0123456789"

#: Runs its other arguments under the seccomp profile in its first.
CONFINED = """
import ctypes, json, os, sys
library, profile = ctypes.CDLL("libseccomp.so.2"), json.load(open(sys.argv[1]))
ALLOW, ERRNO, MASKED_EQ = 0x7FFF0000, 0x50000, 7
assert profile["defaultAction"] == "SCMP_ACT_ALLOW"
library.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(library.seccomp_init(ALLOW))
for rule in profile["syscalls"]:
    tests = [(it["index"] | MASKED_EQ << 32, it["value"], it["valueTwo"]) for it in rule.get("args", [])]
    action, array = ERRNO | rule["errnoRet"], (ctypes.c_uint64 * 3 * len(tests))(*tests)
    for name in rule["names"]:
        number = library.seccomp_syscall_resolve_name(name.encode())
        assert number != -1, name
        assert library.seccomp_rule_add_array(context, action, number, len(tests), array) == 0
assert library.seccomp_load(context) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture
def token_file(tmp_path, default_token):
    (tmp_path / "token").write_text(TOKEN + "\n")
    return str(tmp_path / "token")


def health(client, address):
    with contextlib.suppress(OSError):
        return client("http(address, 'GET', '/health')[0]", address=address)


def unit(name):
    return (DEPLOY / f"systemd/kvferry-{name}.service").read_text().replace("\\\n", "")


@pytest.mark.parametrize("name", ["master", "node"])
def test_a_unit_names_its_token_in_words_that_every_systemd_knows(name):
    # systemd drops a line with a specifier that it does not know, and starts the service all the same.
    lines = [line for line in unit(name).splitlines() if not line.startswith("#")]
    assert "Environment=KVFERRY_TOKEN_FILE=/run/credentials/%n/token" in lines
    assert set(re.findall("%.", "".join(lines))) <= {"%n", "%%"}


def test_the_units_command_lines_make_a_store_that_outlasts_a_crash(processes, token_file):
    memory = processes.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))

    def start(name, **variables):
        line = re.search(r"(?m)^ExecStart=/usr/local/bin/(.*)", unit(name))[1]
        line = line.replace("/run/kvferry-node", memory)
        first, *words = re.sub(r"\$\{?(\w+)\}?", lambda it: variables[it[1]], line).split()
        return processes.start(*host.prefix, command(first), *words, KVFERRY_TOKEN_FILE=token_file)

    with lan(1) as [host]:
        start("master", OPTIONS="")
        node = start("node", MASTER=host.ip, LEND="8MiB", OPTIONS="--no-pin")
        node.expect("lends")
        client = processes.python(host.prefix, KVFERRY_TOKEN=TOKEN)
        client("store = kvferry.Store(master); store.put('key', b'value')", master=host.ip)
        node.stop()
        start("node", MASTER=host.ip, LEND="8MiB", OPTIONS="--no-pin").expect("lends")
        assert client("store.get('key')") == b"value"
        eventually(lambda: [health(client, host.at(port)) for port in (9003, 9004)] == [200, 200])
    seconds_to_drain = int(re.search(r"--drain-timeout=(\d+)s", unit("node"))[1])
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit("node"))[1]) > seconds_to_drain


@pytest.mark.parametrize("name", ["master", "node"])
def test_systemd_finds_no_fault_in_a_unit(name, tmp_path):
    analyze = shutil.which("systemd-analyze") or pytest.skip("systemd-analyze is not on the PATH")
    path = tmp_path / f"kvferry-{name}.service"
    path.write_text(unit(name).replace("/usr/local/bin/", command("") + "/"))
    result = run(analyze, "verify", path)
    assert (result.returncode, path.name in result.stderr) == (0, False), result.stderr


def test_the_image_builds_the_programs_that_it_copies_and_that_the_chart_runs():
    text = (DEPLOY / "Dockerfile").read_text()
    packages = json.loads(
        run("cargo", "metadata", "--no-deps", "--offline", f"--manifest-path={ROOT}/Cargo.toml").stdout
    )
    targets = [
        target for it in packages["packages"] if f"-p {it['name']}" in text for target in it["targets"]
    ]
    copied = set(re.findall(r"target/release/(\S+)", text))
    assert copied == {target["name"] for target in targets if target["kind"] == ["bin"]}
    objects = render({})
    assert {container(objects, name)["command"][0] for name in ("master", "node")} <= copied


def test_under_the_seccomp_profile_nodes_keep_their_driver_and_user_namespaces_are_denied(
    processes, node, master
):
    if not ctypes.util.find_library("seccomp"):
        pytest.skip("libseccomp is not installed")
    confined = [*script(CONFINED), DEPLOY / "seccomp.json"]
    words = ["node", "--master", master.address, "--lend", "8MiB", "--host", LOOPBACK]
    driver = r"using the (\w+) driver"
    assert (
        processes.lending(*confined, command("kvferry"), *words).expect(driver)[1] == node.expect(driver)[1]
    )
    result = run(
        *confined, command("transfer_bench"), "qualify", "--master", master.address, "--slow-below=0%"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "not permitted" in run(*confined, "unshare", "--user", sys.executable, "-V").stderr
