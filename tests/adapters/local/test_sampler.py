import random

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from scipy import stats
from scipy.special import softmax

from tokenport_adapters.errors import EngineError, JobRefused
from tokenport_adapters.local.sampling.batch_sampler import SampleRequest, sample_batch
from tokenport_adapters.local.sampling.host_sampler import sample_on_host
from tokenport_adapters.local.sampling.logprobs import alternatives, check_logits, score
from tokenport_adapters.local.sampling.sampler import draw, exponentials
from tokenport_adapters.local.worker.sequence import SamplingResources, Sequence
from tokenport_adapters.protocol import Job, Sampling

pytestmark = pytest.mark.quick

SIZE = 700
PROMPT, OUTPUT = [3, 5, 5, 9], [11, 3, 11]
# The sampler takes tensors as they are on a GPU.
LIBRARIES = pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["numpy", "torch"])
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
    "encoder_no_repeat_ngram_size": lambda size: transformers.EncoderNoRepeatNGramLogitsProcessor(
        size, torch.tensor([PROMPT])
    ),
    "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
    "bad_words_ids": lambda words: transformers.NoBadWordsLogitsProcessor(list(map(list, words))),
    "sequence_bias": lambda pairs: transformers.SequenceBiasLogitsProcessor(dict(pairs)),
    "encoder_repetition_penalty": lambda penalty: (
        transformers.EncoderRepetitionPenaltyLogitsProcessor(penalty, torch.tensor([PROMPT]))
    ),
    "exponential_decay_length_penalty": lambda decay: transformers.ExponentialDecayLengthPenalty(
        decay, 2, len(PROMPT)
    ),
    "bad_words": lambda words: transformers.NoBadWordsLogitsProcessor(
        [list(word) for word in words]
    ),
    "logit_bias": lambda pairs: transformers.SequenceBiasLogitsProcessor(
        {(t,): b for t, b in pairs}
    ),
}
SETTINGS = [
    {"repetition_penalty": 1.7},
    {"temperature": 0.4},
    {"min_p": 0.05},
    {"top_k": 17},
    {"top_k": 10 * SIZE},
    {"top_p": 0.8},
    {"top_p": 0.0},
    {"top_p": 0.9999},
    {"typical_p": 0.5},
    {"epsilon_cutoff": 0.003},
    {"epsilon_cutoff": 0.99},
    {"eta_cutoff": 0.01},
    {"bad_words": ((20,), (11, 21), (3, 11, 22), (4, 23))},
    {"logit_bias": ((7, 2.5), (8, -4.0))},
    *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 20)),
    {"encoder_no_repeat_ngram_size": 1},
    {"suppress_tokens": (0, 699)},
    {"bad_words_ids": ((20,), (9, 11, 3, 11, 22), (4, 23))},
    {"sequence_bias": (((7,), 200.0), ((11, 7), -199.0), ((9, 11, 3, 11, 8), 2.0), ((4, 9), 5.0))},
    {"encoder_repetition_penalty": 1.8, "repetition_penalty": 1.2},
    *({"exponential_decay_length_penalty": (start, 1.6)} for start in (0, 2, 3)),
    # Written in the order in which they apply.
    {
        "logit_bias": ((5, 6.0),),
        "repetition_penalty": 1.3,
        "temperature": 1.4,
        "min_p": 0.002,
        "top_k": 90,
        "top_p": 0.95,
        "typical_p": 0.9,
        "epsilon_cutoff": 0.004,
        "eta_cutoff": 0.02,
    },
]


def sample(logits, job, output):
    step = Sequence(0, replace(job, output=tuple(output)), SamplingResources()).sample(
        logits, logits
    )
    return step.ids[0], *step.logprobs


def random_logits(seed):
    generator = np.random.default_rng(seed)
    return (generator.normal(size=SIZE) * generator.uniform(0.5, 4)).astype(np.float32)


def processed(logits, **settings):
    job = Job(PROMPT, 9, sampling=Sampling(**settings), logprobs=SIZE, logprobs_mode="processed")
    job = replace(job, eos_ids=(2,))
    return np.array([value for _, value in sorted(sample(logits, job, OUTPUT)[1].top)])


