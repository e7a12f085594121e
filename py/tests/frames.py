"""Real frames for tests to damage, recorded so that no test needs its own encoder."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import kvferry
from support import LOOPBACK, PATIENCE, connect

PREFIX = struct.Struct("<4sIQ")
MAGIC = b"KVF1"


def receive(connection):
    """One whole frame."""
    with connection.makefile("rb", buffering=0) as stream:
        prefix = _exactly(stream, PREFIX.size)
        _, header_bytes, payload_bytes = PREFIX.unpack(prefix)
        return prefix + _exactly(stream, header_bytes + payload_bytes)


def _exactly(stream, size):
    data = b""
    while len(data) < size:
        more = stream.read(size - len(data))
        assert more, "the connection ended in a frame"
        data += more
    return data


def record_write(peer, data, remote):
    """The hello and the request that an engine sends for this write. The peer never sees the request."""
    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        ThreadPoolExecutor(1) as pool,
        kvferry.Engine(LOOPBACK) as engine,
    ):
        listener.settimeout(PATIENCE)
        pool.submit(engine.write, f"{LOOPBACK}:{listener.getsockname()[1]}", data, remote)
        with listener.accept()[0] as near, connect(peer) as far:
            near.settimeout(PATIENCE)
            hello = receive(near)
            far.sendall(hello)
            near.sendall(receive(far))
            return hello, receive(near)


def with_type(frame, number):
    """The frame with another type of message, which is the first field of its header's root table."""
    root = PREFIX.size + struct.unpack_from("<I", frame, PREFIX.size)[0]
    fields = root - struct.unpack_from("<i", frame, root)[0]
    at = root + struct.unpack_from("<H", frame, fields + 4)[0]
    return frame[:at] + bytes([number]) + frame[at + 1 :]


def greeted(address, hello):
    connection = connect(address)
    connection.sendall(hello)
    receive(connection)
    return connection


def answer_to(connection, data):
    """Sends the data as the last on this connection, and returns all that comes back."""
    with connection, connection.makefile("rb") as stream:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return stream.read()
