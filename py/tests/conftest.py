import os
import socket

import pytest

import kvferry
from support import LOOPBACK, MIB, Processes

# A paused process still answers over RDMA, which these tests do not expect. `rdma/` has tests of its own.
os.environ["KVFERRY_TRANSPORT"] = "tcp"


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture
def master(processes):
    return processes.master()


@pytest.fixture
def node(processes, master):
    return processes.node(master.address)


@pytest.fixture
def store(master, node):
    """A client whose master and node are processes of their own."""
    with kvferry.Store(master.address) as store:
        yield store


@pytest.fixture
def embedded():
    """A whole store in this process. Its bytes still go through sockets."""
    with kvferry.Store() as store:
        yield store


@pytest.fixture
def target(processes):
    return processes.target(8 * MIB)


@pytest.fixture
def engine():
    with kvferry.Engine(LOOPBACK) as engine:
        yield engine


@pytest.fixture
def refusing():
    """An address that refuses connections. Its port is held, so that nobody else's server can be there."""
    with socket.socket() as holder:
        holder.bind((LOOPBACK, 0))
        yield f"{LOOPBACK}:{holder.getsockname()[1]}"


@pytest.fixture
def taken():
    """An address that accepts connections and never answers."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        yield f"{LOOPBACK}:{listener.getsockname()[1]}"
