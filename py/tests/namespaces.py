"""Hosts for tests: network namespaces of their own, which are joined to each other and to nothing else."""

import contextlib
import os
import shutil
import uuid
from dataclasses import dataclass

import pytest

from support import run


@dataclass
class Host:
    namespace: str
    ip: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace]

    def at(self, port):
        return f"[{self.ip}]:{port}" if ":" in self.ip else f"{self.ip}:{port}"

    @contextlib.contextmanager
    def deaf_to(self, other):
        """Whatever the other sends here goes unanswered."""
        ip(f"-n {self.namespace} route add blackhole {other.ip}")
        try:
            yield
        finally:
            ip(f"-n {self.namespace} route delete blackhole {other.ip}")


def ip(line):
    result = run("ip", *line.split())
    if result.returncode != 0:
        pytest.skip(f"this machine cannot make network namespaces: ip {line}: {result.stderr.strip()}")


@contextlib.contextmanager
def unwired(ips):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    if not shutil.which("ip"):
        pytest.skip("network namespaces need `ip`, from iproute2")
    hosts = [Host(f"kvferry-test-{uuid.uuid4().hex[:8]}", address) for address in ips]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            ip(f"netns add {host.namespace}")
            cleanup.callback(run, "ip", "netns", "delete", host.namespace)
        yield hosts


def bring_up(host):
    address = f"{host.ip}/64 nodad" if ":" in host.ip else f"{host.ip}/24"
    ip(f"-n {host.namespace} address add {address} dev wire")
    ip(f"-n {host.namespace} link set wire up")
    ip(f"-n {host.namespace} link set lo up")
    if ":" in host.ip:
        ip(f"-n {host.namespace} address delete 127.0.0.1/8 dev lo")


@contextlib.contextmanager
def pair(subnet="192.0.2."):
    """Two hosts on one cable. With an IPv6 subnet they have no IPv4 address at all."""
    with unwired([f"{subnet}1", f"{subnet}2"]) as (first, second):
        ip(f"-n {first.namespace} link add wire type veth peer name wire netns {second.namespace}")
        bring_up(first)
        bring_up(second)
        yield first, second


@contextlib.contextmanager
def lan(count):
    """Hosts on one switch."""
    with unwired(f"192.0.2.{number}" for number in range(count + 1)) as (switch, *hosts):
        ip(f"-n {switch.namespace} link add name switch up type bridge")
        for number, host in enumerate(hosts):
            cable = f"name port{number} up master switch type veth peer name wire netns {host.namespace}"
            ip(f"-n {switch.namespace} link add {cable}")
            bring_up(host)
        yield hosts
