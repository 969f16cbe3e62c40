"""Scores, logits, hidden states and attentions are those of transformers itself."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.dialects import create_message, respond
from tests.support.gateway import serving
from tests.support.http import CHAT, COMPLETIONS, LOGPROBS, joined, user, wait_until
from tests.support.references.weights import IDS, checkpoint, checkpoint_gguf, small
from tokenport.client import Client, tensor_to_array

pytestmark = pytest.mark.slow

PROMPT, NAMES = IDS[:75], ("scores", "logits", "hidden_states", "attentions")
ALL = {f"output_{name}": True for name in NAMES}
ROWS = {"output_scores": True, "output_logits": True}
SAMPLING = {"temperature": 0.7, "top_k": 40, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def gateway():
    replicas = [{"name": "gguf", "source": str(checkpoint_gguf(0))}, {"name": "torch"}]
    model = small(replicas=replicas, context_length=2048)
    with serving("--admin-key", "a", config={"models": {"m": model}}) as each:
        yield each


@cache
def reference():
    return AutoModelForCausalLM.from_pretrained(checkpoint(0), attn_implementation="eager")


@torch.no_grad()
def forward_pass(ids):
    output = reference()(torch.tensor([ids]), output_hidden_states=True, output_attentions=True)
    layers = {name: torch.cat(output[name]).numpy() for name in NAMES[2:]}
    return {"logits": output.logits[0].numpy(), **layers}


def assert_equal(tensor, expected):
    actual = tensor if isinstance(tensor, np.ndarray) else tensor_to_array(tensor)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def assert_generated(choice, prompt, names=NAMES[1:]):
    expected = forward_pass(prompt + choice["token_ids"][:-1])
    expected["logits"] = expected["logits"][len(prompt) - 1 :]
    for name in names:
        assert_equal(choice[name], expected[name])


@pytest.mark.parametrize("replica", ["torch", "gguf"])
@pytest.mark.parametrize("more", [{}, {"renormalize_logits": True}, {"guidance_scale": 1.5}])
def test_scores_and_logits_are_those_of_generate(gateway, replica, more):
    fields = {"max_tokens": 4, "seed": 1, "return_token_ids": True, **SAMPLING, **ROWS, **more}
    choice = gateway.complete(PROMPT, model=f"m@{replica}", **fields)
    assert_generated(choice, PROMPT, ["logits"])
    with pytest.MonkeyPatch.context() as patch:
        drawn = iter(choice["token_ids"])
        patch.setattr(torch, "multinomial", lambda *_, **__: torch.tensor([[next(drawn)]]))
        settings = {"max_new_tokens": 4, "do_sample": True, "return_dict_in_generate": True}
        own = reference().generate(torch.tensor([PROMPT]), **settings, **SAMPLING, **ROWS, **more)
    assert own.sequences[0, -4:].tolist() == choice["token_ids"]
    assert_equal(choice["scores"], torch.cat(own.scores).numpy())


def test_all_four_are_right_in_a_batch_whose_other_requests_are_unaffected(gateway):
    fields = {"model": "m@torch", "seed": 1, "logprobs": 0, "return_token_ids": True}
    alone = gateway.complete(IDS, max_tokens=60, **fields)
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(gateway.complete, IDS, max_tokens=60, **fields)
        reply = gateway.post(COMPLETIONS, prompt=[PROMPT, IDS[:3]], n=2, **fields, **ALL)
    for choice in reply["choices"]:
        assert_generated(choice, choice["prompt_token_ids"])
    assert beside.result()["token_ids"] == alone["token_ids"]
    assert not beside.result().keys() & NAMES


@pytest.mark.parametrize("replica", ["torch", "gguf"])
def test_a_scored_text_has_a_row_for_each_token_even_if_it_is_cached(gateway, replica):
    expected, fields = forward_pass(PROMPT), {"prompt": PROMPT, "model": f"m@{replica}"}
    gateway.score(**fields)
    (scored,) = gateway.score(**fields, **(ALL if replica == "torch" else ROWS))
    for name in expected if replica == "torch" else ["logits"]:
        assert_equal(scored[name], expected[name])
    (scored,) = gateway.score(**fields, **ROWS, start=70, temperature=2)
    assert_equal(scored["scores"], expected["logits"][69:] / 2)


def test_the_client_gives_arrays_of_the_layers_that_are_listed(gateway):
    client, expected = Client(gateway.url, "m"), forward_pass(PROMPT)
    scored = client.logprobs(PROMPT, output_hidden_states=[-1, 0], output_attentions=[1])
    assert_equal(scored.hidden_states, expected["hidden_states"][[-1, 0]])
    assert_equal(scored.attentions, expected["attentions"][[1]])
    (sample,) = client.generate(PROMPT, max_tokens=1, output_logits=True)
    assert_equal(sample.logits, expected["logits"][-1:])
    assert sample.scores is None


def test_every_api_has_them_whole_or_at_the_end_of_a_stream(gateway):
    fields = {"max_tokens": 3, "return_token_ids": True, **ALL}
    chunks = gateway.stream(CHAT, messages=user("a"), **fields)
    prompt = next(x["prompt_token_ids"] for x in chunks if "prompt_token_ids" in x)
    results = [joined(chunks), respond(gateway, input="a", **fields)]
    results += [
        create_message(gateway, each, messages=user("a"), **fields) for each in (False, True)
    ]
    short = {"max_tokens": 3, **ALL}
    results += gateway.post("/inference/v1/generate", token_ids=prompt, sampling_params=short)[
        "choices"
    ]
    for each in results:
        assert_generated(each, prompt)
    reply = gateway.post("/generate", input_ids=prompt, return_hidden_states=True)
    assert_generated(reply["meta_info"] | {"token_ids": reply["output_ids"]}, prompt, NAMES[2:3])


def test_they_end_with_a_stop_string_and_go_on_across_a_pause(gateway):
    fields = {"seed": 1, "return_token_ids": True, "output_hidden_states": True}
    text = gateway.complete(PROMPT, **fields)["text"]
    choice = gateway.complete(PROMPT, stop=text[15:20], **fields, output_logits=True)
    assert len(choice["token_ids"]) < 16
    assert_generated(choice, PROMPT, NAMES[1:3])
    admin, before = {"authorization": "Bearer a"}, gateway.metric("generated_tokens_total")
    with ThreadPoolExecutor(1) as thread:
        kept = thread.submit(gateway.complete, PROMPT, max_tokens=600, ignore_eos=True, **fields)
        wait_until(lambda: gateway.metric("generated_tokens_total") > before)
        for path in ("/pause?mode=keep", "/resume"):
            gateway.http.post(path, headers=admin).raise_for_status()
    assert_generated(kept.result(), PROMPT, NAMES[2:3])


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (COMPLETIONS, {"max_tokens": 1400, **ROWS}, "output_scores", "max_tensor_bytes"),
        (LOGPROBS, {"prompt": IDS * 10, "output_logits": True}, "output_logits", "max_tensor_b"),
        (COMPLETIONS, {"output_hidden_states": [3]}, "output_hidden_states", "the last is 2"),
        (COMPLETIONS, {"output_attentions": [-3]}, "output_attentions", "the last is 1"),
        (COMPLETIONS, {"model": "m@gguf", "output_attentions": True}, "output_attentions", "lacks"),
        (COMPLETIONS, {"max_tokens": 0, "output_logits": True}, "output_logits", "/v1/logprobs"),
        (COMPLETIONS, {"output_attentions": []}, "output_attentions", "output_attentions"),
        (COMPLETIONS, {"num_beams": 2, **ROWS}, "num_beams", "output_scores"),
    ],
)
def test_what_is_too_large_or_cannot_be_had_is_refused(gateway, path, fields, param, cause):
    error = gateway.refused(path, **{"prompt": PROMPT, **fields})
    assert (error["param"], cause in error["message"]) == (param, True)
