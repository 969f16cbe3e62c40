"""The main path: runs a plan's jobs, and turns their steps into deltas of text."""

from contextlib import aclosing
from statistics import fmean

from tokenport.errors import ApiError
from tokenport.generation.beam.search import BeamSearch
from tokenport.generation.delta import Delta
from tokenport.generation.merge import Batches, merge
from tokenport.generation.output_processor import OutputProcessor, make_end_check
from tokenport.generation.plan import Plan
from tokenport.generation.schema_check import SchemaCheck
from tokenport.generation.tensors import TensorJoiner
from tokenport.generation.training_extras import TrainingExtras
from tokenport.models.model import Model
from tokenport.routing.failover import ABORTED, RESTART, SequenceRun
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Step


def generate(model: Model, plan: Plan, lease: Lease) -> Batches[Delta]:
    """Stream the deltas of all the plan's sequences. Closing the stream aborts them."""
    batches = _deltas(model, plan, lease)
    return plan.recorder.watch(batches, lease) if plan.recorder else batches


def _deltas(model: Model, plan: Plan, lease: Lease) -> Batches[Delta]:
    if plan.beam_search:
        firsts = range(0, len(plan.jobs), plan.fields.n)
        return merge([_search_beams(model, plan, first, lease) for first in firsts])
    return merge([_run_sequence(model, plan, index, lease) for index in range(len(plan.jobs))])


async def collect(model: Model, plan: Plan, lease: Lease) -> list[Delta]:
    """Run a plan to its end, and return each choice as one delta, with `best_of` applied."""
    outputs: dict[int, Delta] = {}
    async with aclosing(_deltas(model, plan, lease)) as batches:
        async for deltas in batches:
            for delta in deltas:
                if delta.first:
                    outputs[delta.index] = delta
                else:
                    outputs[delta.index].extend(delta)
    choices: list[Delta] = []
    for start in range(0, len(plan.jobs), plan.fields.candidates):
        candidates = [outputs[start + offset] for offset in range(plan.fields.candidates)]
        if plan.fields.keeps_the_best:
            candidates.sort(key=_mean_logprob, reverse=True)
        choices += candidates[: plan.fields.n]
    for index, choice in enumerate(choices):
        choice.index = index
    if plan.recorder:
        await plan.recorder.record(choices, lease)
    return choices


async def _run_sequence(model: Model, plan: Plan, index: int, lease: Lease) -> Batches[Delta]:
    run, max_time = SequenceRun(lease, plan.jobs[index], plan.output.stream), plan.fields.max_time
    source = plan.aborts[index].guard(run.steps()) if plan.aborts else run.steps()
    processor = OutputProcessor(plan, index, model.tokenizer)
    extras = TrainingExtras.of(plan.jobs[index], model.limits)
    check, tensors = SchemaCheck(plan) if plan.checker else None, _joiner(model, plan, index)
    async with aclosing(source) as steps:
        async for step in steps:
            if step is RESTART:
                check = SchemaCheck(plan) if plan.checker else None
                tensors = _joiner(model, plan, index)
                processor = OutputProcessor(plan, index, model.tokenizer)
                extras = TrainingExtras.of(plan.jobs[index], model.limits)
            elif delta := processor.process(step):
                if extras:
                    extras.add(step, delta)
                if tensors:
                    tensors.add(step.tensors, delta.count)
                if check:
                    check.add(delta)
                if step is ABORTED:
                    delta.finish_reason, delta.stop_reason = "abort", None
                    break
                run.count_delivered(delta.count)
                if max_time is not None and not delta.finish_reason and run.elapsed > max_time:
                    processor.finish_early(delta)
                if delta.finish_reason:
                    break
                yield [delta]
    # The engine is released first, so that a slow client cannot keep it decoding past the end.
    assert delta
    delta.cached_tokens, delta.versions = run.cached_tokens, run.versions
    delta.experts = extras.experts() if extras else None
    delta.replica = run.replica_name if step is ABORTED else run.finish()
    delta.replicas = tuple(run.replica_names)
    if check:
        await check.finish(delta)
    if tensors:
        delta.tensors = await tensors.join()
    yield [delta]


def _joiner(model: Model, plan: Plan, index: int) -> TensorJoiner | None:
    job = plan.jobs[index]
    return TensorJoiner(model, job, plan.fields.renormalize_logits) if job.tensors else None


async def _search_beams(model: Model, plan: Plan, first: int, lease: Lease) -> Batches[Delta]:
    """Yield a prompt's `n` best beams, each whole, since the best are known only at the end."""
    assert plan.beam_search
    indexes = range(first, first + plan.fields.n)
    has_ended = make_end_check(plan, first, model.vocabulary)
    search = BeamSearch(plan.jobs[first], plan.beam_search, lease, model.vocab_size, has_ended)
    source = search.steps(plan.fields.max_time)
    for abort in plan.aborts[first : indexes.stop]:
        source = abort.guard(source)
    async with aclosing(source) as steps:
        async for step in steps:
            if step.finish:
                break
    results = search.results()
    if len(results) < len(indexes) and step is not ABORTED:
        raise ApiError(
            f"The search found {len(results)} results, not {len(indexes)}: the bans, forced words "
            "and limits of length or time leave no more."
        )
    for rank, index in enumerate(indexes):
        beam, score = results[rank] if rank < len(results) else (None, None)
        whole = Step(beam.ids, beam.logprobs, finish="length") if beam else ABORTED
        delta = OutputProcessor(plan, index, model.tokenizer).process(whole)
        assert delta
        delta.score, delta.replica = score, search.replica
        if step is ABORTED:
            delta.finish_reason, delta.stop_reason = "abort", None
        yield [delta]


def _mean_logprob(output: Delta) -> float:
    return fmean(entry.value for entry in output.logprobs) if output.logprobs else 0.0
