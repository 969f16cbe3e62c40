import random
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.engines.drive import Driver
from tests.support.engines.toy_runner import (
    GREEDY,
    SIZE,
    RecurrentToyRunner,
    ToyRunner,
    check,
    logits_after,
    random_job,
)
from tokenport_adapters.local.worker import beam_slots
from tokenport_adapters.protocol import Job, Media, Sampling, Scoring, Step

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(40))
def test_every_job_gets_what_it_would_alone_whatever_the_load(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 3, 8]), rng.choice([60, 100, 1000]), rng.choice([1, 7, 64])
    driver, jobs = Driver(ToyRunner(*shape, can_truncate=seed % 4 > 0)), {}
    for _ in range(30):
        job = random_job(rng)
        jobs[driver.submit(job)] = job
        for _ in range(rng.randrange(3)):
            driver.scheduler.step()
        if rng.random() < 0.15:
            key = rng.choice(list(jobs))
            driver.scheduler.cancel(key)
            del jobs[key]
    driver.drain()
    for key, job in jobs.items():
        check(job, driver.outcomes[key])


def test_a_full_kv_cache_preempts_sequences_and_fails_none():
    jobs = [Job([n] * 5, 30, seed=n) for n in range(4)]
    tight, roomy = Driver(ToyRunner(cache_tokens=40)).run(jobs), Driver(ToyRunner()).run(jobs)
    assert [each.ids for each in tight] == [each.ids for each in roomy]
    assert all(len(each.ids) == 30 for each in tight)
    assert tight[0].waits == 0 < tight[-1].waits


def test_a_long_prompt_is_prefilled_in_chunks_while_others_go_on_decoding():
    runner = ToyRunner()
    Driver(runner).run([Job([1], 10), Job([2] * 60, 1)])
    assert [[len(chunk.tokens) for chunk in batch] for batch in runner.batches[:4]] == [[1, 15]] * 4


def test_a_new_sequence_joins_the_running_batch():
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


class TiedLogitsRunner(ToyRunner):
    """A runner whose logits are full of ties, and depend on the adapter and the encoder's input."""

    lora = ""

    @property
    def loras(self):
        return self

    def use(self, key):
        self.lora = key

    def logits(self, tokens, chunk):
        return logits_after([len(self.lora), *chunk.encoder, *tokens]).round()


class ScoreRecorder(Driver):
    """A driver that keeps prompt logprobs whole, with their ranks and alternatives."""

    def __init__(self, runner):
        super().__init__(runner)
        self.entries = defaultdict(list)

    def _receive(self, report):
        super()._receive(report)
        for key, step in report:
            self.entries[key] += step.scores if isinstance(step, Step) else ()


def related_job(rng, earlier):
    """Return a variant of an earlier job, with another ending and one other change."""
    job = rng.choice(earlier)
    prompt = job.prompt[: rng.choice([45, 45, rng.randint(1, 45)])]
    prompt = prompt + [rng.randrange(3) for _ in range(rng.choice([0, 1, 6]))]
    scoring = replace(job.scoring, start=rng.choice([1, 1, rng.randint(1, len(prompt))]))
    scoring = replace(scoring, top=rng.choice([0, 1, 3, 20, 30]), next=rng.choice([0, 0, 2]))
    changes = [
        {"scoring": replace(scoring, temperature=rng.choice([1.0, 0.5]))},
        {"lora": rng.choice(["", "a"])},
        {"encoder": rng.choice([(), (1,)])},
        {"priority": rng.randrange(2)},
    ]
    job = replace(job, prompt=prompt, scoring=scoring, max_tokens=rng.choice([0, 0, 1, 8]))
    return replace(job, **rng.choice(changes))


@pytest.mark.parametrize("seed", range(12))
def test_cached_scores_equal_a_cold_computation_whatever_the_load(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 3, 8]), rng.choice([60, 130, 1000]), rng.choice([7, 64])
    driver, jobs = ScoreRecorder(runner := TiedLogitsRunner(*shape, can_truncate=seed % 4 > 0)), {}
    earlier = [Job(list(range(30)), 0, negative_prompt=(1,), scoring=Scoring())]
    for _ in range(30):
        earlier.append(job := related_job(rng, earlier[-3:]))
        jobs[driver.submit(job)] = job
        if rng.random() < 0.1:
            driver.submit(replace(job, sampling=Sampling(guidance_scale=2), scoring=None))
        for _ in range(rng.randrange(4)):
            driver.scheduler.step()
        if rng.random() < 0.1:
            driver.scheduler.cancel(key := rng.choice(list(jobs)))
            del jobs[key]
    driver.drain()
    assert any(outcome.cached for outcome in driver.outcomes.values()) or not runner.can_truncate
    for key, job in jobs.items():
        (expected,) = (cold := ScoreRecorder(TiedLogitsRunner())).run([job])
        assert sampled(driver.outcomes[key]) == sampled(expected)
        assert driver.entries[key] == cold.entries[1]


def sampled(outcome):
    return outcome.ids, outcome.next, outcome.finish, outcome.failure


def test_choices_that_arrive_together_compute_their_examples_and_each_question_once():
    runner, examples = ToyRunner(slots=8, batch_tokens=64), list(range(40))
    prompts = [[*examples, *[question] * 10, choice] for question in (1, 2) for choice in range(4)]
    jobs = [Job(ids, 1, sampling=GREEDY, eos_ids=(7,), scoring=Scoring(top=1)) for ids in prompts]
    for job, outcome in zip(jobs, Driver(runner).run(jobs), strict=True):
        check(job, outcome)
    # The token before the first that differs is computed again, for its logits.
    assert runner.computed == 51 + 12 + 6 * 2
    assert len(runner.batches) == 3


