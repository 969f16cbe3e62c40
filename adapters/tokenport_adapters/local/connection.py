"""The gateway's end of one worker process, from its start to its death."""

import asyncio
import subprocess
from collections.abc import AsyncGenerator
from itertools import count

import msgspec

from tokenport_adapters.child import describe_exit, frame, read_frame, spawn
from tokenport_adapters.errors import EngineError, EngineUnavailable, JobRefused, LoadError
from tokenport_adapters.guide import Pieces
from tokenport_adapters.local.messages import (
    Cancel,
    Command,
    Failure,
    Load,
    Loaded,
    LoadFailed,
    Report,
    Submit,
)
from tokenport_adapters.protocol import Codec, EngineInfo, Job, Step

_decode_report = msgspec.msgpack.Decoder(Report).decode


class WorkerConnection:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._keys = count()
        self._inboxes: dict[int, asyncio.Queue[Step | Failure | None]] = {}
        self._outbox: list[Command] = []
        self._ending = ""
        self._reports = 0
        self._owes_report = self._taught = False

    @classmethod
    async def open(cls) -> "WorkerConnection":
        process, connection = spawn("tokenport_adapters.local.worker")
        return cls(process, *await asyncio.open_connection(sock=connection))

    async def load(self, load: Load) -> EngineInfo:
        self._writer.write(frame(load))
        try:
            reply = msgspec.msgpack.decode(await read_frame(self._reader), type=Loaded | LoadFailed)
        except (asyncio.IncompleteReadError, ConnectionError):
            ending = await self.close("its worker process died")
            raise LoadError(f"the worker {ending} while it loaded") from None
        if isinstance(reply, LoadFailed):
            raise LoadError(reply.message)
        info: EngineInfo = reply.info
        return info

    def teach(self, codec: Codec) -> None:
        """Sends the vocabulary, once, for the sake of grammars."""
        if not self._taught:
            self._taught = True
            self._post(Pieces.of(codec))

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        key = next(self._keys)
        inbox = self._inboxes[key] = asyncio.Queue()
        self._post(Submit(key, job))
        self._owes_report = True
        try:
            while isinstance(item := await inbox.get(), Step):
                yield item
                if item.finish:
                    return
            if item is None:
                raise EngineUnavailable(self._ending)
            raise (JobRefused if item.refused else EngineError)(item.message)
        finally:
            if self._inboxes.pop(key, None):
                self._post(Cancel(key))

    async def relay(self, step_timeout: float) -> None:
        """Hands reports to their sequences. Returns when the worker dies or hangs."""
        watchdog = asyncio.create_task(self._kill_if_stuck(step_timeout))
        try:
            while True:
                for key, item in _decode_report(await read_frame(self._reader)):
                    self._deliver(key, item)
                self._reports += 1
                self._owes_report = bool(self._inboxes)
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        finally:
            watchdog.cancel()

    async def close(self, reason: str) -> str:
        """Ends the process and its sequences, and says how the process ended."""
        self._ending = reason
        self._process.kill()
        self._writer.close()
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        self._inboxes.clear()
        await asyncio.to_thread(self._process.wait)
        return describe_exit(self._process)

    def _deliver(self, key: int, item: Step | Failure) -> None:
        if inbox := self._inboxes.get(key):
            inbox.put_nowait(item)
            if isinstance(item, Failure) or item.finish:
                del self._inboxes[key]

    def _post(self, command: Command) -> None:
        # One frame for each turn of the loop, so that a request's sequences arrive together.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(command)

    def _flush(self) -> None:
        commands, self._outbox = self._outbox, []
        if not self._writer.is_closing():
            self._writer.write(frame(commands))

    async def _kill_if_stuck(self, step_timeout: float) -> None:
        while True:
            reports, owed = self._reports, self._owes_report
            await asyncio.sleep(step_timeout)
            if owed and self._reports == reports:
                self._process.kill()
