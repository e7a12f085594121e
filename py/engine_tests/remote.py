"""Calls the functions of a module in another interpreter. Run as a script, it is that interpreter."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection

from cpu_lab import OTHERS_PYTHON


class RemoteError(Exception):
    pass


class _Caller(contextlib.AbstractContextManager):
    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._connection.send((name, args, kwargs))
            value, failure = self._connection.recv()
            if failure:
                raise RemoteError(failure)
            return value

        return call


class Remote(_Caller):
    def __init__(self, module, env, python=OTHERS_PYTHON):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            words = [python, __file__, module, str(theirs.fileno())]
            self._process = subprocess.Popen(words, env=env, pass_fds=[theirs.fileno()])

    def fork(self):
        """A copy of that interpreter, which need not import everything again."""
        self._connection.send(None)
        return _Fork(self._connection, self._process.pid)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._connection.close()


class _Fork(_Caller):
    def __init__(self, parent, parent_id):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            reduction.send_handle(parent, theirs.fileno(), parent_id)
        self._id = self._connection.recv()

    def __exit__(self, *_):
        if not self._connection.closed:
            os.killpg(self._id, signal.SIGKILL)
            self._connection.close()


def fork(parent):
    """Returns the connection that each of the two processes serves."""
    connection = Connection(reduction.recv_handle(parent))
    if os.fork():
        connection.close()
        return parent
    # A group of its own, so that its children end with it.
    os.setsid()
    parent.close()
    connection.send(os.getpid())
    return connection


def serve(module, connection):
    while True:
        if (call := connection.recv()) is None:
            connection = fork(connection)
            continue
        name, args, kwargs = call
        try:
            connection.send((getattr(module, name)(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2])))
