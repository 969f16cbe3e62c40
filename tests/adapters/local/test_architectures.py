"""Sliding-window, chunked, hybrid and recurrent models are batched, and reuse their prefixes."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.support.engines.drive import Driver
from tests.support.parts import converted, require
from tests.support.references.forward_pass import Reference, assert_close
from tests.support.references.weights import random_model
from tokenport_adapters.local.transformers.load import load as load_transformers
from tokenport_adapters.protocol import Job, Scoring
from tokenport_adapters.registry import ReplicaSpec

TOLERANCE = 1e-4
WINDOWED = ["mistral", "gemma3_text", "gemma4_text", "gpt_oss", "olmo3", "llama4_text"]
RECURRENT = ["qwen3_next", "qwen3_5_text", "lfm2", "granitemoehybrid", "falcon_h1"]
RECURRENT += ["mamba2", "mamba"]
AS_GGUF = ["cohere2", "lfm2", "granitemoehybrid", "mamba"]
CASES = [("transformers", each) for each in WINDOWED + RECURRENT]
CASES += [("llama.cpp", each) for each in AS_GGUF]
SLOTS = 6


class Served:
    """A runner beside the plain model that it must agree with."""

    def __init__(self, runner, reference):
        self.runner, self.reference, self._capacity = runner, reference, runner.capacity
        self.restart()

    def restart(self, **limits):
        """Empty the cache, and take a new scheduler within these limits."""
        for slot in range(self._capacity.slots):
            self.runner.truncate(slot, 0)
        self.runner.capacity = replace(self._capacity, **limits)
        self.driver, self.rng = Driver(self.runner), random.Random(0)

    def tokens(self, count):
        return [self.rng.randrange(100, 1000) for _ in range(count)]

    def run(self, *jobs):
        outcomes = self.driver.run(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self.check(job, outcome)
        return outcomes

    def check(self, job, outcome):
        assert (outcome.failure, len(outcome.ids)) == (None, job.max_tokens)
        first = job.scoring.start if job.scoring else len(job.prompt)
        ids = job.prompt + outcome.ids
        logprobs = self.reference.logprobs(ids)
        expected = logprobs[np.arange(first - 1, len(ids) - 1), ids[first:]]
        assert_close(outcome.scores + outcome.logprobs, expected, TOLERANCE)
        for token, value in outcome.next or ():
            assert_close(value, logprobs[len(job.prompt) - 1, token], TOLERANCE)


def sampled(prompt, count, seed=0, **fields):
    return Job(prompt, count, seed=seed, logprobs=0, **fields)


@pytest.fixture(scope="module")
def serve(tiny_model, tmp_path_factory):
    @cache
    def load(engine, architecture):
        options = {"max_sequences": SLOTS}
        if engine == "transformers":
            folder = tmp_path_factory.mktemp(architecture)
            random_model(architecture, vocab_size=1000).save_pretrained(folder)
            runner = load_transformers(ReplicaSpec("a", str(folder), options)).runner
        else:
            require("llama_cpp")
            from tokenport_adapters.local.llamacpp.load import load as load_gguf

            file = converted(folder := tiny_model(architecture))
            runner = load_gguf(ReplicaSpec("a", str(file), options, context_length=256)).runner
        return Served(runner, Reference(folder))

    return load


@pytest.fixture(params=CASES, ids="-".join)
def served(request, serve):
    (served := serve(*request.param)).restart()
    return served


def test_a_sequence_alone_is_exact_past_the_window(served):
    served.restart(batch_tokens=16)
    served.run(sampled(served.tokens(1), 20))
    served.run(sampled(served.tokens(70), 12, scoring=Scoring()))


def test_a_batch_of_uneven_lengths_is_exact(served):
    lengths = [(1, 30), (2, 9), (12, 20), (14, 25), (15, 3), (41, 14), (5, 10), (23, 10)]
    served.run(*(sampled(served.tokens(n), count, scoring=Scoring()) for n, count in lengths))


def test_preempted_sequences_are_exact(served):
    served.restart(cache_tokens=70, batch_tokens=16)
    outcomes = served.run(*(sampled(served.tokens(n), 25) for n in (3, 11, 14, 6)))
    assert any(outcome.waits for outcome in outcomes)


def test_choices_compute_their_prompt_once(served):
    prompt = served.tokens(40)
    together = served.run(*(sampled(prompt, 6, seed) for seed in range(SLOTS + 2)))
    (later,) = served.run(sampled(prompt, 6, seed=99))
    assert [each.cached for each in (*together, later)] == [0] + [39] * (SLOTS + 2)


def test_continuations_compute_their_prompt_once(served):
    prompt, scoring = served.tokens(40), Scoring(start=40)
    jobs = [Job(prompt + served.tokens(n), 0, scoring=scoring) for n in (3, 1, 12, 5)]
    outcomes = served.run(*jobs[:3]) + served.run(jobs[3])
    assert [each.cached for each in outcomes] == [0, 39, 39, 39]


def test_a_chats_next_turn_reuses_the_prompt_though_its_end_was_rewritten(served):
    prompt = served.tokens(40)
    served.run(sampled(prompt, 5))
    (second,) = served.run(sampled(prompt := prompt[:-4] + served.tokens(20), 5))
    assert second.cached >= 40 - 8
    (third,) = served.run(sampled(prompt + second.ids + served.tokens(9), 5))
    assert third.cached == len(prompt) + 4


def test_each_beam_computes_only_its_last_token(served):
    beams = [served.tokens(20)]
    for step in range(5):
        jobs = [Job(ids, 0, scoring=Scoring(start=len(ids), next=3)) for ids in beams]
        outcomes = served.run(*jobs)
        assert not step or {each.cached for each in outcomes} == {len(beams[0]) - 1}
        pairs = zip(beams, outcomes, strict=True)
        beams = served.rng.sample([[*ids, t] for ids, each in pairs for t, _ in each.next], 3)


def test_sequences_that_branch_join_and_leave_at_random_are_exact(served):
    served.restart(
        cache_tokens=200, batch_tokens=24, snapshots=min(served.runner.capacity.snapshots, 5)
    )
    rng, driver, jobs, seen = served.rng, served.driver, {}, [served.tokens(30)]
    for seed in range(30):
        stem = rng.choice(seen[-4:])[:60]
        prompt = stem[: len(stem) - rng.choice([0, 0, 3, 11])] + served.tokens(
            rng.choice([0, 1, 9])
        )
        prompt = prompt or served.tokens(4)
        scoring = rng.choice([None, Scoring(start=rng.randint(1, len(prompt)), next=2)])
        job = sampled(prompt, rng.choice([1, 4, 12]), seed, scoring=scoring)
        jobs[key := driver.submit(job)] = job
        for _ in range(rng.randrange(6)):
            driver.scheduler.step()
        seen.append(prompt + driver.outcomes[key].ids)
        if rng.random() < 0.1:
            driver.scheduler.cancel(key)
            del jobs[key]
    driver.drain()
    for key, job in jobs.items():
        served.check(job, driver.outcomes[key])
    assert sum(bool(each.cached) for each in driver.outcomes.values()) > 10
