"""Each architecture that takes images, sound or video, against transformers' own answers."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from scipy.special import log_softmax

from tests.support.gateway import serving
from tests.support.http import CHAT, LOGPROBS, user
from tests.support.references import media_cases as cases
from tests.support.references.forward_pass import assert_close
from tests.support.references.media_cases import ANSWER, COUNT, QUESTIONS, asking
from tests.support.videos import with_video_extra
from tokenport.client import tensor_to_array

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": COUNT, "return_token_ids": True}
WITH_TOPS = {**GREEDY, "logprobs": True, "top_logprobs": 3}
REPLY = {"role": "assistant", "content": ANSWER}


RANDOM = [name for name in QUESTIONS if name != "SmolVLM2"]
# The real model is slow, and the random one of its architecture shows the same.
random_only = pytest.mark.parametrize("served", RANDOM, indirect=True, scope="module")


@pytest.fixture(scope="module", params=list(QUESTIONS))
def served(request):
    """A gateway, and each question with transformers' answer."""
    name = request.param
    replica = {"engine": "transformers", "options": {"max_sequences": 6, "batch_tokens": 64}}
    # These move positions, which a rejected draft must leave as they were.
    replica["options"] |= {"draft": "ngram"} if name == "qwen2_vl" else {}
    model = {"source": str(cases.source(name)), "replicas": [replica]}
    model["processor_options"] = cases.OPTIONS.get(name, {})
    with serving(config={"models": {name: model}}, env=with_video_extra()) as gateway:
        gateway.model = name
        yield gateway, list(zip(QUESTIONS[name], cases.answers(name), strict=True))


def assert_greedy(reply, expected):
    assert reply["prompt_token_ids"] == expected["prompt"]
    assert reply["usage"]["prompt_tokens"] == len(expected["prompt"])
    for choice in reply["choices"]:
        assert choice["token_ids"] == expected["ids"]
        entries = choice["logprobs"]["content"]
        assert_close(
            [[x["logprob"] for x in each["top_logprobs"]] for each in entries], expected["tops"]
        )


def test_greedy_ids_and_logprobs_are_transformers_own_and_no_input_is_taken_for_another(served):
    gateway, pairs = served
    if len(pairs) > 1:
        first, second = pairs[0][1], pairs[1][1]
        assert first["prompt"] == second["prompt"]
        assert abs(first["tops"][0][0] - second["tops"][0][0]) > 0.005
    for question, expected in pairs:
        assert_greedy(gateway.post(CHAT, messages=asking(question), **WITH_TOPS), expected)
    again = gateway.post(CHAT, messages=asking(question), **WITH_TOPS)
    assert_greedy(again, expected)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > len(expected["prompt"]) / 2


def test_a_conversations_scores_are_those_of_a_forward_pass(served):
    gateway, pairs = served
    results = gateway.score(messages=[[*asking(question), REPLY] for question, _ in pairs])
    for result, (question, expected) in zip(results, pairs, strict=True):
        assert result["token_ids"] == expected["answered"]
        assert_close(result["logprobs"][1:], expected["answered_scores"])
        counted = [x for x, mask in zip(result["token_ids"], result["mask"], strict=True) if mask]
        assert gateway.post("/detokenize", tokens=counted)["prompt"].strip().startswith(ANSWER)
        assert gateway.post("/tokenize", messages=asking(question))["tokens"] == expected["prompt"]


@random_only
def test_a_batch_with_other_media_and_with_text_gives_the_same(served):
    gateway, pairs = served
    text = {"messages": user("Count to ten."), **GREEDY, "max_tokens": 200, "ignore_eos": True}
    alone, salt = gateway.chat(**text)["token_ids"], uuid4().hex

    def ask(question):
        return gateway.post(CHAT, messages=asking(question), n=2, cache_salt=salt, **WITH_TOPS)

    with ThreadPoolExecutor(len(pairs) + 1) as threads:
        beside = threads.submit(gateway.chat, **text)
        replies = list(threads.map(ask, [question for question, _ in pairs]))
    assert beside.result()["token_ids"] == alone
    for reply, (_, expected) in zip(replies, pairs, strict=True):
        assert_greedy(reply, expected)


