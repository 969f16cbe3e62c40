"""Each strategy on real models, against transformers 5, or 4 where only that has it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.gateway import serving
from tests.support.http import CHAT, COMPLETIONS, LOGPROBS, joined, user
from tests.support.parts import SMOL, T5, hub_model
from tests.support.references.answer_cache import remembered
from tests.support.references.decoding import assert_as_transformers, assert_same, choices, expected
from tests.support.references.forward_pass import assert_close, reference, tokenizer
from tests.support.references.older_transformers import generate, generate_all

pytestmark = pytest.mark.engines("local")

STORY, TASK = "Once upon a time, there was a", "translate English to German: How old are you?"
PROMPTS = {SMOL: STORY, T5: TASK}
OLDER = {
    "groups": {
        "num_beams": 4,
        "num_beam_groups": 2,
        "diversity_penalty": 1.0,
        "num_return_sequences": 4,
    },
    "contrastive": {"penalty_alpha": 0.6, "top_k": 4, "repetition_penalty": 1.1},
}


def ids_of(name, text=None):
    return tokenizer(name).encode(text or PROMPTS[name])


@pytest.fixture(scope="module")
def t5():
    with serving(hub_model(T5)) as gateway:
        yield gateway


@pytest.fixture(params=[SMOL, T5])
def served(request):
    name = request.param
    return name, request.getfixturevalue("t5" if name == T5 else "transformers_gateway")


def forced(name):
    words = [" dragon", " castle", " old king"] if name == SMOL else ["Sie", "Jahre", "mein Herr"]
    first, *others = (tokenizer(name).encode(word, add_special_tokens=False) for word in words)
    return {"num_beams": 4, "force_words_ids": [first, others]}


def contains(ids, phrase):
    """Return whether the phrase's ids come in a row, each one whole: 12 is not in 3125."""
    return any(ids[at : at + len(phrase)] == phrase for at in range(len(ids)))


@pytest.fixture(scope="module")
def older():
    cases = {
        (name, kind): (hub_model(name), ids_of(name), {"max_new_tokens": 12, **options})
        for name in PROMPTS
        for kind, options in {**OLDER, "forced": forced(name)}.items()
    }
    return dict(zip(cases, remembered(generate_all)(list(cases.values())), strict=True))


@pytest.mark.parametrize("kind", OLDER)
def test_group_and_contrastive_search_are_those_of_transformers_4(served, older, kind):
    name, gateway = served
    assert_same(choices(gateway, ids_of(name), max_tokens=12, **OLDER[kind]), older[name, kind])


def test_constrained_search_has_its_words_and_scores_no_worse_than_transformers_4(served, older):
    name, gateway = served
    (choice,) = choices(gateway, ids_of(name), max_tokens=12, **forced(name))
    first, others = forced(name)["force_words_ids"]
    assert contains(choice["token_ids"], first)
    assert any(contains(choice["token_ids"], phrase) for phrase in others)
    assert choice["score"] >= older[name, "forced"][1][0] - 1e-3


def test_every_route_searches_alike_and_a_stop_string_ends_a_beam(transformers_gateway):
    gateway, fields = transformers_gateway, {"num_beams": 3, "n": 2, "max_tokens": 8, "stop": "."}
    fields |= {"force_words": [["pear", "plum"]]}
    phrases = [ids_of(SMOL, word) for word in ("pear", " pear", "plum", " plum")]
    reply = gateway.post(CHAT, messages=user("Name a fruit."), return_token_ids=True, **fields)
    ids, wanted = reply["prompt_token_ids"], [each["token_ids"] for each in reply["choices"]]
    for choice in reply["choices"]:
        text = choice["message"]["content"]
        assert ("pear" in text or "plum" in text) and "." not in text
        assert any(contains(choice["token_ids"], phrase) for phrase in phrases)
    assert reply["usage"]["completion_tokens"] == sum(map(len, wanted))
    chunks = gateway.stream(COMPLETIONS, prompt=ids, return_token_ids=True, **fields)
    assert [joined(chunks, index)["token_ids"] for index in (0, 1)] == wanted
    native = gateway.post("/generate", input_ids=ids, sampling_params=fields)
    assert [each["output_ids"] for each in native] == wanted
    assert_close([e["meta_info"]["score"] for e in native], [e["score"] for e in reply["choices"]])


