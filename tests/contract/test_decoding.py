"""Beam search and transformers' other parameters, against its `generate`, on every engine."""

from functools import cache
from itertools import pairwise

import pytest

from tests.support.failover import llamacpp_spare
from tests.support.gateway import attached
from tests.support.parts import SMOL
from tests.support.references.decoding import assert_as_transformers, choices
from tests.support.references.forward_pass import assert_close, reference

# "The capital of France is", and then " Paris", "." and " the".
IDS, PARIS, STOP, THE = [504, 3575, 282, 4649, 314], 7042, 30, 260
TIGHT = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "bad_words_ids": [[314, PARIS]]}


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 3},
        {"eos_token_id": [STOP], "length_penalty": 0.5, "num_return_sequences": 2},
        {**TIGHT, "sequence_bias": [[[314, 3000], 9.0]], "max_new_tokens": 5},
    ],
    ids=["plain", "ending", "ruled"],
)
def test_beam_search_gives_transformers_sequences_and_scores(engine, options):
    assert_as_transformers(engine, SMOL, IDS, num_beams=3, **{"max_new_tokens": 6, **options})


def beam_sample(gateway):
    fields = {"num_beams": 2, "n": 2, "do_sample": True, "top_k": 8, "temperature": 1.5, "seed": 3}
    return choices(gateway, IDS, max_tokens=4, logprobs=1, **fields)


@cache
def beam_sample_on_llamacpp():
    with attached(llamacpp_spare()) as gateway:
        return beam_sample(gateway)


def test_a_seeded_beam_sample_has_true_logprobs_and_is_the_same_everywhere(engine):
    ours, theirs = beam_sample(engine), beam_sample_on_llamacpp()
    assert [each["token_ids"] for each in ours] == [each["token_ids"] for each in theirs]
    for choice in ours:
        values = reference(SMOL).scores(IDS + choice["token_ids"])[len(IDS) - 1 :]
        assert_close(choice["logprobs"]["token_logprobs"], values)
        assert_close(choice["score"], values.mean() / 1.5)


def test_forced_words_come_though_no_engine_lists_them(engine):
    fields = {"num_beams": 2, "max_tokens": 5, "force_words_ids": [[3000, 4000]]}
    (choice,) = choices(engine, IDS, **fields)
    ids = choice["token_ids"]
    assert (3000, 4000) in pairwise(ids)
    assert_close(choice["score"], reference(SMOL).scores(IDS + ids)[len(IDS) - 1 :].mean())


@pytest.mark.declined("bad_words_ids", "begin_suppress_tokens", by=["vllm", "triton"])
def test_bans_and_biases_over_several_tokens(engine):
    options = {"begin_suppress_tokens": [THE], "suppress_tokens": [STOP], **TIGHT}
    assert_as_transformers(engine, SMOL, IDS, sequence_bias=[[[282, 3000], 20.0]], **options)


@pytest.mark.declined("forced_decoder_ids", "forced_eos_token_id", by=["triton"])
@pytest.mark.trained
def test_forced_tokens_stand_where_they_are_told_and_keep_their_true_logprobs(engine):
    fields = {"forced_decoder_ids": [[len(IDS) + 1, 3000]], "forced_eos_token_id": 2}
    (choice,) = choices(engine, IDS, temperature=0, max_tokens=5, logprobs=0, **fields)
    ids = [PARIS, 3000, *reference(SMOL).greedy([*IDS, PARIS, 3000], 2), 2]
    assert (choice["token_ids"], choice["finish_reason"]) == (ids, "stop")
    values = reference(SMOL).scores(IDS + ids)[len(IDS) - 1 :]
    assert_close(choice["logprobs"]["token_logprobs"], values)


@pytest.mark.declined("eos_token_id", by=["triton"])
def test_other_end_tokens_and_a_length_that_counts_the_prompt(engine):
    assert_as_transformers(engine, SMOL, IDS, max_length=9, max_new_tokens=None)
    assert_as_transformers(engine, SMOL, IDS, eos_token_id=[STOP])
