"""Scores passages: the logprob of each token, given those before it."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from tokenport.generation.merge import in_order
from tokenport.routing.failover import Run
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Alternatives, Job, Logprob


@dataclass(frozen=True, slots=True)
class Scores:
    entries: list[Logprob | None]
    """One for each token; None before the first that was scored."""
    next: Alternatives | None
    replica: str

    def mask(self, wanted: list[int]) -> list[int]:
        pairs = zip(wanted, self.entries, strict=True)
        return [int(bool(on) and entry is not None) for on, entry in pairs]

    def summary(self, mask: list[int]) -> tuple[float, bool]:
        """The sum of the masked logprobs, and whether each was its position's likeliest token."""
        counted = [entry for on, entry in zip(mask, self.entries, strict=True) if on and entry]
        return math.fsum(each.value for each in counted), all(each.rank == 1 for each in counted)


async def score(jobs: list[Job], lease: Lease) -> list[Scores]:
    return await in_order([_score_one(job, lease) for job in jobs])


async def _score_one(job: Job, lease: Lease) -> AsyncGenerator[Scores, None]:
    assert job.scoring
    entries: list[Logprob | None] = [None] * (
        job.scoring.start + job.prompt_tokens - len(job.prompt)
    )
    run, likeliest = Run(lease, job), None
    async with aclosing(run.steps()) as steps:
        async for step in steps:
            entries += step.scores
            likeliest = step.next or likeliest
    yield Scores(entries, likeliest, run.finish())