@pytest.mark.parametrize("negative", [None, "It was a dark and stormy night, and a"])
def test_guidance_is_transformers_own_with_raw_logprobs(local, negative):
    ids, options = ids_of(SMOL), {"guidance_scale": 2.5, "repetition_penalty": 1.2}
    against = {"negative_prompt_ids": torch.tensor([ids_of(SMOL, negative)])} if negative else {}
    wanted = generate(reference(SMOL).model, ids, max_new_tokens=8, **options, **against)
    fields = {"temperature": 0, "max_tokens": 8, "logprobs": 0, "negative_prompt": negative}
    for choice in choices(local, [ids] * 9, **fields, **options):
        assert_same([choice], wanted)
    values = reference(SMOL).scores(ids + choice["token_ids"])[len(ids) - 1 :]
    assert_close(choice["logprobs"]["token_logprobs"], values)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 20},
        {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 20},
        {"num_beams": 3, "min_length": 12, "no_repeat_ngram_size": 2, "max_new_tokens": 14},
        {
            "forced_bos_token_id": 625,
            "begin_suppress_tokens": [436],
            "max_length": 6,
            "max_new_tokens": None,
        },
        {"encoder_no_repeat_ngram_size": 1, "num_beams": 2},
        {"bos_token_id": 625},
        {"repetition_penalty": 1.5, "encoder_repetition_penalty": 1.8},
    ],
    ids=str,
)
def test_an_encoder_decoder_model_generates_as_in_transformers(t5, options):
    assert_as_transformers(t5, T5, ids_of(T5), **options)


def test_its_batches_streams_text_and_usage_are_right(t5):
    prompts = [TASK, "What is the capital of France?", "summarize: " + "Cats sleep a lot. " * 9]
    fields = {"temperature": 0, "max_tokens": 16, "logprobs": 0, "return_token_ids": True}

    def ask(prompt):
        chunks = t5.stream(
            COMPLETIONS, prompt=prompt, stream_options={"include_usage": True}, **fields
        )
        return joined(chunks), chunks[-1]["usage"]

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(ask, prompts * 3))
    for prompt, (choice, usage) in zip(prompts * 3, replies, strict=True):
        ids = ids_of(T5, prompt)
        (output,), _ = expected(T5, tuple(ids), json.dumps({"max_new_tokens": 16}))
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, output)
        assert choice["text"] == tokenizer(T5).decode(output, skip_special_tokens=True)
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(ids), len(output))
        assert_close(choice["logprobs"]["token_logprobs"], labelled(ids, output))


def labelled(ids, labels):
    with torch.no_grad():
        logits = reference(T5).model(torch.tensor([ids]), labels=torch.tensor([labels])).logits
    return logits[0].log_softmax(-1)[range(len(labels)), labels]


def test_it_scores_continuations_given_a_prompt_and_refuses_to_score_the_prompt(t5):
    ids, answers = ids_of(T5), ["Wie alt sind Sie?", "Ja"]
    for answer, result in zip(answers, t5.score(prompt=TASK, continuations=answers), strict=True):
        labels = tokenizer(T5).encode(answer, add_special_tokens=False)
        assert result["token_ids"] == ids + labels
        assert result["mask"] == [0] * len(ids) + [1] * len(labels)
        assert result["logprobs"][: len(ids)] == [None] * len(ids)
        assert_close(result["logprobs"][len(ids) :], labelled(ids, labels))
    ((likeliest,),) = [each["next"] for each in t5.score(prompt=TASK, next=1)]
    assert_close([likeliest["logprob"]], labelled(ids, [likeliest["id"]]))
    assert t5.refused(LOGPROBS, prompt=TASK)["param"] == "continuations"
    assert t5.refused(COMPLETIONS, prompt=TASK, echo=True)["param"] == "echo"
    assert t5.complete([5] * 512, max_tokens=2)
    assert t5.refused(COMPLETIONS, prompt=[5] * 513)["code"] == "context_length_exceeded"
