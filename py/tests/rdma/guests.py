"""The lab's two guests, driven from the host through their serial ports. `agent` is the other end."""

import contextlib
import os
import pickle
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import gpu

_HERE = Path(__file__).resolve().parent
_BOOT_SECONDS = 300


class Guest:
    def __init__(self, number, port):
        self.ips = [f"192.0.2.{number}", f"198.51.100.{number}"]
        self._stream = port.makefile("rwb")
        assert pickle.load(self._stream) == "ready"

    def ask(self, method, *arguments):
        pickle.dump((method, arguments), self._stream)
        self._stream.flush()
        value, error = pickle.load(self._stream)
        if error is not None:
            raise error
        return value

    def python(self, **settings):
        return Python(self, self.ask("fork", settings))

    def shell(self, line):
        return self.ask("shell", line)

    def cut(self, cable):
        self.shell(f"tc qdisc add dev eth{cable} root netem loss 100%")

    def mend(self, cable):
        self.shell(f"tc qdisc del dev eth{cable} root")

    def packets(self):
        """How many RDMA packets each device has sent and received."""
        return self.ask("packets")

    def tcp_segments_sent(self):
        names, counts = (line.split() for line in self.shell("grep ^Tcp: /proc/net/snmp").splitlines())
        return int(counts[names.index("OutSegs")])

    def queue_pairs(self):
        return self.shell("rdma resource show qp").count(" type RC ")

    def reset(self):
        # pytest shows it if the test has failed.
        print(f"--- guest {self.ips[0]}\n{self.ask('reset')}")


class Python:
    """An interpreter in a guest. Calling it runs source there, and returns the value or raises."""

    def __init__(self, guest, pid):
        self._guest, self._pid = guest, pid

    def __call__(self, source, **names):
        self.send(source, **names)
        return self.receive()

    def send(self, source, **names):
        self._guest.ask("send", self._pid, textwrap.dedent(source), names)

    def receive(self):
        return self._guest.ask("receive", self._pid)

    def signal(self, number):
        self._guest.ask("signal", self._pid, number)

    @property
    def log(self):
        return self._guest.ask("log", self._pid)


class Lab(contextlib.ExitStack):
    def __enter__(self):
        # A guest cannot write the stand-in's cache.
        gpu.library_path()
        with contextlib.ExitStack() as stack:
            out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            agent = shlex.join(["env", f"PYTHONPATH={_HERE.parent}", sys.executable, str(_HERE / "agent.py")])
            words = [_HERE.parents[2] / "tools/rdma-lab/lab", "pair", agent, agent]
            settings = os.environ | {"OUT": str(out), "LIMIT": "3000"}
            lab = subprocess.Popen(words, env=settings, start_new_session=True)
            stack.callback(_stop, lab)
            ports = [stack.enter_context(_connect(out / f"{number}/port", lab)) for number in (1, 2)]
            self.guests = [Guest(number, port) for number, port in enumerate(ports, 1)]
            self.push(stack.pop_all())
        return self

    def is_jammed(self):
        """Whether a cable carries not even a ping."""
        near, far = self.guests
        ping = "for _ in 1 2 3; do /run/busybox ping -c 1 -W 2 {} >&2 && echo answered && break; done; true"
        return not all(near.shell(ping.format(ip)) for ip in far.ips)


def _connect(path, lab):
    while not path.exists():
        assert lab.poll() is None, "the lab did not start"
        time.sleep(0.1)
    port = socket.socket(socket.AF_UNIX)
    port.settimeout(_BOOT_SECONDS)
    port.connect(str(path))
    return port


def _stop(lab):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(lab.pid, signal.SIGKILL)
    lab.wait()
