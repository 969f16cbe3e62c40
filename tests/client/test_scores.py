"""Perplexity, batches and alternatives on a small real model, against lm-eval and transformers."""

import json
import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors
from typer.testing import CliRunner

from tests.support.gateway import serving
from tests.support.http import user
from tests.support.parts import SMOL, cached
from tests.support.references.answer_cache import recipe_digest
from tests.support.references.forward_pass import TEXTS, assert_close, tokenizer
from tests.support.references.rolling_perplexity import lm_eval_figures
from tests.support.references.weights import IDS, checkpoint, checkpoint_reference
from tokenport.cli.commands import app
from tokenport.client import (
    AsyncClient,
    Client,
    Conversation,
    Experience,
    convert_api_output_to_experience,
)

CONTEXT = 80
DOCUMENTS = ["\n".join(TEXTS * 2) + "\n", " A short one."]
BRIEF = {"max_tokens": 4, "seed": 1}


def with_bos():
    """The small model, with a tokenizer that puts BOS before a text, as Llama's does."""

    def build(folder):
        shutil.copytree(checkpoint(0), folder, dirs_exist_ok=True)
        backend = Tokenizer.from_file(str(file := folder / "tokenizer.json"))
        bos = [("<|im_start|>", 1)]
        backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, bos)
        file.unlink()
        backend.save(str(file))

    return cached(f"{checkpoint(0).name}-bos-{recipe_digest(build)}", build)


@pytest.fixture(scope="module")
def gateway():
    model = {"source": str(with_bos()), "context_length": CONTEXT}
    with serving(config={"models": {"small": model}}) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with Client(gateway.url, "small", enable_history=True) as client:
        yield client


def assert_figures(result, arguments):
    expected = lm_eval_figures(with_bos(), DOCUMENTS, arguments)
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result["sum_logprob"] == pytest.approx(expected["sum_logprob"], abs=0.005)
    per_token = math.exp(-expected["sum_logprob"] / result["tokens"])
    assert result["perplexity"] == pytest.approx(per_token, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "arguments", "specials"),
    [
        ((), f"max_length={CONTEXT - 1},add_bos_token=False", 0),
        (("--window=7", "--batch-size=3"), "max_length=7,add_bos_token=False", 0),
        ((f"--window={CONTEXT}", "--add-special-tokens"), f"max_length={CONTEXT}", 1),
    ],
)
def test_the_command_gives_lm_evals_figures(gateway, tmp_path, flags, arguments, specials):
    files = [tmp_path / "a.txt", tmp_path / "b.md"]
    files[0].write_text(DOCUMENTS[0], "utf-8-sig", newline="\r\n")
    files[1].write_text(DOCUMENTS[1], "utf-16")
    command = ["perplexity", *map(str, files), "--url", gateway.url, "--json", *flags]
    run = CliRunner().invoke(app, command, catch_exceptions=False)
    assert run.exit_code == 0, run.output
    assert_figures(result := json.loads(run.stdout), arguments)
    tokens = sum(len(tokenizer(SMOL).encode(text)) + specials for text in DOCUMENTS)
    assert result["tokens"] == tokens > 2 * CONTEXT
    assert run.stderr.endswith(f"{tokens}/{tokens} tokens\n")


@pytest.mark.parametrize(("window", "stride"), [(16, 5), (CONTEXT, 50), (1, 1)])
async def test_overlapping_windows_are_those_of_lm_eval(gateway, window, stride):
    from lm_eval.utils import get_rolling_token_windows

    text = DOCUMENTS[0] if window > 1 else DOCUMENTS[1]
    windows = get_rolling_token_windows(
        tokenizer(SMOL).encode(text), 1, window, window - stride + 1
    )
    scores = checkpoint_reference(0).scores
    expected = sum(scores([*read, new[-1]])[-len(new) :].sum() for read, new in windows)
    async with AsyncClient(gateway.url, "small") as client:
        result = await client.perplexity(text, window=window, stride=stride)
    assert result.sum_logprob == pytest.approx(expected, abs=0.005)


def assert_top(held, tokens, count, start=1, rows=slice(None)):
    """Check the alternatives of the tokens from `start` on."""
    whole = checkpoint_reference(0).logprobs(list(tokens))[start - 1 : -1]
    values, ids = torch.from_numpy(whole).topk(count)
    assert_close(held.top_logprobs[rows], values.numpy()[rows])
    if held.top_token_ids is not None:
        assert held.top_token_ids[rows].tolist() == ids.numpy()[rows].tolist()
    return ids.tolist()


