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
def hosts(running_lab, request):
    """The two guests, with whole cables and no processes."""
    failed_before = request.session.testsfailed
    yield running_lab.guests
    for guest in running_lab.guests:
        guest.reset()
    if request.session.testsfailed > failed_before and running_lab.is_jammed():
        # A new start must not wipe out what failed before the jam.
        status = pytest.ExitCode.TESTS_FAILED if failed_before else os.EX_TEMPFAIL
        pytest.exit("an emulated card has jammed, so the lab needs a new start", status)


@pytest.fixture
def decoy(hosts):
    """GID 2 of each guest's rxe0: a pair in one subnet, between which nothing passes."""
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip address add 203.0.113.{number}/24 dev eth0")
        host.shell(f"ip neighbour replace 203.0.113.{3 - number} lladdr 02:00:00:00:00:99 dev eth0")
    yield
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip address del 203.0.113.{number}/24 dev eth0")
