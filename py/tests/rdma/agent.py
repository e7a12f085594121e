"""Runs in a guest, and serves `guests`. Python starts slowly there, so each interpreter is a fork of this one."""

import contextlib
import glob
import importlib
import os
import pickle
import signal
import subprocess
import tempfile
import traceback
from multiprocessing import Pipe
from pathlib import Path

import inside

# Each child has it loaded then, at the cost of one import.
importlib.import_module("mooncake.store")
importlib.import_module("mooncake.engine")


def interpret(pipe):
    scope = dict(vars(inside))
    while True:
        source, names = pipe.recv()
        scope.update(names)
        try:
            code = compile(source, "<test>", "eval")
        except SyntaxError:
            code = compile(source, "<test>", "exec")
        try:
            pipe.send((eval(code, scope), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, error))


class Agent:
    def __init__(self):
        self.pipes, self.logs = {}, {}

    def fork(self, settings):
        (ours, theirs), log = Pipe(), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        if (pid := os.fork()) == 0:
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                os.environ.update(settings)
                interpret(theirs)
            finally:
                os._exit(1)
        theirs.close()
        self.pipes[pid], self.logs[pid] = ours, log
        return pid

    def send(self, pid, source, names):
        self.pipes[pid].send((source, names))

    def receive(self, pid):
        assert self.pipes[pid].poll(90), "the interpreter does not answer"
        value, error = self.pipes[pid].recv()
        if error is not None:
            raise error
        return value

    def signal(self, pid, number):
        os.kill(pid, number)
        if number != signal.SIGCONT:
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def log(self, pid):
        return os.pread(self.logs[pid].fileno(), 1 << 20, 0).decode(errors="replace")

    def shell(self, line):
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout

    def packets(self):
        def count(device):
            folder = Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters")
            return sum(int((folder / name).read_text()) for name in ("sent_pkts", "rcvd_pkts"))

        return [count("rxe0"), count("rxe1")]

    def reset(self):
        for pid in self.pipes:
            os.kill(pid, signal.SIGKILL)
        self.shell("for n in 0 1; do tc qdisc del dev eth$n root; ip link set eth$n up; done; true")
        logs = "".join(f"[{pid}]\n{self.log(pid)}" for pid in self.pipes)
        for pid in list(self.pipes):
            os.waitpid(pid, 0)
            self.pipes.pop(pid).close()
            self.logs.pop(pid).close()
        return logs


def main():
    os.environ.pop("KVFERRY_TRANSPORT", None)
    descriptor, agent = os.open(glob.glob("/dev/vport*")[0], os.O_RDWR), Agent()
    with open(descriptor, "rb") as requests, open(os.dup(descriptor), "wb") as answers:
        answer = "ready"
        with contextlib.suppress(EOFError):
            while True:
                pickle.dump(answer, answers)
                answers.flush()
                method, arguments = pickle.load(requests)
                try:
                    answer = getattr(agent, method)(*arguments), None
                except Exception as error:
                    answer = None, error


main()
