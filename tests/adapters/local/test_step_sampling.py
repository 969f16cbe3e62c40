"""With logits that are tensors, as on a GPU, the scheduler samples a whole step at once."""

import random
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.engines.drive import Driver
from tests.support.engines.toy_runner import ToyRunner, check, random_job
from tokenport_adapters.local.drafts.ngram import NgramDrafter
from tokenport_adapters.local.drafts.speculator import Speculator
from tokenport_adapters.protocol import Job, Sampling

pytestmark = pytest.mark.quick

SETTINGS = [
    {"temperature": 0, "repetition_penalty": 1.2},
    {"top_k": 5, "min_p": 0.01, "frequency_penalty": 0.1, "logit_bias": ((3, 1.0),)},
    {"top_p": 0.9, "typical_p": 0.9, "epsilon_cutoff": 0.001, "eta_cutoff": 0.001},
    {"allowed_token_ids": (1, 2), "exponential_decay_length_penalty": (1, 1.1)},
]
READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# The shape of what these give depends on values, which the host must first fetch.
READS |= {"__array__", "nonzero", "masked_select", "unique"}


class TensorRunner(ToyRunner):
    def forward(self, chunks):
        return [torch.from_numpy(each) for each in super().forward(chunks)]


@dataclass
class HostReads(TorchFunctionMode):
    """Lists the calls that would make the host wait for a GPU's values."""

    calls: list = field(default_factory=list)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        indexes = index if isinstance(index, tuple) else (index,)
        by_mask = any(torch.is_tensor(each) and each.dtype == torch.bool for each in indexes)
        if name in READS or by_mask or (name == "where" and len(args) == 1):
            self.calls.append(name)
        return function(*args, **(kwargs or {}))


def jobs(count):
    job = partial(Job, max_tokens=30, eos_ids=(49,))
    return [
        job([at], sampling=Sampling(**SETTINGS[at % 4]), seed=at, logprobs=at % 6)
        for at in range(count)
    ]


def test_a_step_of_16_sequences_has_one_transfer_to_the_host():
    driver = Driver(runner := TensorRunner(slots=16))
    for job in jobs(16):
        driver.submit(job)
    for _ in range(3):
        with HostReads() as reads:
            driver.scheduler.step()
        assert reads.calls == ["tolist"]
    assert len(runner.batches[0]) == 16


@pytest.mark.parametrize("has_drafts", [False, True])
def test_a_seed_gives_the_same_tokens_as_on_the_host(has_drafts):
    speculator = Speculator(NgramDrafter(), 12) if has_drafts else None
    actual = Driver(TensorRunner(slots=16), speculator).run(jobs(8))
    assert [x.ids for x in actual] == [x.ids for x in Driver(ToyRunner(slots=16)).run(jobs(8))]
    assert any(each.accepted for each in actual) == has_drafts


@pytest.mark.parametrize("seed", range(10))
def test_jobs_that_also_score_or_are_preempted_give_their_own_outputs(seed):
    rng = random.Random(seed)
    mixed = [random_job(rng) for _ in range(25)]
    outcomes = Driver(TensorRunner(cache_tokens=90, batch_tokens=8)).run(mixed)
    for job, outcome in zip(mixed, outcomes, strict=True):
        check(job, outcome)
