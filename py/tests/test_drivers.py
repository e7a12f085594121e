"""The choice between io_uring and epoll, where io_uring is really denied."""

import sys
from pathlib import Path

import pytest

import kvferry
from confine import confined
from support import LOOPBACK, MIB, command, noise, run

HERE = Path(__file__).parent
DRIVER = "kvferry._native.driver()"
#: An empty setting leaves the choice to the probe, whatever the suite itself was started with.
PROBED = {"KVFERRY_DRIVER": ""}
REMEDIES = {"seccomp": "seccomp profile", "memlock": "ulimit -l"}


@pytest.fixture
def with_ring(processes):
    """An interpreter on io_uring. Without one, a test could not tell its restriction from the machine's."""
    python = processes.python(**PROBED)
    if python(DRIVER) != "io_uring":
        pytest.skip(f"this machine denies io_uring: {python.log}")
    return python


@pytest.mark.timeout(300)
def test_the_engine_and_store_tests_pass_under_seccomp():
    files = [str(HERE / f"test_{name}.py") for name in ("engine", "store", "deadlines")]
    pytest_words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    result = run(*confined("seccomp"), *pytest_words, timeout=280, PYTEST_ADDOPTS="", **PROBED)
    assert result.returncode == 0, result.stdout + result.stderr


def test_io_uring_is_chosen_without_a_word(with_ring):
    assert with_ring.log == ""


@pytest.mark.parametrize("restriction", REMEDIES)
def test_the_fallback_is_logged_once_and_talks_to_io_uring(processes, with_ring, restriction):
    python = processes.python(confined(restriction), **PROBED)
    python("store, engine, other = kvferry.Store(), kvferry.Engine(LOOPBACK), kvferry.Store()")
    with_ring("store = kvferry.Store(master)", master=python("store.master"))
    with_ring("store.put('key', noise(4 * MIB))")
    assert with_ring("store.get('key')") == python("store.get('key')") == noise(4 * MIB)
    assert python(DRIVER) == "epoll"
    (line,) = python.log.splitlines()
    assert "using the epoll driver" in line
    assert REMEDIES[restriction] in line


@pytest.mark.parametrize("restriction", REMEDIES)
def test_a_driver_that_is_named_and_denied_is_an_error(processes, restriction):
    python = processes.python(confined(restriction), KVFERRY_DRIVER="io_uring")
    for start in ("kvferry.Engine(LOOPBACK)", "kvferry.Store()"):
        with pytest.raises(kvferry.Error, match="cannot use io_uring"):
            python(start)
    master = [command("kvferry-master"), "--host", LOOPBACK, "--port", "0"]
    result = run(*confined(restriction), *master, KVFERRY_DRIVER="io_uring")
    assert result.returncode == 1
    assert "cannot use io_uring" in result.stderr


def test_naming_epoll_silences_the_fallback(processes):
    python = processes.python(confined("seccomp"), KVFERRY_DRIVER="epoll")
    assert python(DRIVER) == "epoll"
    assert python.log == ""


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("KVFERRY_DRIVER", "kqueue", "use io_uring or epoll"),
        ("KVFERRY_SHARDS", "0", "KVFERRY_SHARDS"),
        ("KVFERRY_SHARDS", "257", "the limit is 256"),
    ],
)
def test_a_bad_setting_is_an_error(processes, name, value, message):
    with pytest.raises(kvferry.InvalidArgumentError, match=message):
        processes.python(**{name: value})("kvferry.Engine(LOOPBACK)")
