import os

import pytest

from guests import Lab


@pytest.fixture(scope="session")
def running_lab():
    if os.environ.get("KVFERRY_TEST_LAB") != "1":
        pytest.skip("it needs the Soft-RoCE lab: run `make test-rdma`")
    with Lab() as lab:
        yield lab


@pytest.fixture
def hosts(running_lab):
    """The two guests, with whole cables and no processes."""
    yield running_lab.guests
    for guest in running_lab.guests:
        guest.reset()
