"""The gateway's end of one worker process, from its start to its death."""

import asyncio
import subprocess
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from itertools import count

import msgspec

from tokenport_adapters._common.child_process import describe_exit, frame, read_frame, spawn
from tokenport_adapters._common.grammar_matcher import VocabularyPieces
from tokenport_adapters.errors import (
    EngineError,
    EngineUnavailable,
    JobNotStarted,
    JobRefused,
    LoadError,
)
from tokenport_adapters.local.worker.ipc import (
    Answer,
    Cancel,
    ClearShared,
    Command,
    ControlCommand,
    Done,
    Loaded,
    Refused,
    Report,
    SequenceError,
)
from tokenport_adapters.local.worker.shared_fields import SharedFields
from tokenport_adapters.protocol import Codec, Job, Step

DIED = "its worker process died"
_decode = msgspec.msgpack.Decoder(Report | Answer).decode
# Sequences that wait for permits, and a beam search's calls, come one by one.
_SHARING_SECONDS = 2.0


class WorkerConnection:
    """A client of one worker process: it sends commands, and routes outputs to their sequences."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        step_timeout: float,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._keys = count()
        self._inboxes: dict[int, asyncio.Queue[Step | SequenceError | None]] = {}
        self._outbox: list[Command] = []
        self._shared = SharedFields()
        self._end_reason = ""
        self._reports = 0
        self._is_report_due = self._has_vocabulary = False
        self._answers: deque[asyncio.Future[Answer | None]] = deque()
        self._dispatcher = asyncio.create_task(self._dispatch_messages(step_timeout))

    @classmethod
    async def open(cls, step_timeout: float, variables: Mapping[str, str]) -> "WorkerConnection":
        process, connection = spawn("tokenport_adapters.local.worker", variables)
        return cls(process, *await asyncio.open_connection(sock=connection), step_timeout)

    @property
    def has_ended(self) -> bool:
        return bool(self._end_reason) or self._dispatcher.done()

    async def wait(self) -> None:
        """Wait until the worker dies, or is killed because it hangs."""
        await asyncio.wait([self._dispatcher])

    async def ask(self, command: ControlCommand) -> Done | Loaded:
        """Send a control command and wait for its reply. Raise `LoadError` if it fails."""
        answer: Answer | None = None
        if not self.has_ended:
            self._answers.append(asyncio.get_running_loop().create_future())
            self._post(command)
            answer = await asyncio.shield(self._answers[-1])
        if answer is None:
            raise LoadError(f"the worker {await self.close(DIED)} while it loaded")
        if isinstance(answer, Refused):
            raise LoadError(answer.message)
        return answer

    def send_vocabulary(self, codec: Codec) -> None:
        """Send the vocabulary that grammars need, unless the worker already has it."""
        if not self._has_vocabulary:
            self._has_vocabulary = True
            self._post(VocabularyPieces.of(codec))

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        if self.has_ended:
            raise JobNotStarted("its worker process is not running")
        key = next(self._keys)
        inbox = self._inboxes[key] = asyncio.Queue()
        if not self._shared:
            asyncio.get_running_loop().call_later(_SHARING_SECONDS, self._clear_shared)
        self._post(self._shared.pack(key, job))
        self._is_report_due = True
        try:
            while isinstance(item := await inbox.get(), Step):
                yield item
                if item.finish:
                    return
            if item is None:
                raise EngineUnavailable(self._end_reason)
            raise (JobRefused if item.refused else EngineError)(item.message)
        finally:
            if self._inboxes.pop(key, None):
                self._post(Cancel(key))

    async def close(self, reason: str) -> str:
        """Kill the process and fail its sequences. Return a description of how it exited."""
        self._end_sequences(reason)
        self._process.kill()
        self._writer.close()
        await asyncio.to_thread(self._process.wait)
        return describe_exit(self._process)

    async def _dispatch_messages(self, step_timeout: float) -> None:
        watchdog = asyncio.create_task(self._kill_if_stuck(step_timeout))
        try:
            while True:
                message = _decode(await read_frame(self._reader))
                if isinstance(message, list):
                    for key, item in message:
                        self._deliver(key, item)
                else:
                    self._answers.popleft().set_result(message)
                self._reports += 1
                self._is_report_due = bool(self._inboxes)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._end_sequences(DIED)
        finally:
            watchdog.cancel()
            while self._answers:
                self._answers.popleft().set_result(None)

    def _end_sequences(self, reason: str) -> None:
        self._end_reason = self._end_reason or reason
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        self._inboxes.clear()

    def _deliver(self, key: int, item: Step | SequenceError) -> None:
        if inbox := self._inboxes.get(key):
            inbox.put_nowait(item)
            if isinstance(item, SequenceError) or item.finish:
                del self._inboxes[key]

    def _clear_shared(self) -> None:
        self._shared.clear()
        self._post(ClearShared())

    def _post(self, command: Command) -> None:
        # Each turn of the event loop sends one frame, so a request's sequences arrive together.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(command)

    def _flush(self) -> None:
        commands, self._outbox = self._outbox, []
        if not self._writer.is_closing():
            self._writer.write(frame(commands))

    async def _kill_if_stuck(self, step_timeout: float) -> None:
        """Kill the worker if it has sequences and sends nothing for a whole `step_timeout`."""
        while True:
            reports, was_due = self._reports, self._is_report_due
            await asyncio.sleep(step_timeout)
            if was_due and self._reports == reports:
                self._process.kill()
