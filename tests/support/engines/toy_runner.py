"""A runner without a model, and the jobs and checks that test a scheduler with it."""

from dataclasses import dataclass, replace
from weakref import WeakSet

import numpy as np
import pytest
from scipy.special import log_softmax

from tokenport_adapters.local.runner import Capacity
from tokenport_adapters.protocol import Job, Sampling, Scoring

SIZE = 50
GREEDY = Sampling(temperature=0)


def logits_after(tokens):
    return np.random.default_rng(hash(tuple(tokens)) % 2**32).normal(size=SIZE).astype(np.float32)


class ToyRunner:
    """A runner whose logits depend on all that a slot holds, so any bookkeeping error shows."""

    def __init__(self, slots=4, cache_tokens=1000, batch_tokens=16, can_truncate=True):
        self.capacity = Capacity(slots, cache_tokens, batch_tokens)
        self.held = [[] for _ in range(slots)]
        self.can_truncate, self.batches = can_truncate, []

    @property
    def computed(self):
        return sum(len(chunk.tokens) for batch in self.batches for chunk in batch)

    def logits(self, tokens, chunk):
        return logits_after(tokens)

    def forward(self, chunks):
        self.batches.append(chunks)
        if any(666 in chunk.tokens for chunk in chunks):
            raise ValueError
        outputs = []
        for chunk in chunks:
            held = self.held[chunk.slot]
            assert len(held) == chunk.start
            held += chunk.tokens
            ends = range(len(held) - chunk.num_logits + 1, len(held) + 1)
            outputs.append(np.array([self.logits(held[:end], chunk) for end in ends]))
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.capacity.batch_tokens
        assert sum(map(len, self.held)) <= self.capacity.cache_tokens
        return outputs

    def copy_prefix(self, source, target, length):
        self.held[target] = self.held[source][:length] if self.can_truncate else []
        return len(self.held[target])

    def truncate(self, slot, length):
        whole = self.can_truncate or length == len(self.held[slot])
        del self.held[slot][length if whole else 0 :]
        return len(self.held[slot])


@dataclass(eq=False)
class _ToyState:
    tokens: list


class RecurrentToyRunner(ToyRunner):
    """A runner that goes back only to a snapshot, and checks how many of those are alive."""

    def __init__(self, *shape, snapshots=16, **sizes):
        super().__init__(*shape, **sizes, can_truncate=False)
        self.capacity = replace(self.capacity, can_truncate=False, snapshots=snapshots)
        self.snapshots = WeakSet()

    def forward(self, chunks):
        assert len(self.snapshots) <= self.capacity.snapshots
        return super().forward(chunks)

    def copy_prefix(self, source, target, length):
        self.held[target] = list(self.held[source]) if length == len(self.held[source]) else []
        return len(self.held[target])

    def snapshot(self, slot):
        self.snapshots.add(state := _ToyState(list(self.held[slot])))
        return state

    def restore(self, source, target, length, snapshot):
        assert snapshot.tokens == self.held[source][:length]
        self.held[target] = list(snapshot.tokens)
        return length


def random_job(rng):
    stem = [rng.randrange(3)] * rng.randrange(25)
    prompt = stem + [rng.randrange(SIZE) for _ in range(rng.randint(1, 10))]
    scoring = Scoring(start=rng.randint(1, len(prompt)), next=rng.choice([0, 2]))
    return Job(
        prompt,
        rng.choice([0, 1, 5, 25]),
        sampling=GREEDY,
        eos_ids=(7,),
        scoring=rng.choice([None, scoring]),
        priority=rng.randrange(2),
        cache_salt=rng.choice(["", "other"]),
    )


def check(job, outcome):
    output = []
    while len(output) < job.max_tokens and 7 not in output:
        output.append(int(logits_after(job.prompt + output).argmax()))
    assert (outcome.ids, outcome.finish) == (output, "stop" if 7 in output else "length")
    positions = range(job.scoring.start, len(job.prompt)) if job.scoring else []
    expected = [log_softmax(logits_after(job.prompt[:at]))[job.prompt[at]] for at in positions]
    assert outcome.scores == pytest.approx(expected, abs=1e-5)
    if job.scoring and job.scoring.next:
        assert outcome.next[0][0] == logits_after(job.prompt).argmax()
