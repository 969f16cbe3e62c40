import random
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.special import log_softmax

from tests.support.drive import Driver
from tokenport_adapters.local.runner import Capacity
from tokenport_adapters.protocol import Job, Sampling, Scoring

SIZE = 50
GREEDY = Sampling(temperature=0)


def logits_after(tokens):
    return np.random.default_rng(hash(tuple(tokens)) % 2**32).normal(size=SIZE).astype(np.float32)


class ToyRunner:
    """Its logits depend on all that a slot holds, so any slip in the bookkeeping shows."""

    def __init__(self, slots=4, cache_tokens=1000, batch_tokens=16, can_cut=True):
        self.capacity = Capacity(slots, cache_tokens, batch_tokens)
        self.held = [[] for _ in range(slots)]
        self.can_cut, self.batches = can_cut, []

    @property
    def computed(self):
        return sum(len(feed.tokens) for batch in self.batches for feed in batch)

    def forward(self, feeds):
        self.batches.append(feeds)
        if any(666 in feed.tokens for feed in feeds):
            raise MemoryError
        outputs = []
        for feed in feeds:
            held = self.held[feed.slot]
            assert len(held) == feed.start
            held += feed.tokens
            ends = range(len(held) - feed.outputs + 1, len(held) + 1)
            outputs.append(np.array([logits_after(held[:end]) for end in ends]))
        assert sum(len(feed.tokens) for feed in feeds) <= self.capacity.batch_tokens
        assert sum(map(len, self.held)) <= self.capacity.cache_tokens
        return outputs

    def share(self, source, target, length):
        self.held[target] = self.held[source][:length] if self.can_cut else []
        return len(self.held[target])

    def cut(self, slot, length):
        whole = self.can_cut or length == len(self.held[slot])
        del self.held[slot][length if whole else 0 :]
        return len(self.held[slot])


def random_job(chance):
    stem = [chance.randrange(3)] * chance.randrange(25)
    prompt = stem + [chance.randrange(SIZE) for _ in range(chance.randint(1, 10))]
    scoring = Scoring(start=chance.randint(1, len(prompt)), next=chance.choice([0, 2]))
    return Job(
        prompt,
        chance.choice([0, 1, 5, 25]),
        sampling=GREEDY,
        eos_ids=(7,),
        scoring=chance.choice([None, scoring]),
        priority=chance.randrange(2),
        cache_salt=chance.choice(["", "other"]),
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


@pytest.mark.parametrize("seed", range(40))
def test_every_job_gets_what_it_would_alone_whatever_the_load(seed):
    chance = random.Random(seed)
    shape = chance.choice([1, 3, 8]), chance.choice([60, 100, 1000]), chance.choice([1, 7, 64])
    driver, jobs = Driver(ToyRunner(*shape, can_cut=seed % 4 > 0)), {}
    for _ in range(30):
        job = random_job(chance)
        jobs[driver.submit(job)] = job
        for _ in range(chance.randrange(3)):
            driver.scheduler.step()
        if chance.random() < 0.15:
            key = chance.choice(list(jobs))
            driver.scheduler.cancel(key)
            del jobs[key]
    driver.drain()
    for key, job in jobs.items():
        check(job, driver.outcomes[key])


def test_a_full_cache_makes_sequences_wait_and_fails_none():
    jobs = [Job([n] * 5, 30, seed=n) for n in range(4)]
    tight, roomy = Driver(ToyRunner(cache_tokens=40)).run(jobs), Driver(ToyRunner()).run(jobs)
    assert [each.ids for each in tight] == [each.ids for each in roomy]
    assert all(len(each.ids) == 30 for each in tight)
    assert tight[0].waits == 0 < tight[-1].waits


def test_a_long_prompt_is_read_in_chunks_while_others_go_on_decoding():
    runner = ToyRunner()
    Driver(runner).run([Job([1], 10), Job([2] * 60, 1)])
    assert [[len(feed.tokens) for feed in batch] for batch in runner.batches[:4]] == [[1, 15]] * 4


def test_a_newcomer_joins_the_running_batch():
    driver = Driver(ToyRunner())
    long = driver.submit(Job([1], 50))
    driver.scheduler.step()
    short = driver.submit(Job([2], 2))
    driver.drain()
    assert driver.finished == [short, long]


def test_a_prompt_shared_by_jobs_that_arrive_together_is_computed_once():
    runner, prompt = ToyRunner(), list(range(40))
    Driver(runner).run([Job([*prompt, n, n], 0, scoring=Scoring(start=40)) for n in range(8)])
    assert runner.computed == 39 + 8 * 2


def test_a_cached_prefix_is_reused_only_under_the_same_salt():
    driver, job = Driver(ToyRunner()), Job(list(range(30)), 1)
    jobs = (job, job, replace(job, cache_salt="other"))
    assert [driver.run([each])[0].cached for each in jobs] == [0, 29, 0]


def test_a_lower_priority_number_starts_first():
    driver = Driver(ToyRunner(slots=1))
    driver.run([Job([1], 2, priority=priority) for priority in (5, -1, 0)])
    assert driver.finished == [2, 3, 1]


@pytest.mark.parametrize("steps", [0, 2, 6], ids=["queued", "in prefill", "decoding"])
def test_a_cancelled_sequence_is_computed_no_further(steps):
    runner = ToyRunner()
    driver = Driver(runner)
    key = driver.submit(Job([1] * 60, 100))
    for _ in range(steps):
        driver.scheduler.step()
    driver.scheduler.cancel(key)
    driver.drain()
    assert len(runner.batches) == steps


def test_a_resumed_job_goes_on_as_the_unbroken_one_did():
    job = Job([1, 2], 12, sampling=Sampling(frequency_penalty=1), seed=9)
    (whole,) = Driver(ToyRunner()).run([job])
    (rest,) = Driver(ToyRunner()).run([replace(job, output=tuple(whole.ids[:5]))])
    assert rest.ids == whole.ids[5:]


def test_a_forward_pass_that_raises_fails_its_batch_and_nothing_after():
    driver, job = Driver(ToyRunner()), Job([1, 2], 3, sampling=GREEDY, eos_ids=(7,))
    assert "MemoryError" in driver.run([Job([666], 1)])[0].failure.message
    check(job, driver.run([job])[0])


def test_a_job_that_breaks_the_sampler_fails_alone():
    good = Job([1, 2], 3, sampling=GREEDY, eos_ids=(7,))
    bad = replace(good, sampling=Sampling(logit_bias=((SIZE, 1.0),)))
    failed, finished = Driver(ToyRunner()).run([bad, good])
    assert "IndexError" in failed.failure.message
    check(good, finished)


def test_memory_levels_off_over_a_hundred_thousand_distinct_prompts():
    class Forgetful(ToyRunner):
        def forward(self, feeds):
            return [np.zeros((1, 2), dtype=np.float32)] * len(feeds)

        def cut(self, slot, length):
            return length

    driver = Driver(Forgetful())

    def serve(start, end):
        for batch in range(start, end, 100):
            driver.run([Job([n, n], 1, sampling=GREEDY) for n in range(batch, batch + 100)])
            driver.outcomes.clear()
            driver.finished.clear()

    serve(0, 90_000)
    tracemalloc.start()
    serve(90_000, 100_000)
    retained = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained < 50_000
