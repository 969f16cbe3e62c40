"""The bounds on how much one request may ask for."""

from tokenport.config.schema import Limits
from tokenport.errors import over_limit
from tokenport_adapters.protocol import Job


def check_sequences(count: int, limits: Limits, param: str) -> None:
    if count > limits.max_sequences:
        what = f"This request has {count} sequences"
        raise over_limit(what, "max_sequences", limits.max_sequences, param)


def check_alternatives(count: int | None, limits: Limits, param: str) -> None:
    if count and count > limits.max_top_logprobs:
        raise over_limit(f"{param} is {count}", "max_top_logprobs", limits.max_top_logprobs, param)


def check_entries(jobs: list[Job], limits: Limits) -> None:
    """Refuse jobs whose reply could hold more than `max_logprob_entries` logprobs."""
    total = sum(map(_entries, jobs))
    if total > limits.max_logprob_entries:
        what = f"With its alternatives, this request could return {total} logprobs"
        raise over_limit(what, "max_logprob_entries", limits.max_logprob_entries)


def _entries(job: Job) -> int:
    sampled = 0 if job.logprobs is None else job.max_tokens * (1 + job.logprobs)
    sampled += job.max_tokens * len(job.chosen_ids)
    if scoring := job.scoring:
        positions, chosen = len(job.prompt) - scoring.start, sum(map(len, scoring.chosen))
        chosen *= positions if len(scoring.chosen) == 1 else 1
        return sampled + positions * (1 + scoring.top) + chosen + scoring.next
    return sampled
