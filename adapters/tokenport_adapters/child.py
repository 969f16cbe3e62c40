"""Child processes that speak length-prefixed MessagePack over a socket pair."""

import asyncio
import os
import socket
import struct
import subprocess
import sys
from signal import Signals
from typing import Any, BinaryIO

import msgspec

_LENGTH = struct.Struct("!I")
_encode = msgspec.msgpack.Encoder().encode


def spawn(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs a module that calls `Channel.to_parent()`, and returns the parent's end."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            # -P keeps the working folder off the path, where it could shadow a library.
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # Ctrl-C is for the gateway, which then ends its children in order.
            start_new_session=True,
        )
    return process, ours


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    code = process.returncode
    if code < 0 and -code in set(Signals):
        return f"was ended by {Signals(-code).name}"
    return f"exited with status {code}"


def frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(length)


class Channel:
    """A blocking end of the socket pair."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader: BinaryIO = connection.makefile("rb")

    @classmethod
    def to_parent(cls) -> "Channel":
        descriptor = int(sys.argv[1])
        # A grandchild that held the socket open would hide this process's death.
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def send(self, message: object) -> None:
        self._connection.sendall(frame(message))

    def receive(self, kind: Any) -> Any:
        """The next message, as that type. Raises `ConnectionError` once the other end is gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return msgspec.msgpack.decode(self._read(length), type=kind)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise ConnectionError("the other process closed the channel")
        return data
