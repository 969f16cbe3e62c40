"""The scheduler's snapshots of recurrent states: what they save, and how many are held."""

import random

import pytest

from tests.support.engines.drive import Driver
from tests.support.engines.toy_runner import GREEDY, RecurrentToyRunner, check, random_job
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.protocol import Job, Scoring

pytestmark = pytest.mark.quick

STEM = list(range(10, 50))


def cached_tokens(runner, *prompts, **fields):
    """Run the prompts one after another, and return how much of each came from the cache."""
    driver, cached = Driver(runner), []
    for prompt in prompts:
        (outcome,) = driver.run([job := Job(prompt, 3, sampling=GREEDY, eos_ids=(7,), **fields)])
        check(job, outcome)
        cached.append(outcome.cached)
    return cached


@pytest.mark.parametrize("seed", range(24))
def test_every_job_gets_what_it_would_alone_and_snapshots_stay_within_their_limit(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 3, 8]), rng.choice([60, 100, 1000]), rng.choice([1, 7, 64])
    driver, jobs = Driver(RecurrentToyRunner(*shape, snapshots=(0, 1, 3, 32)[seed % 4])), {}
    for _ in range(30):
        job = random_job(rng)
        jobs[driver.submit(job)] = job
        for _ in range(rng.randrange(3)):
            driver.scheduler.step()
        if rng.random() < 0.15:
            driver.scheduler.cancel(key := rng.choice(list(jobs)))
            del jobs[key]
    driver.drain()
    for key, job in jobs.items():
        check(job, driver.outcomes[key])


@pytest.mark.parametrize("rewritten", range(1, 9))
def test_a_next_turn_may_rewrite_the_last_eight_tokens_of_the_prompt(rewritten):
    _, cached = cached_tokens(RecurrentToyRunner(), STEM, STEM[:-rewritten] + [1] * 20)
    assert cached >= len(STEM) - 8


def test_a_system_prompt_is_reused_from_its_third_request_on():
    prompts = [STEM + [question] * 20 for question in range(4)]
    assert cached_tokens(RecurrentToyRunner(), *prompts) == [0, 0, 40, 40]


def test_choices_that_arrive_together_compute_their_examples_and_each_question_once():
    runner = RecurrentToyRunner(slots=8, batch_tokens=64)
    prompts = [[*STEM, *[question] * 20, choice] for question in (1, 2) for choice in range(4)]
    jobs = [Job(ids, 1, sampling=GREEDY, eos_ids=(7,), scoring=Scoring(top=1)) for ids in prompts]
    for job, outcome in zip(jobs, Driver(runner).run(jobs), strict=True):
        check(job, outcome)
    # The token before the first that differs is computed again, for its logits.
    assert runner.computed == 61 + 22 + 6 * 2


def test_a_long_chat_keeps_few_snapshots_and_reuses_every_turn():
    turns = [STEM + [n for turn in range(count) for n in [turn] * 20] for count in range(12)]
    cached = cached_tokens(runner := RecurrentToyRunner(slots=1), *turns)
    assert cached[1:] == [len(turn) - 1 for turn in turns[:-1]]
    assert len(runner.snapshots) <= 4


def test_without_snapshots_a_prompt_is_computed_again():
    assert cached_tokens(RecurrentToyRunner(snapshots=0), STEM, STEM) == [0, 0]


@pytest.mark.parametrize(
    ("option", "gpu_room", "expected"),
    [(None, None, 64), (None, 10, 10), (None, 1000, 64), (0, 10, 0), (20, 10, 20)],
)
def test_the_limit_is_the_option_or_else_what_a_gpu_can_spare(option, gpu_room, expected):
    assert LocalOptions(max_snapshots=option).snapshot_limit(gpu_room) == expected
