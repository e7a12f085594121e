"""The package's public face: names, signatures and exceptions."""

import importlib.metadata
import inspect
import pickle

import pytest

import kvferry
from support import MIB


def test_the_version_is_the_distributions():
    assert kvferry.__version__ == importlib.metadata.version("kvferry")


@pytest.mark.parametrize("name", kvferry.__all__)
def test_an_exported_class_is_documented(name):
    assert getattr(kvferry, name).__doc__


@pytest.mark.parametrize("owner", [kvferry.Store, kvferry.Engine])
def test_methods_show_their_public_names_and_results(owner):
    methods = {name: it for name, it in vars(owner).items() if inspect.isfunction(it) and name[0] != "_"}
    assert "close" in methods
    for name, method in methods.items():
        assert method.__doc__
        assert (method.__name__, method.__qualname__) == (name, f"{owner.__name__}.{name}")
        assert "Generator" not in str(inspect.signature(method))
        assert inspect.iscoroutinefunction(method) == name.endswith("_async")
        assert inspect.signature(method) == inspect.signature(methods[name.removesuffix("_async")])


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (kvferry.Error, Exception),
        (kvferry.InvalidArgumentError, ValueError),
        (kvferry.OutOfRangeError, kvferry.InvalidArgumentError),
        (kvferry.OverlapError, kvferry.InvalidArgumentError),
        (kvferry.BufferTooSmallError, kvferry.InvalidArgumentError),
        (kvferry.NotFoundError, KeyError),
        (kvferry.NoSpaceError, kvferry.Error),
        (kvferry.LeasedError, kvferry.Error),
        (kvferry.DeadlineError, TimeoutError),
        (kvferry.CancelledError, kvferry.Error),
        (kvferry.UnreachableError, ConnectionError),
        (kvferry.ProtocolError, kvferry.Error),
        (kvferry.AddressInUseError, OSError),
        (kvferry.ClosedError, kvferry.Error),
    ],
)
def test_an_exception_has_its_base_and_crosses_processes(error, base):
    original = error("what happened")
    original.results = [1, None]
    copy = pickle.loads(pickle.dumps(original))
    assert isinstance(copy, base)
    assert isinstance(copy, kvferry.Error)
    assert (type(copy), str(copy), copy.results) == (error, "what happened", [1, None])
    assert error.__module__ == "kvferry"


def test_a_put_serves_the_good_keys_and_reports_each():
    with kvferry.Store(lend=MIB) as store:
        with pytest.raises(kvferry.NoSpaceError) as caught:
            store.put_batch(["a", "huge", "", "b"], [b"1", bytes(2 * MIB), b"2", b"3"])
        kinds = [result and type(result) for result in caught.value.results]
        assert kinds == [None, kvferry.NoSpaceError, kvferry.InvalidArgumentError, None]
        assert store.get_batch(["a", "huge", "b"]) == [b"1", None, b"3"]


def test_a_get_serves_the_good_keys_and_reports_each(embedded):
    embedded.put_batch(["long", "short"], [b"too long", b"ok"])
    rooms = [bytearray(2) for _ in range(3)]
    with pytest.raises(kvferry.BufferTooSmallError, match="8 bytes") as caught:
        embedded.get_into_batch(["short", "gone", "long"], rooms)
    assert caught.value.results[:2] == [2, None]
    assert isinstance(caught.value.results[2], kvferry.BufferTooSmallError)
    assert rooms == [b"ok", bytes(2), bytes(2)]
    with pytest.raises(kvferry.InvalidArgumentError, match="empty") as caught:
        embedded.get_batch(["", "short", "gone"])
    assert caught.value.results[1:] == [b"ok", None]


def test_a_remove_serves_the_good_keys_and_reports_each(embedded):
    embedded.put_batch(["free", "leased"], [b"1", b"2"])
    embedded.exists("leased", lease=True)
    with pytest.raises(kvferry.LeasedError) as caught:
        embedded.remove_batch(["free", "gone", "leased"])
    assert caught.value.results[:2] == [True, False]
    assert embedded.exists_batch(["free", "leased"]) == [False, True]
