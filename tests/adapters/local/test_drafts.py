"""The scheduler's drafts change no output, keep within its limits, and stop where they lose."""

import random
import zlib

import pytest

from tests.support.engines.drive import Driver
from tests.support.engines.toy_runner import (
    GREEDY,
    SIZE,
    ToyRunner,
    check,
    logits_after,
    random_job,
)
from tokenport_adapters.local.drafts.draft_model import ModelDrafter
from tokenport_adapters.local.drafts.ngram import NgramDrafter
from tokenport_adapters.local.drafts.speculator import DraftRequest, Speculator
from tokenport_adapters.local.worker.sequence import SamplingResources, Sequence
from tokenport_adapters.protocol import EngineInfo, Job, Sampling

pytestmark = pytest.mark.quick


class ToyDraft(ToyRunner):
    """A model that is sure of itself, and has the served one's logits at a share of positions."""

    info = EngineInfo(1000, SIZE, "float32")

    def __init__(self, share_right, sharpness=100, **sizes):
        super().__init__(**sizes)
        self.share_right, self.sharpness = share_right, sharpness

    def logits(self, tokens, chunk):
        is_right = zlib.crc32(bytes(tokens)) % 100 < 100 * self.share_right
        return logits_after(tokens) * self.sharpness * (1 if is_right else -1)


def drafting(share_right, sharpness=100, **sizes):
    drafter = ModelDrafter(ToyDraft(share_right, sharpness, **sizes), SIZE)
    return Driver(ToyRunner(**sizes), Speculator(drafter, 12))


@pytest.mark.parametrize("seed", range(20))
def test_random_jobs_give_their_own_outputs_under_any_limits(seed, caplog):
    rng = random.Random(seed)
    sizes = {"slots": rng.choice([1, 3, 8]), "cache_tokens": rng.choice([64, 90, 1000])}
    driver, jobs = drafting(0.8, **sizes, batch_tokens=rng.choice([8, 16, 64])), {}
    for _ in range(25):
        job = random_job(rng)
        jobs[driver.submit(job)] = job
        for _ in range(rng.choice([0, 1, 4, 20])):
            driver.scheduler.step()
    driver.drain()
    for key, job in jobs.items():
        check(job, driver.outcomes[key])
    assert any(0 < each.accepted < each.drafted for each in driver.outcomes.values())
    assert not caplog.records


def test_a_draft_model_with_the_same_logits_draws_the_same_tokens():
    job = Job([1, 2], 60, sampling=Sampling(top_k=20, frequency_penalty=0.5), seed=5)
    (plain,), (drafted,) = Driver(ToyRunner()).run([job]), drafting(1, sharpness=1).run([job])
    assert drafted.ids == plain.ids
    assert drafted.accepted == drafted.drafted > 20


def test_good_drafts_grow_and_poor_ones_become_rare():
    job = Job([1, 2], 300, sampling=GREEDY)
    runner = ToyRunner()
    Driver(runner, Speculator(ModelDrafter(ToyDraft(1), SIZE), 12)).run([job])
    assert len(runner.batches) < 30
    (outcome,) = drafting(0).run([job])
    assert outcome.accepted == 0 < outcome.drafted < 30


def test_a_full_batch_gets_no_drafts():
    jobs = [Job([at], 20, sampling=GREEDY) for at in range(4)]
    assert not any(each.drafted for each in drafting(1, slots=4).run(jobs))
    assert all(each.accepted for each in drafting(1, slots=8).run(jobs))


def test_a_draft_model_that_fails_fails_no_sequence(caplog):
    (draft := ToyDraft(1)).logits = None
    job = Job([1, 2], 10, sampling=GREEDY, eos_ids=(7,))
    check(job, *Driver(ToyRunner(), Speculator(ModelDrafter(draft, SIZE), 12)).run([job]))
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("encoder", "tokens", "expected"),
    [
        ((), [1, 2, 3, 4, 5, 9, 1, 2, 3], [4, 5, 9]),
        ((), [1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 1, 2, 3], [5, 6, 7]),
        ((), [*range(9), 3, 4, 5, 99, *range(6)], [6, 7, 8, 3, 4, 5, 99]),
        ((1, 2, 3, 4, 5, 6), [0, 1, 2, 3], [4, 5, 6]),
        ((), [1, 2, 3], []),
        # These have the bytes of the last three ids, but not at the start of an id.
        ((), [256, 512, 768, 0, 9, 1, 2, 3], []),
    ],
)
def test_lookup_takes_what_followed_the_longest_and_latest_match(encoder, tokens, expected):
    sequence = Sequence(0, Job(tokens, 99, encoder=encoder), SamplingResources())
    assert NgramDrafter().draft([DraftRequest(sequence, 0, 12)]) == [expected]
