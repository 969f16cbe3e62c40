from collections import Counter

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.http import COMPLETIONS, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference, tokenizer

PROMPT = "Once upon a time, there was a"


def sampled_ids(engine, prompt=PROMPT, **fields):
    choices = engine.post(COMPLETIONS, prompt=prompt, return_token_ids=True, **fields)["choices"]
    return [tuple(choice["token_ids"]) for choice in choices]


def test_no_sampling_fields_means_the_models_own_distribution(engine):
    """An engine's own default, such as top_k 40 or temperature 0.8, would starve the tail."""
    ids = tokenizer(SMOL).encode("The")
    probabilities = np.exp(reference(SMOL).logprobs(ids)[-1])
    tail = np.argsort(-probabilities)[50:]
    share = probabilities[tail].sum()
    drawn = [choice[0] for choice in sampled_ids(engine, ids, n=160, max_tokens=1, seed=1)]
    assert abs(np.isin(drawn, tail).mean() - share) < 4 * np.sqrt(share * (1 - share) / 160) < share


def test_seeded_choices_all_differ_and_the_set_repeats(engine):
    first, again, other = (sampled_ids(engine, n=8, max_tokens=5, seed=seed) for seed in (7, 7, 8))
    assert first == again
    assert len({*first, *other}) == 16


def test_zero_is_a_value(engine):
    fields = {"max_tokens": 8, "seed": 0}
    assert sampled_ids(engine, **fields) == sampled_ids(
        engine, top_k=0, frequency_penalty=0, **fields
    )
    logprobs = engine.complete(PROMPT, max_tokens=2, logprobs=0, seed=0)["logprobs"]
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    assert logprobs["top_logprobs"] == [{token: value} for token, value in pairs]


@pytest.mark.parametrize(
    ("mode", "temperature"),
    [
        ("raw", 1.0),
        pytest.param(
            "temperature",
            0.6,
            marks=pytest.mark.declined("logprobs_mode", by=["llama_server", "vllm"]),
        ),
    ],
)
def test_a_sampled_tokens_logprob_follows_the_mode(engine, mode, temperature):
    fields = {"temperature": 0.6, "top_k": 5, "max_tokens": 6, "seed": 3, "return_token_ids": True}
    choice = engine.complete(PROMPT, logprobs=0, logprobs_mode=mode, **fields)
    expected = reference(SMOL).scores(choice["prompt_token_ids"] + choice["token_ids"], temperature)
    assert_close(choice["logprobs"]["token_logprobs"], expected[-6:])


@pytest.mark.declined("logprobs_mode", by=["llama_server", "vllm", "triton"])
def test_processed_logprobs_are_those_that_were_sampled_from(engine):
    fields = {"temperature": 0.6, "top_k": 3, "max_tokens": 1, "logprobs_mode": "processed"}
    (top,) = engine.complete(PROMPT, logprobs=3, **fields)["logprobs"]["top_logprobs"]
    logits = np.sort(reference(SMOL).logits(tokenizer(SMOL).encode(PROMPT))[-1])[::-1]
    assert_close(list(top.values()), log_softmax(logits[:3] / 0.6))


@pytest.mark.declined("logprobs_mode", by=["llama_server", "vllm", "triton"])
def test_minus_infinity_is_valid_json_and_leaves_prompt_scores_alone(engine):
    fields = {"top_k": 1, "logprobs_mode": "processed", "echo": True, "max_tokens": 1}
    logprobs = engine.complete(PROMPT, logprobs=3, **fields)["logprobs"]
    assert list(logprobs["top_logprobs"][-1].values()) == [0, -9999, -9999]
    assert_close(
        logprobs["token_logprobs"][1:-1], reference(SMOL).scores(tokenizer(SMOL).encode(PROMPT))
    )


@pytest.mark.parametrize(
    "narrow",
    [
        {"top_k": 1},
        {"top_p": 1e-6},
        pytest.param({"min_p": 1}, marks=pytest.mark.declined("min_p", by=["triton"])),
    ],
)
def test_a_filter_that_leaves_one_token_gives_the_greedy_text(engine, narrow):
    expected = reference(SMOL).greedy(tokenizer(SMOL).encode(PROMPT), 5)
    assert sampled_ids(engine, max_tokens=5, temperature=1.5, **narrow) == [tuple(expected)]


@pytest.mark.trained
def test_repetition_penalty_covers_prompt_and_output(engine):
    ids = tokenizer(SMOL).encode("one two one two one two")
    expected = reference(SMOL).greedy(ids, 8, repetition_penalty=1.8)
    assert expected != reference(SMOL).greedy(ids, 8)
    assert sampled_ids(engine, ids, max_tokens=8, temperature=0, repetition_penalty=1.8) == [
        tuple(expected)
    ]