IMAGE = Media("image", "image/png", b"", "digest", 0, 0, 1)


@pytest.mark.parametrize(
    ("change", "computed"),
    [
        ({}, 0),
        ({"scoring": Scoring(start=9, top=1)}, 0),
        ({"max_tokens": 1}, 1),
        ({"scoring": Scoring(start=4, top=5)}, 26),
        ({"scoring": Scoring(start=5, top=6)}, 25),
        ({"scoring": Scoring(start=5, top=5, temperature=2.0)}, 25),
        ({"cache_salt": "other"}, 29),
        ({"media": (IMAGE,)}, 29),
    ],
    ids=str,
)
def test_scores_are_reused_only_under_the_same_conditions(change, computed):
    driver = Driver(runner := ToyRunner())
    driver.run([job := Job(list(range(30)), 0, scoring=Scoring(start=5, top=5))])
    runner.batches.clear()
    driver.run([replace(job, **change)])
    assert runner.computed == computed


def test_media_that_the_model_refuses_fail_no_other_job():
    refused = Job([666, 1], 2, sampling=GREEDY, media=(IMAGE,))
    others = [Job([1, 2, 3], 2, sampling=GREEDY, eos_ids=(7,), media=x) for x in ((), (IMAGE,))]
    failed, *outcomes = Driver(ToyRunner()).run([refused, *others])
    assert failed.failure
    for job, outcome in zip(others, outcomes, strict=True):
        check(job, outcome)


def test_no_more_than_twenty_alternatives_are_kept():
    driver = Driver(ToyRunner())
    jobs = [Job(list(range(30)), 0, scoring=Scoring(top=top)) for top in (SIZE, 21, 20)]
    assert [driver.run([job])[0].cached for job in jobs] == [0, 0, 29]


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
    assert "ValueError" in driver.run([Job([666], 1)])[0].failure.message
    check(job, driver.run([job])[0])


def test_a_job_that_breaks_the_sampler_fails_alone():
    good = Job([1, 2], 3, sampling=GREEDY, eos_ids=(7,))
    bad = replace(good, sampling=Sampling(logit_bias=((SIZE, 1.0),)))
    failed, finished = Driver(ToyRunner()).run([bad, good])
    assert "IndexError" in failed.failure.message
    check(good, finished)


def test_memory_levels_off_over_a_hundred_thousand_distinct_prompts():
    class StatelessRunner(ToyRunner):
        def forward(self, chunks):
            return [np.zeros((1, 2), dtype=np.float32)] * len(chunks)

        def truncate(self, slot, length):
            return length

    driver = Driver(StatelessRunner())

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


def search_beams(driver, prompt, beams, steps, between=lambda: None, search_id=7):
    """Act as the gateway does. Return how many tokens each call had to compute, step by step."""
    rng, current, computed = random.Random(0), [prompt], []
    for _ in range(steps):
        jobs = [
            Job(x, 0, scoring=Scoring(len(x), next=beams, search_id=search_id)) for x in current
        ]
        outcomes = [driver.outcomes[driver.submit(job)] for job in jobs]
        for _ in range(1000):
            if all(each.finish for each in outcomes):
                break
            driver.scheduler.step()
        for job, outcome in zip(jobs, outcomes, strict=True):
            check(job, outcome)
        pairs = list(zip(current, outcomes, strict=True))
        computed.append({len(ids) - each.cached for ids, each in pairs})
        current = rng.sample([[*ids, t] for ids, each in pairs for t, _ in each.next], beams)
        between()
    return computed


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(beam_slots, "monotonic", lambda: now[0])
    return now


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("runner", [ToyRunner, RecurrentToyRunner])
@pytest.mark.parametrize("cache_tokens", [1000, 200])
def test_a_beam_search_keeps_its_slots_and_its_turn_on_a_full_engine(runner, cache_tokens):
    driver, others = Driver(runner(6, cache_tokens, 64)), {}

    def flood():
        for _ in range(8):
            job = Job([len(others) % SIZE] * 25, 1 + len(others) % 9, sampling=GREEDY, eos_ids=(7,))
            others[driver.submit(job)] = job
        for _ in range(3):
            driver.scheduler.step()

    flood()
    driver.submit(Job([3], 90))
    assert search_beams(driver, list(range(20)), 3, 12, flood) == [{20}] + [{1}] * 11
    assert sum(not driver.outcomes[key].finish for key in others) > 20
    driver.drain()
    for key, job in others.items():
        check(job, driver.outcomes[key])


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("beams", [4, 7])
def test_a_beam_search_needs_no_more_slots_than_beams_and_ends_with_fewer(beams):
    computed = search_beams(Driver(ToyRunner(slots=4)), list(range(20)), beams, 10)
    assert (computed[1:] == [{1}] * 9) == (beams == 4)


def test_a_search_with_every_slot_makes_others_wait_until_it_has_ended(clock):
    driver, others = Driver(runner := ToyRunner(slots=4)), []

    def arrive():
        if len(runner.batches) > 2:
            others.append(driver.submit(Job([len(others)], 9)))
            driver.scheduler.step()
            assert driver.scheduler.is_stalled

    assert search_beams(driver, list(range(20)), 4, 8, arrive)[1:] == [{1}] * 7
    assert len(others) > 4 and not any(driver.outcomes[key].ids for key in others)
    clock[0] += 1
    driver.scheduler.step()
    assert (len(runner.batches[-1]), driver.scheduler.is_stalled) == (4, False)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("cache_tokens", [1000, 60])
def test_a_search_never_waits_for_the_slots_or_the_room_of_one_that_has_ended(cache_tokens):
    driver = Driver(ToyRunner(4, cache_tokens))
    for number in (1, 2):
        assert len(search_beams(driver, [number] * 20, 4, 6, search_id=number)) == 6
