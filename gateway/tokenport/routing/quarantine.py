"""Refuses for a while the prompts that crashed replicas, so that a retry crashes no more."""

from collections.abc import Iterable
from time import monotonic

from tokenport_adapters.protocol import Job

SECONDS = 300
_MOST_PROMPTS = 4096


class Quarantine:
    """The fingerprints of one pool's quarantined prompts, each with its expiry."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, job: Job) -> None:
        self._until.setdefault(_fingerprint(job), monotonic() + SECONDS)

    def contains_any(self, jobs: Iterable[Job]) -> bool:
        for prompt, until in list(self._until.items()):
            if until > monotonic() and len(self._until) <= _MOST_PROMPTS:
                break
            del self._until[prompt]
        return bool(self._until) and any(_fingerprint(job) in self._until for job in jobs)


def _fingerprint(job: Job) -> int:
    if job.speech:
        # A request is admitted before its windows and their prompts are known.
        return hash(job.speech.digest)
    return hash((*job.prompt, *job.encoder, *(each.digest for each in job.media)))