@pytest.mark.declined("frequency_penalty", by=["llama_server", "triton"])
@pytest.mark.trained
def test_frequency_and_presence_penalties_count_the_output_only(engine):
    prompt, output = tokenizer(SMOL).encode("one two one two one two"), []
    for _ in range(8):
        logits = reference(SMOL).logits(prompt + output)[-1]
        for token, count in Counter(output).items():
            logits[token] -= 1.5 * count + 1
        output.append(int(logits.argmax()))
    fields = {"frequency_penalty": 1.5, "presence_penalty": 1, "max_tokens": 8, "temperature": 0}
    assert output != reference(SMOL).greedy(prompt, 8)
    assert sampled_ids(engine, prompt, **fields) == [tuple(output)]


@pytest.mark.declined("logit_bias", by=["triton"])
def test_logit_bias_steers_the_choice_and_leaves_raw_logprobs_alone(engine):
    fields = {"logit_bias": {"1000": 100}, "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
    choice = engine.complete(PROMPT, **fields)
    assert choice["token_ids"] == [1000]
    assert_close(
        choice["logprobs"]["token_logprobs"],
        reference(SMOL).scores([*choice["prompt_token_ids"], 1000])[-1:],
    )


@pytest.mark.declined("allowed_token_ids", by=["llama_server", "triton"])
def test_only_allowed_tokens_are_sampled(engine):
    (ids,) = sampled_ids(engine, allowed_token_ids=[1000, 2000], max_tokens=6)
    assert set(ids) <= {1000, 2000}


@pytest.mark.declined("bad_words", by=["vllm", "triton"])
@pytest.mark.trained
def test_a_bad_word_is_never_sampled(engine):
    fields = {"max_tokens": 6, "temperature": 0}
    assert "Paris" in engine.complete("The capital of France is", **fields)["text"]
    assert (
        "Paris"
        not in engine.complete("The capital of France is", bad_words=["Paris"], **fields)["text"]
    )


@pytest.mark.declined("min_tokens", by=["triton"])
@pytest.mark.trained
def test_min_tokens_holds_back_the_end_token(engine):
    messages, fields = (
        user("What is the capital of France?"),
        {"temperature": 0, "return_token_ids": True},
    )
    prompt = tokenizer(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    expected = reference(SMOL).greedy(prompt, 14, min_new_tokens=12)
    assert len(reference(SMOL).greedy(prompt, 14)) < 12
    assert engine.chat(messages, min_tokens=12, max_tokens=14, **fields)["token_ids"] == expected


def test_best_of_returns_the_likeliest_candidates(engine):
    fields = {"prompt": PROMPT, "max_tokens": 4, "seed": 5}
    candidates = engine.post(COMPLETIONS, n=4, logprobs=0, **fields)["choices"]
    candidates.sort(key=lambda choice: -np.mean(choice["logprobs"]["token_logprobs"]))
    reply = engine.post(COMPLETIONS, n=2, best_of=4, **fields)
    chosen = [(choice["index"], choice["text"], choice["logprobs"]) for choice in reply["choices"]]
    assert chosen == [(0, candidates[0]["text"], None), (1, candidates[1]["text"], None)]
    assert reply["usage"]["completion_tokens"] == 8


@pytest.mark.declined("typical_p", by=["vllm", "triton"])
def test_a_narrow_typical_p_keeps_the_token_nearest_to_the_entropy(engine):
    logprobs = reference(SMOL).logprobs(tokenizer(SMOL).encode(PROMPT), 0.8)[-1]
    nearest = np.abs(logprobs - (np.exp(logprobs) * logprobs).sum()).argmin()
    assert nearest != logprobs.argmax()
    assert sampled_ids(engine, max_tokens=1, temperature=0.8, typical_p=1e-9) == [(nearest,)]


@pytest.mark.declined("temperature", by=["vllm"])
def test_a_tiny_temperature_is_not_raised(engine):
    expected = reference(SMOL).greedy(tokenizer(SMOL).encode(PROMPT), 4)
    assert sampled_ids(engine, max_tokens=4, temperature=1e-4) == [tuple(expected)]


def test_choices_without_a_seed_differ(engine):
    assert len(set(sampled_ids(engine, n=3, max_tokens=12))) == 3


@pytest.mark.declined("logit_bias", by=["triton"])
@pytest.mark.parametrize(
    "token", [0, 120, 10813], ids=["control", "stray byte", "half a character"]
)
def test_any_token_can_be_sampled_again_and_again_with_its_logprob(engine, token):
    fields = {"logit_bias": {token: 100}, "max_tokens": 5, "logprobs": 1, "return_token_ids": True}
    choice = engine.complete([504], **fields)
    assert (choice["token_ids"], choice["finish_reason"]) == ([token] * 5, "length")
    assert_close(choice["logprobs"]["token_logprobs"], reference(SMOL).scores([504] + [token] * 5))
