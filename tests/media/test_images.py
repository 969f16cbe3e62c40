"""SmolVLM on transformers and vLLM, against transformers' own `generate`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.engines.servers import vllm_server
from tests.support.gateway import serving
from tests.support.http import CHAT, LOGPROBS, joined, user
from tests.support.images import about, data_url, painted
from tests.support.parts import VLM, hub_model
from tests.support.references.answer_cache import remembered
from tests.support.references.forward_pass import assert_close

pytestmark = pytest.mark.large

OPTIONS = {"do_image_splitting": False}
IN_TWO_TILES = {"size": {"longest_edge": 1024}}
QUESTION = "What colour is it?"
COUNT = 6
GREEDY = {"temperature": 0, "max_tokens": COUNT, "return_token_ids": True, "logprobs": True}


def expected(*colours, options=OPTIONS, size=(96, 64), question=QUESTION, count=COUNT):
    """Return transformers' prompt ids, greedy ids, and logprobs at each step."""
    return generated(hub_model(VLM), colours, options, size, question, count)


def model_and_inputs(folder, colours, options, size, question):
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    parts = [*({"type": "image"} for _ in colours), {"type": "text", "text": question}]
    text = processor.apply_chat_template(user(parts), add_generation_prompt=True)
    images = [[painted(colour, size) for colour in colours]]
    return model, processor(text=text, images=images, return_tensors="pt", **options)


@remembered
def prompt_scores(folder, colour):
    model, inputs = model_and_inputs(folder, [colour], OPTIONS, (96, 64), QUESTION)
    logprobs, ids = model(**inputs).logits[0].detach().log_softmax(-1), inputs["input_ids"][0]
    return logprobs[torch.arange(len(ids) - 1), ids[1:]]


@remembered
def generated(folder, colours, options, size, question, count):
    model, inputs = model_and_inputs(folder, colours, options, size, question)
    wanted = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=count, **wanted)
    prompt = inputs["input_ids"][0].tolist()
    return (
        prompt,
        output.sequences[0, len(prompt) :].tolist(),
        torch.cat(output.logits).log_softmax(-1),
    )


@pytest.fixture(scope="module")
def gateway():
    flags = ["--max-model-len=1024", "--enable-scale-out", "--max-num-seqs=4"]
    flags += [f"--mm-processor-kwargs={json.dumps(OPTIONS)}", "--skip-mm-profiling"]
    with vllm_server(VLM, *flags) as url:
        replicas = [{"engine": "transformers"}, {"engine": "vllm", "url": url}]
        models = {
            name: {"source": str(hub_model(VLM)), "replicas": replicas, "processor_options": each}
            for name, each in (("whole", OPTIONS), ("split", IN_TWO_TILES))
        }
        with serving(config={"models": models}) as gateway:
            yield gateway


def asking(*colours, size=(96, 64)):
    return about(*(data_url(painted(colour, size)) for colour in colours), text=QUESTION)


@pytest.mark.parametrize("replica", ["transformers", "vllm"])
def test_greedy_text_and_logprobs_are_transformers_own_and_no_image_is_taken_for_another(
    gateway, replica
):
    def ask(colours, count):
        fields = {"model": f"whole@{replica}", "top_logprobs": 3, "n": count, **GREEDY}
        return gateway.post(CHAT, messages=asking(*colours), **fields)

    cases = [("red",), ("blue",), ("blue", "red")]
    with ThreadPoolExecutor(2) as threads:
        replies = list(threads.map(ask, cases, [1, 2, 1]))
    assert abs(expected("red")[2][0].max() - expected("blue")[2][0].max()) > 0.01
    for colours, reply in zip(cases, replies, strict=True):
        prompt, ids, logprobs = expected(*colours)
        assert (reply["prompt_token_ids"], reply["usage"]["prompt_tokens"]) == (prompt, len(prompt))
        for choice in reply["choices"]:
            assert choice["token_ids"] == ids
            tops = [
                [each["logprob"] for each in entry["top_logprobs"]]
                for entry in choice["logprobs"]["content"]
            ]
            assert_close(tops, logprobs.topk(3).values)


@pytest.mark.parametrize("replica", ["transformers", "vllm"])
def test_an_image_goes_with_a_stream_and_a_grammar_and_text_alone_works_too(gateway, replica):
    fields = {"model": f"whole@{replica}", "temperature": 0, "max_tokens": 6}
    choices = {"structured_outputs": {"choice": [" Red.", " Blue."]}}
    choice = joined(gateway.stream(CHAT, messages=asking("blue"), **choices, **fields))
    assert choice["message"]["content"] == " Blue."
    assert gateway.chat(user("Is <image> a word?"), **fields)["message"]["content"]


@pytest.mark.parametrize("replica", ["transformers", "vllm"])
def test_a_prompt_with_an_image_is_scored_as_a_forward_pass_scores_it(gateway, replica):
    prompt, ids, logprobs = expected("red")
    fields = {"model": f"whole@{replica}", "messages": asking("red"), "top_logprobs": 2}
    (result,) = gateway.score(continuations=[ids[:-1]], start=1, next=3, **fields)
    assert result["token_ids"] == prompt + ids[:-1]
    assert_close(result["logprobs"][1 : len(prompt)], prompt_scores(hub_model(VLM), "red"))
    assert_close(result["logprobs"][len(prompt) :], logprobs.max(-1).values[:-1])
    assert_close([each["logprob"] for each in result["next"]], logprobs[-1].topk(3).values)
    choices = {"structured_outputs": {"choice": [" Red.", " Blue."]}, **GREEDY}
    first = gateway.chat(**fields, **choices)["logprobs"]["content"][0]
    assert_close([each["logprob"] for each in first["top_logprobs"]], logprobs[0].topk(2).values)


def test_low_detail_takes_one_tile_and_vllm_refuses_what_it_would_get_wrong(gateway):
    messages = asking("red")
    messages[0]["content"][0]["image_url"]["detail"] = "low"
    reply = gateway.post(CHAT, model="split@transformers", messages=messages, **GREEDY)
    prompt, ids, _ = expected("red", options=IN_TWO_TILES | OPTIONS)
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, ids)
    assert "detail: low" in gateway.refused(CHAT, model="split@vllm", messages=messages)["message"]
    assert gateway.post(CHAT, model="whole@vllm", messages=messages, max_tokens=1)
    error = gateway.refused(LOGPROBS, 502, model="split@vllm", messages=asking("red"))
    assert "--mm-processor-kwargs" in error["message"]


def test_a_split_image_matches_too_and_a_server_that_splits_otherwise_is_caught(gateway):
    messages = asking("green", size=(400, 50))
    reply = gateway.post(CHAT, model="split@transformers", messages=messages, **GREEDY)
    prompt, ids, _ = expected("green", options=IN_TWO_TILES, size=(400, 50))
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, ids)
    assert len(prompt) > 2 * len(expected("red")[0])
    error = gateway.refused(CHAT, 502, model="split@vllm", messages=messages, max_tokens=1)
    assert "--mm-processor-kwargs" in error["message"]


def test_generate_takes_images_for_the_placeholders_in_its_text(gateway):
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    images = [data_url(painted("red")), data_url(painted("blue")).partition(",")[2]]
    fields = {"model": "whole", "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
    replies = gateway.post("/generate", text=[text] * 2, image_data=images, **fields)
    assert [each["output_ids"] for each in replies] == [expected(c)[1] for c in ("red", "blue")]
    for prompt, data in [(text, __file__), ("No place.", images[0])]:
        assert gateway.refused("/generate", text=prompt, image_data=data, **fields)