@LIBRARIES
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_filter_equals_transformers_own_processor(settings, convert):
    for seed in range(20):
        scores = torch.tensor(random_logits(seed), dtype=torch.float64)[None]
        for name, value in settings.items():
            scores = PROCESSORS[name](value)(torch.tensor([PROMPT + OUTPUT]), scores)
        actual = processed(convert(random_logits(seed)), **settings)
        np.testing.assert_allclose(actual, scores[0].log_softmax(0), atol=1e-9)


def test_one_batch_with_every_setting_equals_transformers_own_processors():
    shape = {"logprobs": SIZE, "logprobs_mode": "processed", "eos_ids": (2,)}
    jobs = [Job(PROMPT, 9, sampling=Sampling(**each), **shape) for each in SETTINGS]
    for seed in range(10):
        logits = torch.tensor(np.stack([random_logits(seed + at) for at in range(len(jobs))]))
        results = sample_batch(logits, [SampleRequest(job, OUTPUT) for job in jobs])
        for settings, row, (_, logprob) in zip(SETTINGS, logits, results, strict=True):
            scores = row.double()[None]
            for name, value in settings.items():
                scores = PROCESSORS[name](value)(torch.tensor([PROMPT + OUTPUT]), scores)
            actual = [value for _, value in sorted(logprob.top)]
            np.testing.assert_allclose(actual, scores[0].log_softmax(0), atol=1e-9)


def random_request(chance, seed):
    settings = {**chance.choice(SETTINGS), **chance.choice(SETTINGS), "frequency_penalty": 0.2}
    settings |= chance.choice([{}, {"temperature": 0}, {"allowed_token_ids": (30, 31, 699)}])
    mode = chance.choice(["raw", "temperature", "processed"])
    shape = {"logprobs": chance.choice([None, 0, 1, 5]), "chosen_ids": (4, 9)[: seed % 3]}
    job = Job(PROMPT, 9, sampling=Sampling(**settings), seed=seed, logprobs_mode=mode, **shape)
    return SampleRequest(job, OUTPUT[: chance.randrange(4)])


