"""Calls the functions of a module in another interpreter. Run as a script, it is that interpreter."""

import contextlib
import importlib
import multiprocessing
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

from cpu_lab import OTHERS_PYTHON


class RemoteError(Exception):
    pass


class Remote(contextlib.AbstractContextManager):
    def __init__(self, module, env, python=OTHERS_PYTHON):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            words = [python, __file__, module, str(theirs.fileno())]
            self._process = subprocess.Popen(words, env=env, pass_fds=[theirs.fileno()])

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._connection.send((name, args, kwargs))
            value, failure = self._connection.recv()
            if failure:
                raise RemoteError(failure)
            return value

        return call

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._connection.close()


def serve(module, connection):
    while True:
        name, args, kwargs = connection.recv()
        try:
            connection.send((getattr(module, name)(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2])))
