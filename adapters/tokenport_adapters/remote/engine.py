"""The base class of remote engines: health checks, attaching, and the generation loop."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Hashable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import cached_property
from hashlib import blake2b

from tokenport_adapters._common.grammar_matcher import (
    GrammarMatcher,
    GrammarVocabulary,
    VocabularyPieces,
)
from tokenport_adapters.errors import EngineError, EngineUnavailable, LoadError
from tokenport_adapters.protocol import Codec, EngineInfo, Job, Status, Step
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote.batch_isolation import BatchIsolator
from tokenport_adapters.remote.health import EjectionPolicy
from tokenport_adapters.remote.http import StatusError
from tokenport_adapters.remote.job_tracker import JobTracker
from tokenport_adapters.remote.timeouts import StallTolerantTimeout

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_MIN_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 10.0
_ATTACH_SECONDS = 600.0
_WAIT_AT_START_SECONDS = 15.0
_WAIT_AFTER_MISMATCH_SECONDS = 10.0
_ATTACHING = Status("loading", "it is being attached")
_CHANGED = Status("loading", "its model has changed, and is being checked")


class UpdateUnderWay(LoadError):
    """Someone else is loading weights into the server, which will soon serve again."""


class RemoteEngine(ABC):
    """An engine on a server, which it attaches to when healthy and whose replies it checks."""

    local = False
    codec: Codec
    isolator: BatchIsolator | None = None
    """The queue that keeps jobs of different kinds out of one batch, if the server needs that."""

    def __init__(self, spec: ReplicaSpec, capabilities: frozenset[str]) -> None:
        self.spec, self.capabilities = spec, capabilities
        self.status = Status("down", "it has not been reached yet")
        self.info: EngineInfo | None = None
        self._identity: object = None
        self._health_task: asyncio.Task[None] | None = None
        self._checked, self._check_now = asyncio.Event(), asyncio.Event()
        self._checking = asyncio.Lock()
        self._ejection, self._attach_failed = EjectionPolicy(), False

    @abstractmethod
    async def identify(self) -> object:
        """Run a cheap health check, and return a value that changes with the server's model."""

    @abstractmethod
    async def attach(self) -> EngineInfo:
        """Probe what the server can do. Raise `LoadError` if it does not match the model."""

    @abstractmethod
    def sample(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield some or all of the tokens after `job.output`. Calls repeat until the job ends."""

    @abstractmethod
    def score(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield the prompt logprobs and next-token alternatives that `job.scoring` asks for."""

    async def embed(self, job: Job) -> Step:
        raise EngineError("it cannot embed")

    def out_of_range(self, job: Job) -> dict[str, str]:
        """Return the reason for each field of the job whose value the server cannot take."""
        return {}

    def batch_kind(self, job: Job) -> Hashable:
        """Return the job's kind for the `isolator`. Only jobs of one kind share a batch."""
        return None

    async def grammar_matcher(self, job: Job) -> GrammarMatcher:
        return await asyncio.to_thread(lambda: GrammarMatcher(self._grammar_vocabulary, job))

    @cached_property
    def _grammar_vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(VocabularyPieces.of(self.codec))

    def assumed_context_length(self) -> int:
        """Return the model's context length, for a server that does not report its own."""
        if length := self.spec.context_length or self.codec.context_length:
            return length
        raise LoadError("it does not tell its context length; set the model's context_length")

    async def start(self, codec: Codec | None) -> None:
        assert codec
        self.codec = codec
        if not self.info:
            self.status = _ATTACHING
        self._health_task = asyncio.create_task(self._run_health_checks())
        # A server that is up should serve the very first request; one that is not can come later.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._checked.wait(), _WAIT_AT_START_SECONDS)

    async def close(self) -> None:
        if self._health_task:
            self._health_task.cancel()
            await asyncio.wait([self._health_task])

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        assert self.info
        tracker, ejection = JobTracker(job, self.info.vocab_size), self._ejection
        group = self.isolator.join(self.batch_kind(job)) if self.isolator else None
        try:
            if group and not group.is_isolated:
                yield Step(queued=True)
                await group.admitted.wait()
            yield Step()
            if group and not group.is_isolated:
                await self._wait_for_aborts()
                group.is_isolated = True
            if job.pooling:
                step = await self.embed(job)
                ejection.has_progress = True
                yield step
                return
            if tracker.needs_scoring:
                async with aclosing(self.score(job)) as steps:
                    async for step in steps:
                        ejection.has_progress = True
                        yield tracker.check_scores(step)
            while rest := tracker.remaining():
                async with aclosing(self.sample(rest)) as steps:
                    async for step in steps:
                        ejection.has_progress = True
                        yield (checked := tracker.check_tokens(step))
                        if checked.finish:
                            return
            yield Step(finish="length")
        except EngineError as error:
            ejection.record_failed_job(error)
            self._check_now.set()
            raise
        finally:
            if self.isolator and group:
                self.isolator.leave(group)

    async def _wait_for_aborts(self) -> None:
        """Generate one token, since a cancelled sequence may stay in the batch for one step."""
        async for _ in self.sample(Job([0], 1, at_once=True)):
            pass

    def notice_change(self, info: EngineInfo) -> None:
        """Attach again, since a job has found the server to differ from `info`."""
        if self.info is info and self.status.state == "ready":
            self.status = _CHANGED
            self._check_now.set()

    async def _run_health_checks(self) -> None:
        while True:
            self._check_now.clear()
            pause = await self.run_health_check()
            self._checked.set()
            await asyncio.sleep(_MIN_POLL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._check_now.wait(), pause)

    async def run_health_check(self) -> float:
        """Check the server after any check under way, and return the seconds until the next."""
        async with self._checking:
            return await self._check_and_record()

    async def _check_and_record(self) -> float:
        self._ejection.begin_check()
        try:
            await self.check()
        except UpdateUnderWay as error:
            self.status = Status("loading", str(error))
            return _MIN_POLL_SECONDS
        except Exception as error:
            is_mismatch = isinstance(error, LoadError)
            is_serving = self.status.state == "ready" and not is_mismatch
            if is_serving and not self._ejection.ejects_after(error):
                return 0 if self._ejection.failed_checks == 1 else _POLL_SECONDS
            self._set_down(error)
            if is_mismatch and self._attach_failed:
                return _WAIT_AFTER_MISMATCH_SECONDS
        else:
            self._ejection.record_passed_check()
        return _POLL_SECONDS

    async def check(self) -> None:
        """Check the server's health, and attach if it is new or changed. Raise on failure."""
        failed_before, self._attach_failed = self._attach_failed, False
        identity = await self._identify_in_time()
        if self.status.state == "ready" and identity == self._identity:
            return
        # Requests wait for a remote engine that is loading, so one that never fits stays down.
        if not failed_before:
            self.status = _CHANGED if self.status.state == "ready" else _ATTACHING
        self._attach_failed = True
        info = await asyncio.wait_for(self.attach(), _ATTACH_SECONDS)
        if info.context_length < (wanted := self.spec.context_length or 0):
            raise LoadError(
                f"its context holds {info.context_length} tokens, but context_length is {wanted}"
            )
        # Identify it again, since attaching may be what loaded the model.
        self._identity = identity or await self._identify_in_time()
        self.info, self.status, self._attach_failed = info, Status("ready"), False
        log.info("%s: attached, with a context of %d tokens", self.spec.name, info.context_length)

    async def _identify_in_time(self) -> object:
        async with StallTolerantTimeout(_HEALTH_SECONDS):
            return await self.identify()

    @asynccontextmanager
    async def updating_weights(self) -> AsyncIterator[None]:
        """Suspend the health checks while the server loads other weights."""
        async with self._checking:
            self.status = Status("loading")
            try:
                yield
            except BaseException as error:
                self.status = Status("down", "its weights could not be updated")
                if isinstance(error, TimeoutError):
                    raise EngineUnavailable("it does not answer") from error
                raise
            finally:
                self._check_now.set()

    def _set_down(self, error: Exception) -> None:
        if isinstance(error, EngineError | LoadError):
            reason = str(error)
        else:
            reason = "it does not answer" if isinstance(error, TimeoutError) else "attaching failed"
        if self.status != (down := Status("down", reason)):
            cause = error.__cause__ or error
            detail = "" if str(cause) == reason else f" ({type(cause).__name__}: {cause})"
            advice = "" if self.local else _advice(error)
            log.warning("%s is down: %s%s%s", self.spec.name, reason, detail, advice)
        self.status = down


def _advice(error: Exception) -> str:
    """Return what the operator should check after a failed health check, as a log line's end."""
    if isinstance(error, StatusError) and error.status == 404:
        return ". Its url must be the server's base, with no route, and its engine the right one"
    if isinstance(error, EngineUnavailable):
        more = ", and HTTP_PROXY, HTTPS_PROXY and NO_PROXY" if "proxy" in str(error) else ""
        return f". Check its server and its url{more}; it joins once that answers"
    return ""


def call_seed(job: Job) -> int:
    """Return the seed for the job's next call to a server.

    It is below 2^31, which every server takes, and differs for each call that continues the job.
    """
    digest = blake2b(f"{job.seed}:{len(job.output)}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