@pytest.mark.parametrize("seed", range(40))
def test_a_batch_gives_the_tokens_and_alternatives_of_one_row_at_a_time(seed):
    chance, count = random.Random(seed), 1 + seed % 16
    # Rounded logits have ties, at the filters' edges too.
    rows = np.stack([random_logits(99 * seed + at).round(seed % 4) for at in range(count)])
    requests = [random_request(chance, 99 * seed + at) for at in range(count)]
    results = sample_batch(torch.tensor(rows), requests)
    for row, (job, output, _), (token, logprob) in zip(rows, requests, results, strict=True):
        expected_token, *expected = sample(row, job, output)
        assert (token, logprob is None) == (expected_token, not expected)
        for each in expected:
            assert (logprob.value, logprob.rank) == pytest.approx((each.value, each.rank), abs=1e-5)
            for name in ("top", "chosen"):
                np.testing.assert_allclose(getattr(logprob, name), getattr(each, name), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_narrowing_the_vocabulary_first_changes_no_token(seed):
    chance = random.Random(seed)
    for number in range(99 * seed, 99 * seed + 60):
        job, output, _ = random_request(chance, number)
        filters = {"top_p": chance.choice([0.0, 0.5, 0.9, 0.999999]), "min_p": 0.02, "top_k": 40}
        more = dict(chance.sample(sorted(filters.items()), chance.randrange(3)))
        job = replace(job, logprobs_mode="raw", sampling=replace(job.sampling, **more))
        row = (random_logits(number) * chance.choice([0.1, 1, 4])).round(seed % 4)
        token, logprob = sample_on_host(row, SampleRequest(job, output))
        assert [token, *filter(None, [logprob])] == list(sample(row, job, output))


def test_the_noise_is_philoxs_stream_for_the_seed_and_the_position():
    for seed, position, count in [(2**64 - 1, 0, 7), (5, 9, 300), (5, 9, 3), (0, 2**40, 1)]:
        bits = np.random.Philox(key=np.array([seed, position], np.uint64)).random_raw(count)
        expected = -np.log(((bits >> np.uint64(12)) + 0.5) / 2**52)
        assert exponentials(seed, position, count).tolist() == expected.tolist()


def test_a_row_that_cannot_be_sampled_fails_alone():
    rows = torch.tensor(np.stack([random_logits(0)] * 4))
    rows[0, 5], job = np.nan, Job(PROMPT, 9, sampling=Sampling(top_p=0.9), logprobs=3)
    masks = [None, np.ones(SIZE, bool), np.arange(SIZE) != 77, None]
    results = sample_batch(rows, [SampleRequest(job, [], each) for each in masks])
    assert "NaN" in str(results[0]) and "no token" in str(results[1])
    forgiving = replace(job, sampling=Sampling(temperature=0, remove_invalid_values=True))
    assert sample_batch(rows[:1], [SampleRequest(forgiving, [])])[0][0] == rows[1].argmax()
    assert [each[0] for each in results[2:]] == [77, sample(random_logits(0), job, [])[0]]


@LIBRARIES
def test_frequency_and_presence_penalties_follow_openais_formula(convert):
    expected = random_logits(0).astype(float)
    expected[11] -= 2 * 0.5 + 0.25
    expected[3] -= 1 * 0.5 + 0.25
    actual = processed(convert(random_logits(0)), frequency_penalty=0.5, presence_penalty=0.25)
    np.testing.assert_allclose(np.exp(actual), softmax(expected), atol=1e-12)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits, trials = np.random.default_rng(1).normal(size=300), 20_000
    keys = ((n, 0) if varying == "seed" else (5, n) for n in range(trials))
    counts = np.bincount([draw(logits, *key) for key in keys], minlength=300)
    assert stats.chisquare(counts, softmax(logits) * trials).pvalue > 0.001


def test_an_excluded_token_is_never_drawn():
    logits = np.full(1000, -np.inf)
    logits[[0, 500, 999]] = 0
    assert {draw(logits, seed, 0) for seed in range(2000)} == {0, 500, 999}


def test_a_draw_is_the_same_on_either_library_with_rounding_and_with_a_padded_vocabulary():
    for seed in range(200):
        logits = random_logits(seed).astype(float)
        rounded = logits + np.random.default_rng(seed).normal(size=SIZE) * 1e-5
        variants = (logits, torch.tensor(logits), rounded, np.append(logits, [-np.inf] * 300))
        assert len({draw(variant, seed, 3) for variant in variants}) == 1


@pytest.mark.parametrize("temperature", [5e-324, 1e-9])
def test_a_tiny_temperature_is_greedy(temperature):
    job = Job(PROMPT, 9, sampling=Sampling(temperature=temperature, top_p=0.9))
    with np.errstate(over="ignore"):
        assert sample(random_logits(0), job, [])[0] == random_logits(0).argmax()


@LIBRARIES
def test_the_logits_are_left_as_they_were(convert):
    logits = convert(random_logits(0))
    processed(logits, top_k=3, allowed_token_ids=(1, 2, 3, 4), repetition_penalty=2)
    np.testing.assert_array_equal(logits, random_logits(0))


def test_masks_that_leave_no_token_refuse_the_job():
    job = Job(PROMPT, 9, sampling=Sampling(allowed_token_ids=(2,), min_tokens=1), eos_ids=(2,))
    with pytest.raises(JobRefused, match="no token"):
        sample(random_logits(0), job, [])


@LIBRARIES
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_is_an_engine_error(convert, value):
    with pytest.raises(EngineError, match="NaN"):
        check_logits(convert(np.array([[0, 1], [0, value]], dtype=np.float32)))


@LIBRARIES
def test_scores_ranks_and_alternatives_equal_torchs(convert):
    rows, tokens = np.stack([random_logits(seed) for seed in range(40)]), list(range(40))
    expected = (torch.tensor(rows) / 0.5).log_softmax(-1)
    for token, entry, row in zip(
        tokens, score(convert(rows), tokens, 3, 0.5), expected, strict=True
    ):
        assert entry.value == pytest.approx(row[token].item(), abs=1e-4)
        assert entry.rank == row.argsort(descending=True).tolist().index(token) + 1
        assert [other for other, _ in entry.top] == row.topk(3).indices.tolist()


@LIBRARIES
@pytest.mark.parametrize("count", [1, 2, 5, 40, SIZE, SIZE + 1])
def test_of_equal_alternatives_the_lower_ids_are_listed(convert, count):
    rows = np.stack([random_logits(seed) for seed in range(20)]).round()
    rows[0, 3:] = -np.inf
    listed = [[token for token, _ in row] for row in alternatives(convert(rows), count)]
    assert listed == np.argsort(-rows, kind="stable")[:, :count].tolist()
