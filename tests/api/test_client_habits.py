"""What clients send back, stop strings beside reasoning, and a model's defaults."""

import pytest

from tests.support.chat import last_prompt, letter_by_letter, real_template, sampling, saying
from tests.support.dialects import create_message, respond
from tests.support.engines.scripted import playing, scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, joined, user
from tokenport_adapters.protocol import Step

THINKS = "<think>\nOne.\nTwo.\n</think>\n\nParis.\nMore."


def test_ids_are_read_where_litellm_puts_them(scripted):
    scripted.engine.script = sampling(ids := [*letter_by_letter("Paris"), 2])
    first = scripted.post(CHAT, messages=user("a"), return_token_ids=True)
    moved = {"token_ids": ids, "refusal": None}
    turn = {"role": "assistant", "content": "Paris", "provider_specific_fields": moved}
    scripted.chat([*user("a"), turn, *user("b")])
    start = first["prompt_token_ids"] + ids
    assert list(scripted.engine.jobs[-1].prompt[: len(start)]) == start
    edited = [*user("a"), {**turn, "content": "Rome"}, *user("b")]
    assert scripted.refused(CHAT, messages=edited)["code"] == "token_ids_mismatch"


def test_a_message_of_weight_0_is_left_out_of_the_mask(scripted):
    def masked(weight):
        turns = [{"role": "assistant", "content": "b", "weight": each} for each in (weight, 1)]
        (scored,) = scripted.score(messages=[*user("a"), turns[0], *user("a"), turns[1]])
        return [at for at, counts in enumerate(scored["mask"]) if counts]

    both = masked(1)
    assert masked(0) == both[len(both) // 2 :] != []


def test_openais_newer_fields_are_accepted(scripted):
    part = {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    response = scripted.send(CHAT, messages=user([part]), moderation={"model": "omni"})
    assert response.raise_for_status().headers["x-tokenport-approximated"] == "moderation"


def test_usage_counts_the_cached_tokens_of_each_prompt_once(scripted):
    scripted.engine.script = playing(Step((5,), cached=2, finish="length"))
    fields = {"prompt": [[1, 2, 3], [4, 5, 6]], "n": 3}
    last = scripted.stream(COMPLETIONS, **fields, stream_options={"include_usage": True})[-1]
    for reply in (scripted.post(COMPLETIONS, **fields), last):
        assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 4}


@pytest.mark.parametrize("tokens_a_step", [1, 1000])
def test_stop_strings_can_apply_to_the_answer_only(qwen, tokens_a_step):
    qwen.engine.script = saying(THINKS, tokens_a_step)
    fields = {"messages": user("a"), "stop": ["\n"]}
    assert not qwen.chat(**fields)["message"]["content"]
    fields["stop_in_reasoning"] = False
    for choice in (qwen.chat(**fields), joined(qwen.stream(CHAT, **fields))):
        message = choice["message"]
        assert (message["reasoning"], message["content"]) == ("One.\nTwo.", "Paris.")
        assert choice["stop_reason"] == "\n"
    assert not qwen.engine.jobs[-1].stop_hints


def test_responses_and_messages_stop_only_in_the_answer(qwen):
    qwen.engine.script = saying(THINKS)
    message = create_message(qwen, messages=user("a"), stop_sequences=["\n"])
    assert (message["content"][-1]["text"], message["stop_reason"]) == ("Paris.", "stop_sequence")
    assert respond(qwen, input="a", stop=["\n"])["output"][-1]["content"][0]["text"] == "Paris."


def test_a_models_defaults_shape_the_prompt_and_the_reply_unless_the_request_says_otherwise():
    defaults = {"logprobs": 2, "return_token_ids": True, "stop_in_reasoning": False}
    defaults["chat_template_kwargs"] = {"enable_thinking": False}
    model = {"chat_template": str(real_template("Qwen-Qwen3-0.6B")), "defaults": defaults}
    with scripted_gateway(model=model) as gateway:
        gateway.engine.script = saying(THINKS)
        choice = gateway.chat(user("a"))
        assert last_prompt(gateway).endswith("<think>\n\n</think>\n\n")
        assert choice["token_ids"] and len(choice["logprobs"]["content"][0]["top_logprobs"]) == 2
        assert gateway.complete("a")["logprobs"] and respond(gateway, input="a")["token_ids"]
        own = {"logprobs": False, "return_token_ids": False, "stop": ["\n"]}
        choice = gateway.chat(user("a"), **own, chat_template_kwargs={"enable_thinking": True})
        assert last_prompt(gateway).endswith("assistant\n")
        assert not (choice.get("logprobs") or choice.get("token_ids"))
        assert choice["message"]["content"] == "Paris."
