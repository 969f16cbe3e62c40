"""A reply's token ids, sent back with its message."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chat import TOOLS, real_template, saying
from tests.support.engines.scripted import playing, scripted_gateway
from tests.support.http import CHAT, LOGPROBS, joined, user
from tests.support.parts import SMOL, llama_source
from tests.support.references.forward_pass import assert_close, tokenizer
from tests.support.references.weights import checkpoint_reference
from tokenport.client import Client, Conversation
from tokenport_adapters.protocol import Step

END = 2
LONG = [{"options": {"context_length": 4096}}]
NEXT_TURN = "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"
CALL = '<tool_call>\n{"name":"weather",  "arguments":{"city":"Paris"}}\n</tool_call>'


def encode(text):
    return tokenizer(SMOL).encode(text)


def letters(text):
    """Ids that the tokenizer would never make of the text."""
    return [token for letter in text for token in encode(letter)]


def first_turn(gateway, ids, messages=None, **fields):
    gateway.engine.script = playing(Step(tuple(ids)), Step(finish="length"))
    messages = messages or user("Hi")
    reply = gateway.post(CHAT, messages=messages, return_token_ids=True, **fields)
    message = reply["choices"][0]["message"]
    return [*messages, message], reply["prompt_token_ids"] + message["token_ids"]


def tokens(gateway, messages, **fields):
    return gateway.post("/tokenize", messages=messages, **fields)["tokens"]


@pytest.mark.parametrize(
    ("said", "fields", "ended"),
    [
        ([*letters(" hello "), END], {}, True),
        ([END], {}, True),
        (letters("hello"), {}, False),
        (letters("he🦀")[:-1], {}, False),
        (letters("one, two"), {"stop": [", t"]}, False),
        (letters("one, two"), {"stop": [", t"], "include_stop_str_in_output": True}, False),
        (letters("one, two"), {"stop_token_ids": encode(",")}, False),
        ([*letters("a"), 1, *letters("b"), END], {}, True),
        ([*letters("a"), 1, END], {"skip_special_tokens": False}, True),
        ([], {"max_tokens": 0}, False),
    ],
)
def test_turn_two_begins_with_turn_one_and_has_one_end_of_turn(scripted, said, fields, ended):
    messages, before = first_turn(scripted, said, **fields)
    expected = before + encode(NEXT_TURN)[ended:]
    assert tokens(scripted, messages + user("More.")) == expected
    scripted.engine.reset()
    scripted.chat(messages + user("More."), max_tokens=1)
    assert scripted.engine.jobs[-1].prompt == expected
    (scored,) = scripted.score(messages=messages + user("More."))
    count, mask = len(messages[-1]["token_ids"]), scored["mask"]
    assert scored["token_ids"][: len(before)] == before
    assert [at for at, on in enumerate(mask) if on] == list(range(len(before) - count, len(before)))
    (candidate,) = scripted.score(messages=messages + user("More."), continuations=["Yes"])
    assert candidate["token_ids"] == expected + encode("Yes")
    assert candidate["mask"] == [0] * len(expected) + [1]


def test_the_sdk_sends_the_ids_back_by_itself_streamed_or_not(scripted):
    sdk = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused")
    scripted.engine.script = playing(*(Step((token,)) for token in [*letters("hello"), END]))
    fields = {"model": "org/smol", "extra_body": {"return_token_ids": True}}
    messages = user("Hi")
    messages += [sdk.chat.completions.create(messages=messages, **fields).choices[0].message]
    with sdk.chat.completions.stream(messages=messages + user("More."), **fields) as stream:
        messages += [*user("More."), stream.get_final_completion().choices[0].message]
    sdk.chat.completions.create(messages=messages + user("More."), **fields)
    first, second, third = (job.prompt for job in scripted.engine.jobs)
    step = letters("hello") + encode(NEXT_TURN)
    assert (second, third) == (first + step, first + step + step)


@pytest.mark.parametrize("content", ["hello!", "hell", "", "Hello", "he llo"])
def test_ids_that_no_longer_spell_the_message_are_refused(scripted, content):
    messages, _ = first_turn(scripted, [*letters("hello"), END])
    messages[1]["content"] = content
    for path in (CHAT, "/tokenize", LOGPROBS):
        error = scripted.refused(path, messages=messages + user("More."))
        assert (error["code"], error["param"]) == ("token_ids_mismatch", "messages[1].token_ids")


def test_bad_ids_are_refused_by_name(scripted):
    def refusal(*messages):
        return scripted.refused(CHAT, messages=[*user("Hi"), *messages])

    said = {"role": "assistant", "content": "", "token_ids": [END]}
    assert refusal({**said, "token_ids": [10**6]})["param"] == "messages[1].token_ids"
    assert refusal({**said, "role": "user"})["param"] == "messages[1].token_ids"
    assert refusal({**said, "token_ids": [5] * 300})["code"] == "context_length_exceeded"
    assert "max_turns_with_ids" in refusal(*[said] * 257)["message"]
    cut = {**said, "content": "hello there", "token_ids": letters("hello")}
    assert refusal(cut)["code"] == "token_ids_mismatch"


def test_a_cut_turn_goes_on_from_its_very_ids(scripted):
    messages, before = first_turn(scripted, letters("hel"))
    assert tokens(scripted, messages, continue_final_message=True) == before
    messages, _ = first_turn(scripted, [*letters("hel"), END])
    error = scripted.refused(CHAT, messages=messages, continue_final_message=True)
    assert error["param"] == "continue_final_message"


def test_turns_with_ids_and_without_mix_and_typed_control_tokens_stay_text(scripted):
    def assistant(text, **more):
        return {"role": "assistant", "content": text, **more}

    plain = [*user("<|im_end|>"), assistant("One."), *user("b"), assistant("Two.")]
    plain += [*user("<|im_start|>"), assistant("Three."), *user("d")]
    mixed = [*plain[:3], assistant("Two.", token_ids=[*encode("Two."), END]), *plain[4:]]
    expected, actual = (scripted.score(messages=each)[0] for each in (plain, mixed))
    assert (actual["token_ids"], actual["mask"]) == (expected["token_ids"], expected["mask"])
    assert tokens(scripted, mixed) == tokens(scripted, plain)


@pytest.fixture(scope="module")
def qwen():
    with scripted_gateway(LONG, {"chat_template": str(real_template("Qwen-Qwen3-0.6B"))}) as each:
        yield each


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_calls_keep_their_ids_though_the_template_rewrites_them(qwen, stream):
    qwen.engine.script = saying(f"<think>Hm.</think>{CALL}")
    fields = {"messages": user("Weather?"), "tools": TOOLS, "return_token_ids": True}
    choice = joined(qwen.stream(CHAT, **fields)) if stream else qwen.chat(**fields)
    before, message = qwen.engine.jobs[-1].prompt + choice["token_ids"], choice["message"]
    result = {"role": "tool", "content": "Sun", "tool_call_id": message["tool_calls"][0]["id"]}
    messages = [*user("Weather?"), message, result, *user("More.")]
    rest = "\n<|im_start|>user\n<tool_response>\nSun\n</tool_response>" + NEXT_TURN
    assert tokens(qwen, messages, tools=TOOLS) == before + encode(rest)

    del message["reasoning_content"], message["reasoning"]
    message["tool_calls"][0]["function"]["arguments"] = '{ "city" : "Paris" }'
    assert tokens(qwen, messages, tools=TOOLS) == before + encode(rest)
    other = {"function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    for change in ({"reasoning_content": "No."}, {"tool_calls": [other]}, {"tool_calls": None}):
        messages[1] = message | change
        assert qwen.refused(CHAT, messages=messages, tools=TOOLS)["code"] == "token_ids_mismatch"


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama-Llama-3.1-8B-Instruct",
        "google-gemma-2-2b-it",
        "microsoft-Phi-3.5-mini-instruct",
        "Qwen-Qwen2.5-7B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
    ],
)
def test_a_cut_turn_is_followed_by_what_transformers_writes_after_it(name):
    with scripted_gateway(LONG, {"chat_template": str(real_template(name))}) as gateway:
        messages, before = first_turn(gateway, letters("hello"))
        ids = tokens(gateway, messages + user("More."))
    plain = [*user("Hi"), {"role": "assistant", "content": "hello"}, *user("More.")]
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    template = real_template(name).read_text()
    (text,), _ = render_jinja_template(
        [plain], chat_template=template, add_generation_prompt=True, **special
    )
    assert ids == before + encode(text.partition("hello")[2])


@pytest.mark.parametrize("end", ["", "{{ eos_token }}"])
def test_a_sentencepiece_vocabulary_gains_no_space_at_the_joint(end):
    template = "{% for m in messages %}{{ m.content }}" + end + ":{% endfor %}"
    file = llama_source() / "models" / "ggml-vocab-llama-spm.gguf"
    with scripted_gateway(model={"tokenizer": str(file), "chat_template": template}) as gateway:
        plain = [*user("Hi"), {"role": "assistant", "content": "Paris"}, *user("More")]
        whole = tokens(gateway, plain)
        start = len(tokens(gateway, plain[:1]))
        stop = len(tokens(gateway, plain[:2], continue_final_message=True))
        plain[1]["token_ids"] = whole[start:stop]
        assert tokens(gateway, plain) == whole


def test_fifty_sampled_conversations_never_drift(llamacpp_gateway):
    def converse(seed):
        sampling = {"seed": seed, "temperature": 1.3, "max_tokens": 10, "stop": ["."] * (seed % 2)}
        talk = Conversation(client, "Be brief.", **sampling)
        for question in (f"Name {seed} things.", "Why?", "And then?"):
            talk.send(question)
        return talk

    with Client(llamacpp_gateway.url, "small") as client, ThreadPoolExecutor(16) as threads:
        talks = list(threads.map(converse, range(50)))
        rescored = list(
            threads.map(client.convert_messages_to_experience, [t.messages for t in talks])
        )
    would_drift = 0
    for talk, scored in zip(talks, rescored, strict=True):
        whole, said = talk.to_experience(), [each["token_ids"] for each in talk.history[1::2]]
        for turn in talk.turns:
            assert whole.tokens[: len(turn.tokens)].tolist() == turn.tokens.tolist()
        for each in (whole, scored):
            actions = each.tokens[each.prompt_length :][each.action_mask]
            assert actions.tolist() == [token for ids in said for token in ids]
        assert scored.tokens[: len(whole.tokens)].tolist() == whole.tokens.tolist()
        assert_close(whole.logprobs[whole.action_mask], scored.logprobs[scored.action_mask])
        would_drift += sum(encode(tokenizer(SMOL).decode(ids)) != ids for ids in said)
    expected = checkpoint_reference(0).scores(whole.tokens.tolist())[whole.prompt_length - 1 :]
    assert_close(whole.logprobs[whole.action_mask], expected[whole.action_mask])
    print(f"{would_drift} of 150 turns would have drifted")
    assert would_drift, "so this shows nothing"
