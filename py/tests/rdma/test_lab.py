"""The lab tells a fault of its own from one of ours."""


def test_a_cable_that_carries_nothing_counts_as_jammed(hosts, running_lab):
    assert not running_lab.is_jammed()
    hosts[1].cut(1)
    assert running_lab.is_jammed()
