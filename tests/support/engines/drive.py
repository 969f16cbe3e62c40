"""A driver that runs jobs through the local scheduler in the test's own process."""

from collections import defaultdict
from dataclasses import dataclass, field

from tokenport_adapters.local.worker.ipc import SequenceError
from tokenport_adapters.local.worker.scheduler import Scheduler
from tokenport_adapters.local.worker.sequence import SamplingResources


@dataclass
class JobOutput:
    """All that the scheduler has reported of one job."""

    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    next: list | None = None
    finish: str | None = None
    failure: SequenceError | None = None
    cached: int = 0
    waits: int = 0
    drafted: int = 0
    accepted: int = 0
    tensors: list = field(default_factory=list)


class Driver:
    """A stand-in for the worker: it submits jobs, steps the scheduler and collects the outputs."""

    def __init__(self, runner, speculator=None):
        self.scheduler = Scheduler(runner, self._receive, SamplingResources(), speculator)
        self.outcomes = defaultdict(JobOutput)
        self.finished = []
        self._count = 0

    def submit(self, job):
        self._count += 1
        self.scheduler.submit(self._count, job)
        return self._count

    def drain(self):
        self.scheduler.step()
        for _ in range(100_000):
            if not self.scheduler.busy:
                return
            self.scheduler.step()
        raise AssertionError("the scheduler makes no progress")

    def run(self, jobs):
        keys = [self.submit(job) for job in jobs]
        self.drain()
        return [self.outcomes[key] for key in keys]

    def _receive(self, report):
        for key, step in report:
            outcome = self.outcomes[key]
            if isinstance(step, SequenceError):
                outcome.failure = step
                continue
            outcome.ids += step.ids
            outcome.logprobs += [entry.value for entry in step.logprobs]
            outcome.scores += [entry.value for entry in step.scores]
            outcome.next, outcome.finish = step.next or outcome.next, step.finish
            outcome.cached += step.cached or 0
            outcome.waits += step.queued
            outcome.drafted += step.drafted
            outcome.accepted += step.accepted
            outcome.tensors += step.tensors
            if step.finish:
                self.finished.append(key)
