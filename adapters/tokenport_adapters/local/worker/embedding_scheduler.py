"""The worker's scheduler for an embedding model: each step embeds a batch of whole inputs."""

import logging
from bisect import insort
from collections.abc import Callable

from tokenport_adapters._common.pooling import embedded, pool
from tokenport_adapters.errors import EngineError
from tokenport_adapters.local.runner import Encoder
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.worker.ipc import Report, SequenceError
from tokenport_adapters.local.worker.out_of_memory import DOES_NOT_FIT, is_out_of_memory
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)


class EmbeddingScheduler:
    def __init__(self, encoder: Encoder, send: Callable[[Report], None]) -> None:
        self._encoder, self._send = encoder, send
        self._jobs: dict[int, Job] = {}
        self._order: list[tuple[int, int]] = []
        self._newly_queued: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, key: int, job: Job) -> None:
        self._jobs[key] = job
        self._newly_queued.append(key)
        insort(self._order, (job.priority, key))

    def cancel(self, key: int) -> None:
        if job := self._jobs.pop(key, None):
            self._order.remove((job.priority, key))

    def step(self) -> None:
        batch = self._take_batch()
        waiting = [(key, Step(queued=True)) for key in self._newly_queued if key in self._jobs]
        self._newly_queued.clear()
        self._send([*waiting, *((key, Step()) for key in batch)])
        if batch:
            self._send(self._embed(batch))

    def _take_batch(self) -> dict[int, Job]:
        """Dequeue as many jobs as fit the token budget once padded, and at least one."""
        batch: dict[int, Job] = {}
        capacity, longest = self._encoder.capacity, 0
        for _, key in self._order[: capacity.slots]:
            longest = max(longest, len(self._jobs[key].prompt))
            if batch and longest * (len(batch) + 1) > capacity.batch_tokens:
                break
            batch[key] = self._jobs.pop(key)
        del self._order[: len(batch)]
        return batch

    def _embed(self, batch: dict[int, Job]) -> Report:
        try:
            return self._pool(batch, self._encoder.encode([job.prompt for job in batch.values()]))
        except Exception as error:
            if not is_out_of_memory(error):
                log.exception("the forward pass failed")
                failure = SequenceError(f"the forward pass raised {type(error).__name__}")
                return [(key, failure) for key in batch]
        # This is outside the handler, whose traceback would keep the failed pass's memory.
        log.warning("out of memory with %d inputs in a step", len(batch))
        if len(batch) == 1:
            return [(key, DOES_NOT_FIT) for key in batch]
        jobs, half = list(batch.items()), len(batch) // 2
        return self._embed(dict(jobs[:half])) + self._embed(dict(jobs[half:]))

    def _pool(self, batch: dict[int, Job], outputs: list[Array]) -> Report:
        report: Report = []
        for (key, job), states in zip(batch.items(), outputs, strict=True):
            assert job.pooling
            try:
                report.append((key, embedded(pool(states[job.pooling.skip :], job.pooling.mode))))
            except EngineError as error:
                report.append((key, SequenceError(str(error))))
        return report
