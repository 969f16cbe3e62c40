"""Exact ids over an agent's turns, in each family's template and with its own control tokens."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.chat import TOOLS, last_prompt, real_template, saying
from tests.support.engines.scripted import playing, scripted_gateway
from tests.support.http import CHAT, user
from tests.support.parts import SMOL, hub_model
from tests.support.references.chat_templates import QUESTION, rendered, sources, written_turn
from tests.support.replies import CONTROL_TOKEN
from tokenport_adapters.protocol import Step

IM_END, DEEPSEEK = ["<|im_end|>"] * 3, ["<｜end▁of▁sentence｜>"] * 3
# The model's EOS token, and the tokens with which it ends a turn of calls and an answer.
ENDS = {
    "Qwen3-Coder": IM_END,
    "Qwen3.5-4B": IM_END,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": IM_END,
    "ibm-granite-granite-4.0": ["<|end_of_text|>"] * 3,
    "GLM-4.6": ["<|endoftext|>", "<|observation|>", "<|user|>"],
    "GLM-4.7-Flash": ["<|endoftext|>", "<|observation|>", "<|user|>"],
    "openai-gpt-oss-120b": ["<|return|>", "<|call|>", "<|return|>"],
    "google-gemma-4-31B-it": ["<turn|>", "<|tool_response>", "<turn|>"],
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": DEEPSEEK,
    "deepseek-ai-DeepSeek-V4": DEEPSEEK,
    "moonshotai-Kimi-K2": IM_END,
    "Kimi-K3": ["<|end_of_msg|>"] * 3,
    "MiniMax-M2": ["[e~["] * 3,
    "ByteDance-Seed-OSS": ["<seed:eos>"] * 3,
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ["<|END_OF_TURN_TOKEN|>"] * 3,
    "LFM2.5-8B-A1B": IM_END,
}
# What a model writes around an answer, where that is more than its text.
ANSWERS = {
    "openai-gpt-oss-120b": "<|channel|>final<|message|>%s",
    "MiniMax-M2": "Hm.</think>%s",
    "Kimi-K3": "%s<|close|>response<|sep|><|close|>message<|sep|>",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "<|START_RESPONSE|>%s<|END_RESPONSE|>",
}
SWITCHES = {"enable_thinking": False, "thinking": False}
FIELDS = {"tools": TOOLS, "chat_template_kwargs": SWITCHES}


def save_tokenizer(name, folder):
    """SmolLM2's tokenizer with the family's control tokens."""
    tokenizer = Tokenizer.from_file(str(hub_model(SMOL) / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted({*CONTROL_TOKEN.findall(sources()[name]), *ENDS[name]}))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": ENDS[name][0], "bos_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return tokenizer


def written_after(name, word, end, messages):
    """What the plain template writes after the turn that has the word and ends in that token."""
    variables = {"tools": TOOLS, "add_generation_prompt": True, "eos_token": ENDS[name][0]}
    text = rendered(name, messages, bos_token="<|im_start|>", **variables, **SWITCHES)
    # gpt-oss's template writes a past answer with another end than the model does.
    return text.rpartition(word)[2].split(end.replace("return", "end"), 1)[1]


@pytest.mark.parametrize("name", ENDS)
def test_each_prompt_is_the_last_one_its_reply_and_what_the_template_writes_next(name, tmp_path):
    tokenizer, (_, after_calls, after_answer) = save_tokenizer(name, tmp_path), ENDS[name]

    def encode(text):
        return tokenizer.encode(text).ids

    def turn(messages, text, word, end):
        """Has the model spell the word in letters, which the tokenizer never would."""
        before, _, after = text.partition(word)
        ids = [token for part in (before, *word, after, end) for token in encode(part)]
        gateway.engine.script = playing(Step(tuple(ids)), Step(finish="length"))
        reply = gateway.post(CHAT, messages=messages, return_token_ids=True, **FIELDS)
        assert reply["choices"][0]["finish_reason"] != "length"
        return reply["choices"][0]["message"], reply["prompt_token_ids"], ids

    model = {"source": str(tmp_path), "chat_template": str(real_template(name))}
    options = {"context_length": 8192, "vocab_size": tokenizer.get_vocab_size()}
    with scripted_gateway([{"options": options}], model) as gateway:
        text = written_turn(name, TOOLS, [("weather", {"city": "Paris"})])[1]
        # DeepSeek V3.2's prompt has closed the reasoning already.
        text = text.removeprefix("</think>")
        calling, first, call_ids = turn([QUESTION], text, "Paris", after_calls)
        (call,) = calling["tool_calls"]
        result = {"role": "tool", "content": "Sun", "tool_call_id": call["id"]}
        messages = [QUESTION, calling, result]
        answer, second, answer_ids = turn(
            messages, ANSWERS.get(name, "%s") % "Warm", "Warm", after_answer
        )
        third = gateway.post("/tokenize", messages=[*messages, answer, *user("More.")], **FIELDS)

    assert (calling["content"], answer["content"]) == (None, "Warm")
    call["id"] = result["tool_call_id"] = "functions.weather:0"
    if "V3.1" not in name:
        call["function"]["arguments"] = {"city": "Paris"}
    calling["content"] = ""
    assert second == first + call_ids + encode(written_after(name, "Paris", after_calls, messages))
    rest = written_after(name, "Warm", after_answer, [*messages, answer, *user("More.")])
    assert third["tokens"] == second + answer_ids + encode(rest)


@pytest.mark.parametrize(
    ("name", "written", "result"),
    [
        (
            "moonshotai-Kimi-K2",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.time:7"
            "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
            "## Return of functions.time:7",
        ),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            "[TOOL_CALLS]time[CALL_ID]abcDEF123[ARGS]{}",
            "[TOOL_RESULTS]abcDEF123",
        ),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "time", "arguments": {}, "id": "abcDEF123"}]',
            '"call_id": "abcDEF123"',
        ),
    ],
)
def test_a_result_names_its_call_as_the_model_did(name, written, result):
    replicas = [{"options": {"context_length": 4096}}]
    with scripted_gateway(replicas, {"chat_template": str(real_template(name))}) as gateway:
        gateway.engine.script, messages = saying(written), user("Now?")
        for turn in range(4):
            message = gateway.chat(messages, tools=TOOLS, return_token_ids=True)["message"]
            call_id = message["tool_calls"][0]["id"]
            messages += [message, {"role": "tool", "tool_call_id": call_id, "content": "Noon"}]
            assert last_prompt(gateway).count(result) == turn