@random_only
def test_prompt_logprobs_and_continuations_are_scored_after_media(served):
    gateway, pairs = served
    for question, expected in pairs:
        prompt, messages = expected["prompt"], asking(question)
        reply = gateway.post(CHAT, messages=messages, prompt_logprobs=0, max_tokens=1)
        rows = zip(prompt[1:], reply["prompt_logprobs"][1:], strict=True)
        scores = [row[str(token)]["logprob"] for token, row in rows]
        assert_close(scores, expected["answered_scores"][: len(scores)])
        greedy, text = gateway.post(
            LOGPROBS, messages=messages, continuations=[expected["ids"], "No."]
        )["data"]
        assert (greedy["token_ids"], greedy["is_greedy"]) == (prompt + expected["ids"], True)
        assert_close(greedy["logprobs"][len(prompt) :], [top[0] for top in expected["tops"]])
        assert text["mask"].index(1) == len(prompt)


@random_only
def test_generate_takes_media_for_a_text_and_for_ids_that_have_their_tokens(served):
    gateway, pairs = served
    fields = {"sampling_params": {"temperature": 0, "max_new_tokens": COUNT}}
    for kind in ("image", "audio", "video"):
        files = [[x for x in question if cases.kind_of(x) == kind] for question, _ in pairs]
        fields[f"{kind}_data"] = [list(map(cases.as_base64, own)) for own in files]
    answers = [expected for _, expected in pairs]
    by_text = gateway.post("/generate", text=[each["text"] for each in answers], **fields)
    fields |= {"return_logprob": True, "logprob_start_len": 0}
    by_ids = gateway.post("/generate", input_ids=[each["prompt"] for each in answers], **fields)
    for first, second, expected in zip(by_text, by_ids, answers, strict=True):
        assert first["output_ids"] == second["output_ids"] == expected["ids"]
        scores = [entry[0] for entry in second["meta_info"]["input_token_logprobs"][1:]]
        assert_close(scores, expected["answered_scores"][: len(expected["prompt"]) - 1])


@random_only
def test_a_models_own_tensors_go_with_media(served):
    gateway, pairs = served
    question, expected = pairs[0]
    wanted = {"output_logits": True, "output_hidden_states": [-1], "output_attentions": [-1]}
    choice, length = gateway.chat(asking(question), **GREEDY, **wanted), len(expected["prompt"])
    logprobs = log_softmax(tensor_to_array(choice["logits"]), axis=-1)
    assert_close(logprobs.max(-1), [top[0] for top in expected["tops"]])
    assert choice["hidden_states"]["shape"][1] == length + len(choice["token_ids"]) - 1
    assert_close(tensor_to_array(choice["attentions"]).sum(-1), 1)


def only(name):
    return pytest.mark.parametrize("served", [name], indirect=True, scope="module")


@only("smolvlm")
def test_one_prompt_can_have_images_in_low_and_in_full_detail(served):
    gateway, pairs = served
    (question, expected), low = pairs[0], asking(["blue.png"])
    low[0]["content"][0]["image_url"]["detail"] = "low"
    full, length = [*asking(question), REPLY], len(expected["answered"])
    alone, before, after = gateway.score(messages=[low, [*low, REPLY, *full], [*full, *low]])
    assert 2 * len(alone["token_ids"]) < length
    assert_close(before["logprobs"][1 : len(alone["logprobs"])], alone["logprobs"][1:])
    assert_close(after["logprobs"][1:length], expected["answered_scores"])


@only("qwen2_vl")
def test_placeholders_that_the_model_would_take_for_one_are_refused(served):
    fields = {"text": "<|image_pad|>" * 2, "image_data": [cases.as_base64("red.png")] * 2}
    assert "between" in served[0].refused("/generate", **fields)["message"]


@only("gemma3")
def test_a_token_that_only_the_processor_may_write_is_refused(served):
    text, image = "<image_soft_token><start_of_image>", cases.as_base64("red.png")
    assert (
        "only the model's" in served[0].refused("/generate", text=text, image_data=image)["message"]
    )
