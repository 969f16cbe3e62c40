"""`bos_token_id`, `sequential`, `constraints` and `remove_invalid_values`, against transformers."""

import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import InfNanRemoveLogitsProcessor

from tests.support.engines.scripted import scripted_gateway
from tests.support.gateway import serving
from tests.support.http import COMPLETIONS
from tests.support.parts import cached, converted
from tests.support.references.answer_cache import recipe_digest
from tests.support.references.decoding import assert_same, choices
from tests.support.references.forward_pass import Reference, assert_close
from tests.support.references.older_transformers import generate
from tests.support.references.weights import (
    IDS,
    checkpoint_gguf,
    checkpoint_reference,
    small,
    untied,
)
from tokenport_adapters.local.sampling.logprobs import usable_logits
from tokenport_adapters.protocol import Job, Sampling

PROMPT = IDS[:7]
GREEDY = {"temperature": 0, "max_tokens": 5}


def broken():
    """A model that gives NaN logits for a few tokens."""

    def build(folder):
        shutil.copytree(untied(0), folder, dirs_exist_ok=True, ignore=lambda *_: [".complete"])
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"][1000:1010, 0] = torch.nan
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return cached(f"nan-{untied(0).name}-{recipe_digest(build)}", build)


@pytest.fixture(scope="module")
def gateway():
    models = {
        "small": small(replicas=[{"source": str(checkpoint_gguf(0))}]),
        "broken": {"source": str(broken()), "replicas": [{"source": str(converted(broken()))}]},
    }
    with serving(config={"models": models}) as gateway:
        yield gateway


def test_an_empty_prompt_stands_for_the_bos_token_that_is_given(gateway):
    model = checkpoint_reference(0).model
    wanted = model.generate(bos_token_id=7042, max_new_tokens=5, do_sample=False)[0].tolist()
    for prompt in ("", [[]]):
        (choice,) = choices(gateway, prompt, model="small", bos_token_id=7042, **GREEDY)
        assert choice["prompt_token_ids"] + choice["token_ids"] == wanted
    sampling = {"bos_token_id": 7042, **GREEDY}
    reply = gateway.post("/generate", model="small", text="", sampling_params=sampling)
    assert reply["output_ids"] == wanted[1:]


def test_it_is_put_before_no_other_prompt(gateway):
    wanted = generate(checkpoint_reference(0).model, PROMPT, bos_token_id=7042, max_new_tokens=5)
    assert_same(choices(gateway, PROMPT, model="small", bos_token_id=7042, **GREEDY), wanted)


def test_it_starts_the_decoder_of_a_model_that_names_no_other_token_for_that():
    with scripted_gateway() as gateway:
        gateway.engine.info = replace(gateway.engine.info, decoder_start=1)
        for fields in ({}, {"bos_token_id": 7}):
            gateway.complete([5], max_tokens=1, **fields)
        assert [job.prompt for job in gateway.engine.jobs] == [[1], [7]]


def test_sequential_changes_no_search(gateway):
    options = {"num_beams": 3, "max_new_tokens": 4}
    wanted = generate(checkpoint_reference(0).model, PROMPT, **options)
    assert_same(choices(gateway, PROMPT, model="small", sequential=True, **options), wanted)


def test_constraints_are_met_by_every_result_with_its_true_score(gateway):
    phrase, others = [3000, 4000], [[5000], [6000, 7000]]
    constraints = [{"token_ids": phrase}, {"nested_token_ids": others}]
    fields = {"model": "small", "num_beams": 3, "n": 2, "max_tokens": 6}
    found = choices(gateway, PROMPT, constraints=constraints, **fields)
    for choice in found:
        ids = choice["token_ids"]
        runs = [ids[at : at + length] for at in range(len(ids)) for length in (1, 2)]
        assert phrase in runs and any(each in runs for each in others)
        assert_close(choice["score"], checkpoint_reference(0).scores(PROMPT + ids)[-6:].mean())
    # transformers makes these very constraints of force_words_ids.
    forced = choices(gateway, PROMPT, force_words_ids=[phrase, others], **fields)
    assert [each["token_ids"] for each in found] == [each["token_ids"] for each in forced]


def test_nan_logits_fail_a_request_unless_it_has_them_removed(gateway):
    reference, fields = Reference(broken()), {"model": "broken", "logprobs": 0, **GREEDY}
    assert gateway.refused(COMPLETIONS, 502, prompt=PROMPT, **fields)["code"] == "engine_error"
    (choice,) = choices(gateway, PROMPT, remove_invalid_values=True, echo=True, **fields)
    assert choice["token_ids"] == reference.greedy(PROMPT, 5, remove_invalid_values=True)
    ids = PROMPT + choice["token_ids"]
    mended = InfNanRemoveLogitsProcessor()(None, torch.tensor(reference.logits(ids)))
    wanted = mended.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_close(choice["logprobs"]["token_logprobs"][1:], wanted)
    # The prompt's logprobs are now cached, and must not hide the fault from another request.
    gateway.refused("/v1/logprobs", 502, model="broken", prompt=PROMPT)


def test_a_search_goes_by_the_mended_logits(gateway):
    fields = {"model": "broken", "num_beams": 2, "max_tokens": 3, "remove_invalid_values": True}
    (choice,) = choices(gateway, PROMPT, **fields)
    mended = Reference(broken()).model
    mended.lm_head.weight.data[1000:1010] = 0
    assert_same([choice], generate(mended, PROMPT, num_beams=2, max_new_tokens=3))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["numpy", "torch"])
def test_infinities_are_mended_as_in_transformers(convert):
    rows = np.array([[np.nan, np.inf, -np.inf, 1.5]], dtype=np.float32)
    job = Job([1], 1, sampling=Sampling(remove_invalid_values=True))
    wanted = InfNanRemoveLogitsProcessor()(None, torch.tensor(rows))
    assert usable_logits(convert(rows), job).tolist() == wanted.tolist()
