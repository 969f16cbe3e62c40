"""Child processes that speak length-prefixed MessagePack over a socket pair."""

import asyncio
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from signal import Signals
from typing import Any, BinaryIO

import msgspec

_START_SECONDS = 120
_LENGTH = struct.Struct("!I")
_encode = msgspec.msgpack.Encoder().encode


def spawn(
    module: str, variables: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a module that calls `Channel.to_parent()`. Return its process and our socket."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            # -P keeps the working folder off the path, where it could shadow a library.
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(variables or {})},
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
    """Return the message as MessagePack, after its length."""
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(length)


class Channel:
    """One end of the socket pair between a parent and its child, with blocking calls."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader: BinaryIO = connection.makefile("rb")

    @classmethod
    def to_parent(cls) -> "Channel":
        """Return the child's end, in a process that `spawn` started."""
        descriptor = int(sys.argv[1])
        # A grandchild that held the socket open would hide this process's death.
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def send(self, message: object) -> None:
        self._connection.sendall(frame(message))

    def receive(self, kind: Any) -> Any:
        """Return the next message as `kind`. Raise `ConnectionError` if the other end is gone."""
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


class HelperProcess:
    """A child process that serves one request at a time, and is restarted if it dies or hangs.

    Its module must send None once it is ready.
    """

    def __init__(self, module: str, seconds: float | None) -> None:
        self._module, self._seconds = module, seconds
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._lock = threading.Lock()

    def ask(self, message: object, kind: Any) -> Any:
        """Send a message and block for the reply. Raise `OSError` if the child dies or hangs."""
        with self._lock:
            try:
                channel = self._channel()
                channel.send(message)
                return channel.receive(kind)
            except OSError:
                self.close()
                raise

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            if child[0].poll() is None:
                # The whole group, since a fork of the child would keep its socket open.
                with suppress(ProcessLookupError):
                    os.killpg(child[0].pid, Signals.SIGKILL)
            child[0].wait()
            child[1].close()

    def _channel(self) -> Channel:
        if self._child and self._child[0].poll() is None:
            return self._child[1]
        self.close()
        process, connection = spawn(self._module)
        self._child = process, (channel := Channel(connection))
        connection.settimeout(_START_SECONDS)
        channel.receive(None)
        connection.settimeout(self._seconds)
        return channel
