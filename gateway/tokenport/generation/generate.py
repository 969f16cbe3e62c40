"""Runs a plan. A reply that is not streamed is the same deltas, collected."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean

from tokenport.generation.abort import ABORTED
from tokenport.generation.merge import merge
from tokenport.generation.model import Model
from tokenport.generation.output import Delta, OutputReader
from tokenport.generation.prepare import Plan
from tokenport.routing.failover import START_OVER, Run
from tokenport.routing.lease import Lease


def generate(model: Model, plan: Plan, lease: Lease) -> AsyncGenerator[list[Delta], None]:
    return merge([_sequence(model, plan, index, lease) for index in range(len(plan.jobs))])


async def collect(model: Model, plan: Plan, lease: Lease) -> list[Delta]:
    """Each choice as one delta, in order, with `best_of` applied."""
    outputs: dict[int, Delta] = {}
    async with aclosing(generate(model, plan, lease)) as batches:
        async for deltas in batches:
            for delta in deltas:
                if delta.first:
                    outputs[delta.index] = delta
                else:
                    outputs[delta.index].extend(delta)
    choices: list[Delta] = []
    for start in range(0, len(plan.jobs), plan.fields.candidates):
        candidates = [outputs[start + offset] for offset in range(plan.fields.candidates)]
        if plan.fields.candidates > plan.fields.n:
            candidates.sort(key=_mean_logprob, reverse=True)
        choices += candidates[: plan.fields.n]
    for index, choice in enumerate(choices):
        choice.index = index
    return choices


async def _sequence(
    model: Model, plan: Plan, index: int, lease: Lease
) -> AsyncGenerator[Delta, None]:
    run = Run(lease, plan.jobs[index], plan.wanted.stream)
    vocabulary = model.text.tokenizer.vocabulary
    source = plan.aborts[index].guard(run.steps()) if plan.aborts else run.steps()
    reader = OutputReader(plan, index, vocabulary)
    async with aclosing(source) as steps:
        async for step in steps:
            if step is START_OVER:
                reader = OutputReader(plan, index, vocabulary)
            elif delta := reader.feed(step):
                if step is ABORTED:
                    delta.finish_reason, delta.stop_reason = "abort", None
                    break
                run.use(delta.count)
                if delta.finish_reason:
                    break
                yield delta
    # After the engine was let go, so that a slow client cannot keep it sampling past a stop string.
    assert delta
    delta.cached = run.cached
    delta.replica = run.where if step is ABORTED else run.finish()
    yield delta


def _mean_logprob(output: Delta) -> float:
    return fmean(entry.value for entry in output.logprobs) if output.logprobs else 0.0
