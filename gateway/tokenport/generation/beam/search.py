"""Runs one prompt's beam search: gets each beam's next logprobs, steps, and repeats."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from itertools import count
from time import monotonic

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.generation.beam.next_token_logprobs import MissingLogprobs, NextTokenLogprobs
from tokenport.generation.beam.step import Beam, BeamStepper, Ids
from tokenport.generation.beam.strategy import BeamSearchParams
from tokenport.generation.merge import gather_or_cancel
from tokenport.routing.failover import SequenceRun
from tokenport.routing.lease import Lease
from tokenport_adapters.capabilities import needs
from tokenport_adapters.protocol import Job, Sampling, Scoring, Step

# What vLLM lists unless it is told otherwise.
_USUAL_TOP_COUNT = 20
_search_ids = count(1)


def first_beam_job(job: Job, search: BeamSearchParams, vocab_size: int) -> Job:
    """Return the job by which a search is admitted: all that it is sure to ask of an engine."""
    top_count = search.beams // search.groups + len(job.eos_ids) + len(job.stop_token_ids)
    if job.sampling.temperature:
        top_count = max(job.sampling.top_k or vocab_size, 2 + len(job.eos_ids))
    scoring = Scoring(
        len(job.prompt), next=min(max(top_count, job.logprobs or 0), vocab_size), for_beam=True
    )
    kept = {
        name: getattr(job, name) for name in ("media", "encoder", "lora", "cache_salt", "priority")
    }
    sampling = Sampling(remove_invalid_values=job.sampling.remove_invalid_values)
    return Job(job.prompt, job.max_tokens, sampling=sampling, scoring=scoring, **kept)


class BeamSearch:
    """The beam search of one prompt, run above the pool as calls for one token each."""

    def __init__(
        self,
        job: Job,
        search: BeamSearchParams,
        lease: Lease,
        vocab_size: int,
        has_ended: Callable[[Ids], bool],
    ) -> None:
        self._search, self._lease, self._vocab_size = search, lease, vocab_size
        self._first_job, self._stepper = (
            first_beam_job(job, search, vocab_size),
            BeamStepper(job, search, has_ended),
        )
        assert self._first_job.scoring
        self._top_count = self._first_job.scoring.next
        self._groups = self._stepper.start()
        self._length, self._max_tokens = 0, job.max_tokens
        self._id, self.replica = next(_search_ids), ""

    def results(self) -> list[tuple[Beam, float]]:
        """Return the best beams so far, with their scores."""
        return [(beam, self._stepper.score(beam)) for beam in self._stepper.results(self._groups)]

    async def steps(self, max_time: float | None) -> AsyncGenerator[Step, None]:
        """Run the search. Yield an empty step after each token, and a last one with `finish`."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self._lease.reserve(self._search.beams))
            began = monotonic()
            while self._length < self._max_tokens and any(each.running for each in self._groups):
                if self._length == 1 and (replica := self._lease.replica):
                    # A server needs slots for the beams, and as many for their continuations.
                    slots = self._search.beams * (1 if replica.engine.local else 2)
                    reserved = replica.cache_slots.reserve(slots, self._first_job.priority)
                    await stack.enter_async_context(reserved)
                    began = monotonic()
                await self._step()
                if max_time is not None and monotonic() - began > max_time:
                    break
                yield Step()
        yield Step(finish="length")

    async def _step(self) -> None:
        beams = dict.fromkeys(beam.ids for group in self._groups for beam in group.running)
        logprobs_by_beam = {ids: NextTokenLogprobs(ids, self._vocab_size) for ids in beams}
        await gather_or_cancel(
            [self._fetch_top(each, self._top_count) for each in logprobs_by_beam.values()]
        )
        self._lease.usage.generated_tokens += len(logprobs_by_beam)
        while True:
            try:
                self._groups = await asyncio.to_thread(
                    self._stepper.step, self._groups, logprobs_by_beam
                )
            except MissingLogprobs as unknown:
                await self._fetch_missing(unknown.next_logprobs, unknown.tokens)
            else:
                self._length += 1
                return

    async def _fetch_missing(
        self, next_logprobs: NextTokenLogprobs, tokens: list[int] | None
    ) -> None:
        if tokens:
            await gather_or_cancel([self._fetch_token(next_logprobs, token) for token in tokens])
            return
        is_narrow = next_logprobs.top_count < _USUAL_TOP_COUNT
        top_count = min(
            _USUAL_TOP_COUNT if is_narrow else 2 * next_logprobs.top_count, self._vocab_size
        )
        # What one beam needed, the next ones will too.
        self._top_count = max(self._top_count, top_count)
        await gather_or_cancel([self._fetch_top(next_logprobs, top_count)])

    async def _fetch_top(self, next_logprobs: NextTokenLogprobs, top_count: int) -> None:
        tokens = [*self._first_job.prompt, *next_logprobs.ids]
        scoring = Scoring(len(tokens), next=top_count, for_beam=True, search_id=self._id)
        next_logprobs.add_step(await self._call_engine(tokens, scoring))

    async def _fetch_token(self, next_logprobs: NextTokenLogprobs, token: int) -> None:
        tokens = [*self._first_job.prompt, *next_logprobs.ids, token]
        step = await self._call_engine(tokens, Scoring(len(tokens) - 1))
        next_logprobs.add_token(token, step.scores[0].value)

    async def _call_engine(self, tokens: list[int], scoring: Scoring) -> Step:
        job = replace(self._first_job, prompt=tokens, max_tokens=0, scoring=scoring)
        if (replica := self._lease.replica) and (reasons := replica.unsupported(needs(job), [job])):
            raise ApiError(
                f"This search needs more of each beam's next tokens than replica '{replica.name}' "
                f"can tell: it {', '.join(reasons.values())}. Use fewer beams or bans.",
                "num_beams",
                code="unsupported_parameter",
            )
        run = SequenceRun(self._lease, job, part_of=self._first_job)
        async with aclosing(run.steps()) as steps:
            (step,) = [each async for each in steps]
        self.replica = run.finish()
        run.replica.metrics.generated_tokens.inc(bool(scoring.next))
        return step
