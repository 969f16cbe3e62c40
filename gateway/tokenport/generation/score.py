"""Scores passages: the logprob of each token, given those before it."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

from tokenport.generation.merge import in_order
from tokenport.routing.failover import Run
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Alternatives, Job, Logprob


@dataclass(frozen=True, slots=True)
class Scores:
    entries: list[Logprob | None]
    """One for each token; None before `start`."""
    start: int
    next: Alternatives | None
    replica: str

    def mask(self, wanted: list[int]) -> list[int]:
        assert len(wanted) == len(self.entries)
        return [0] * self.start + wanted[self.start :]

    def summary(self, mask: list[int]) -> tuple[float, bool]:
        """The sum of the masked logprobs, and whether each was its position's likeliest token."""
        counted = list(compress(self.entries, mask))
        ranks = map(attrgetter("rank"), counted)
        return math.fsum(map(attrgetter("value"), counted)), all(rank == 1 for rank in ranks)


async def score(jobs: list[Job], lease: Lease) -> list[Scores]:
    return await in_order([_score_one(job, lease) for job in jobs])


async def _score_one(job: Job, lease: Lease) -> AsyncGenerator[Scores, None]:
    assert job.scoring
    start = job.scoring.start + job.prompt_tokens - len(job.prompt)
    entries: list[Logprob | None] = [None] * start
    run, likeliest = Run(lease, job), None
    async with aclosing(run.steps()) as steps:
        async for step in steps:
            entries += step.scores
            likeliest = step.next or likeliest
    yield Scores(entries, start, likeliest, run.finish())
