"""`python confine.py RESTRICTION COMMAND...` becomes the command, confined as a container would have it."""

import ctypes
import errno
import os
import resource
import struct
import sys

# The same on every architecture: io_uring_setup, _enter and _register.
IO_URING = 425, 427
NUMBERS = {"x86_64": (310, 319, 275, 278, 293), "aarch64": (270, 279, 76, 75, 59)}
PROCESS_VM_READV, MEMFD_CREATE, SPLICE, VMSPLICE, PIPE2 = NUMBERS[os.uname().machine]
LOAD_WORD, JUMP_IF_ABOVE, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x25, 0x35, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2


def prctl(*arguments):
    padded = [ctypes.c_ulong(argument) for argument in (*arguments, 0, 0, 0)[:5]]
    if ctypes.CDLL(None, use_errno=True).prctl(*padded) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")


def deny(first_call, last_call):
    program = [
        (LOAD_WORD, 0, 0, 0),
        (JUMP_IF_AT_LEAST, 0, 2, first_call),
        (JUMP_IF_ABOVE, 1, 0, last_call),
        (RETURN, 0, 0, FAIL | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(header))


def limit_lockable_memory():
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    limit = 64 << 10 if hard == resource.RLIM_INFINITY else min(64 << 10, hard)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))


RESTRICTIONS = {
    "seccomp": lambda: deny(*IO_URING),
    "process_vm_readv": lambda: deny(PROCESS_VM_READV, PROCESS_VM_READV),
    "memfd_create": lambda: deny(MEMFD_CREATE, MEMFD_CREATE),
    "pipe2": lambda: deny(PIPE2, PIPE2),
    "splice": lambda: deny(SPLICE, SPLICE),
    "vmsplice": lambda: deny(VMSPLICE, VMSPLICE),
    "memlock": limit_lockable_memory,
}


def confined(restriction):
    return [sys.executable, __file__, restriction]


if __name__ == "__main__":
    RESTRICTIONS[sys.argv[1]]()
    os.execv(sys.argv[2], sys.argv[2:])
