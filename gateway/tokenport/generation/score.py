"""Scores inputs: the logprob of each token, given those before it."""

import math
from contextlib import aclosing
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

from tokenport.generation.merge import gather_or_cancel
from tokenport.generation.tensors import Tensor, TensorJoiner
from tokenport.models.model import Model
from tokenport.routing.failover import SequenceRun
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Alternatives, Job, Logprob


@dataclass(frozen=True, slots=True)
class Scores:
    """The prompt logprobs of one input."""

    entries: list[Logprob | None]
    """An entry for each token, which is None before `start`."""
    start: int
    next: Alternatives | None
    replica: str
    tensors: dict[str, Tensor]

    def mask(self, wanted: list[int]) -> list[int]:
        assert len(wanted) == len(self.entries)
        return [0] * self.start + wanted[self.start :]

    def summary(self, mask: list[int]) -> tuple[float, bool]:
        """Return the masked logprobs' sum, and whether each token was the likeliest there."""
        counted = list(compress(self.entries, mask))
        ranks = map(attrgetter("rank"), counted)
        return math.fsum(map(attrgetter("value"), counted)), all(rank == 1 for rank in ranks)


async def score(model: Model, jobs: list[Job], lease: Lease) -> list[Scores]:
    return await gather_or_cancel([_score_one(model, job, lease) for job in jobs])


async def _score_one(model: Model, job: Job, lease: Lease) -> Scores:
    assert job.scoring
    start = job.scoring.start + job.prompt_tokens - len(job.prompt)
    entries: list[Logprob | None] = [None] * start
    run, likeliest, tensors = SequenceRun(lease, job), None, TensorJoiner(model, job)
    async with aclosing(run.steps()) as steps:
        async for step in steps:
            entries += step.scores
            likeliest = step.next or likeliest
            tensors.add(step.tensors)
    return Scores(entries, start, likeliest, run.finish(), await tensors.join())