def test_logprobs_takes_a_batch_and_alternatives(client):
    batch, scores = [IDS[:5], np.array(IDS[2:9]), [5]], checkpoint_reference(0).scores
    plain, full = client.logprobs(batch), client.logprobs(batch, top_logprobs=3)
    for ids, array, scored in zip(batch[:2], plain, full, strict=False):
        assert_close(array, scores(list(ids)))
        assert_close(scored.logprobs, array)
        assert_top(scored, ids, 3)
    assert (plain[2].shape, full[2].top_token_ids.shape) == ((0,), (0, 3))
    assert [each.shape for each in client.logprobs(torch.tensor([IDS[:3]] * 2))] == [(2,)] * 2
    assert client.logprobs(IDS[:3], top_logprobs=0).top_logprobs.shape == (2, 0)
    for wrong in ([], [[]], [[5], 5], "text", [0.5]):
        with pytest.raises(ValueError, match="token ids"):
            client.logprobs(wrong)


@pytest.mark.parametrize("name", ["logprobs", "top_logprobs"])
def test_an_experience_holds_its_alternatives(client, name):
    made = client.chat(user("Hi"), **{name: 3}, **BRIEF) + client.generate(
        "Hi", **{name: 3}, **BRIEF
    )
    for each in made:
        ids = assert_top(each, each.tokens, 3, each.prompt_length)
        # Completions list such a token too, though it is no alternative.
        assert each.tokens[-1] not in ids[-1]
        tensors = pickle.loads(pickle.dumps(each)).to_torch()
        assert (tensors.top_token_ids.tolist(), tensors.top_logprobs.dtype) == (ids, torch.float32)
    assert client.extract_experience_from_history() == made
    for plain in client.chat(user("Hi"), **BRIEF) + client.generate("Hi", logprobs=True, **BRIEF):
        assert plain.top_logprobs is plain.to_torch().top_token_ids is None


def test_joined_turns_and_scored_messages_hold_alternatives(client):
    talk = Conversation(client, "Hi", **BRIEF)
    first = talk.send("A", top_logprobs=2)
    talk.send("B")
    talk.send("C", top_logprobs=2)
    whole = talk.to_experience()
    assert_top(whole, whole.tokens, 2, whole.prompt_length, [0, 1, 2, 3, -4, -3, -2, -1])
    assert (whole.top_token_ids[4:-4] == -1).all() and (whole.top_logprobs[4:-4] == -9999).all()
    assert len(first.top_logprobs) == 4 < len(whole.top_logprobs) == len(whole.logprobs)
    scored = client.convert_messages_to_experience(talk.messages[:3], top_logprobs=2)
    assert_top(scored, scored.tokens, 2, scored.prompt_length)


@pytest.mark.parametrize("stream", [False, True])
def test_a_recorded_chat_holds_the_alternatives_as_its_reply_names_them(client, stream):
    create = client.get_openai_client().chat.completions.create
    fields = {
        "model": "small",
        "messages": user("Hi"),
        "top_logprobs": 2,
        "stream": stream,
        **BRIEF,
    }
    for as_ids in (False, True):
        list(create(**fields, extra_body={"return_tokens_as_token_ids": as_ids}))
    spelt, numbered = client.extract_experience_from_history()
    ids = assert_top(numbered, numbered.tokens, 2, numbered.prompt_length)
    assert (numbered.top_token_ids.tolist(), numbered.top_tokens) == (ids, None)
    assert_close(spelt.top_logprobs, numbered.top_logprobs)
    assert spelt.top_token_ids is None
    assert spelt.top_tokens == [[tokenizer(SMOL).decode(each) for each in row] for row in ids]


def test_a_completion_of_your_own_keeps_as_many_alternatives_as_you_say(client):
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    create = client.get_openai_client().completions.create
    reply = create(model="small", prompt="Hi", logprobs=2, extra_body=extra, **BRIEF)
    (held,) = convert_api_output_to_experience(reply, top_logprobs=2)
    assert_top(held, held.tokens, 2, held.prompt_length)


def test_chosen_ids_take_the_place_of_the_likeliest(client):
    fields = {"logprob_token_ids": [5, 9], **BRIEF}
    for each in client.generate("Hi", **fields) + client.chat(user("Hi"), **fields):
        whole = checkpoint_reference(0).logprobs(each.tokens.tolist())[each.prompt_length - 1 : -1]
        assert_close(each.top_logprobs, np.take_along_axis(whole, each.top_token_ids, 1))
        assert all({5, 9} <= set(row) for row in each.top_token_ids.tolist())


def test_an_experience_that_was_pickled_without_alternatives_still_loads():
    old = Experience.__new__(Experience)
    old.__setstate__([np.array([1, 2]), 1, np.zeros(1), np.ones(1, bool), *[None] * 6])
    assert (old.to_torch().tokens.tolist(), old.top_logprobs) == ([1, 2], None)
