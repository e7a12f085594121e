"""The names that an interpreter in a guest starts with."""

import mmap
import os  # noqa: F401
import random
import time
import zlib

import kvferry
from support import KIB, LOOPBACK, MIB, address_of  # noqa: F401

_PERIOD = 65_521


def pattern(size, seed):
    """Its period is a prime, so a piece in the wrong place shows. Emulated CPUs make real noise too slowly."""
    return (random.Random(seed).randbytes(_PERIOD) * (size // _PERIOD + 1))[:size]


def memory(size, seed=None):
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if seed is not None:
        pages[:] = pattern(size, seed)
    return memoryview(pages)


def checksum(data):
    return zlib.crc32(data)


def pieces(view, size):
    return [view[at : at + size] for at in range(0, len(view), size)]


def timed(call, *arguments, **options):
    """Gives the seconds that it took, and its result or kvferry's exception."""
    started = time.monotonic()
    try:
        outcome = call(*arguments, **options)
    except kvferry.Error as error:
        outcome = error
    return time.monotonic() - started, outcome
