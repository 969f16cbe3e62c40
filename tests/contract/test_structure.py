import json
import re
from typing import Literal

import jsonschema
import numpy as np
import openai
import pytest
from pydantic import BaseModel, Field
from scipy.special import log_softmax

from tests.support.chat import CITY, TOOLS, function
from tests.support.http import CHAT, COMPLETIONS, joined, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference, tokenizer

pytestmark = pytest.mark.declined("structured_outputs", "response_format", "tools", by=["triton"])


class Place(BaseModel):
    city: str = Field(max_length=12, description="a ::= b")
    coast: bool


class Answer(BaseModel):
    place: Place
    size: Literal["small", "large"]
    stars: int = Field(ge=1, le=5)


def sdk(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="unused", max_retries=0)


@pytest.mark.trained
def test_the_sdk_parses_a_reply_into_a_pydantic_model(engine):
    options = {"response_format": Answer, "temperature": 0, "max_tokens": 100}
    reply = sdk(engine).chat.completions.parse(
        model="smol", messages=user("Describe Paris."), **options
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.trained
def test_fifty_sampled_outputs_all_fit_the_schema_or_run_out_of_tokens(engine):
    tags = {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2}
    schema = function("f", n={"type": "integer", "minimum": 3, "maximum": 40}, tags=tags)
    schema = schema["function"]["parameters"]
    fields = {"structured_outputs": {"json": schema}, "n": 50, "max_tokens": 24, "seed": 1}
    choices = engine.post(COMPLETIONS, prompt="JSON:", **fields)["choices"]
    ended = [choice["text"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(set(ended)) >= 15
    for text in ended:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2}/[é🦀]::=\x41b$"}, "[0-9]{2}/[é🦀]::=Ab"),
        ({"choice": ['a "b"\n', "c\\d"]}, r'a "b"\n|c\\d'),
        ({"grammar": 'root ::= "(" digit digit ")"\ndigit ::= [0-7]'}, r"\([0-7]{2}\)"),
        ({"grammar": 'start: "x" END\nEND: /[yz]/'}, "x[yz]"),
    ],
)
def test_each_kind_of_constraint_holds_streamed_with_ids_and_raw_logprobs(
    engine, constraint, pattern
):
    fields = {"structured_outputs": constraint, "logprobs": 0, "return_token_ids": True, "seed": 3}
    choice = joined(engine.stream(COMPLETIONS, prompt="So:", max_tokens=24, top_p=0.9, **fields))
    assert re.fullmatch(pattern, choice["text"])
    assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", 2)
    scores = reference(SMOL).scores(choice["prompt_token_ids"] + choice["token_ids"])
    assert_close(choice["logprobs"]["token_logprobs"], scores[-len(choice["token_ids"]) :])


def test_a_grammar_only_takes_tokens_away_and_the_rest_keep_their_odds(engine):
    prompt, digits = "2 + 2 = ", list("345")
    logits = reference(SMOL).logits(tokenizer(SMOL).encode(prompt))[-1]
    odds = np.exp(log_softmax(logits[tokenizer(SMOL).convert_tokens_to_ids(digits)] / 2))
    fields = {"structured_outputs": {"choice": digits}, "temperature": 2, "max_tokens": 1}
    choices = engine.post(COMPLETIONS, prompt=prompt, n=120, seed=5, **fields)["choices"]
    counts = [sum(choice["text"] == digit for choice in choices) for digit in digits]
    assert sum(counts) == 120
    assert np.all(np.abs(counts - 120 * odds) < 4 * np.sqrt(120 * odds * (1 - odds)))


@pytest.mark.trained
def test_a_json_object_may_have_any_keys(engine):
    prompt = '{"cat": "Tom"}\n{"cat": "Felix"}\n{"cat": "Kit"}\n'
    choice = engine.complete(prompt, response_format={"type": "json_object"}, temperature=0)
    assert list(json.loads(choice["text"])) == ["cat"]


@pytest.mark.declined("logprobs_mode", by=["vllm", "llama_server", "triton"])
def test_processed_logprobs_are_those_under_the_grammar(engine):
    fields = {"structured_outputs": {"regex": "[34]"}, "logprobs_mode": "processed", "logprobs": 2}
    first, end = engine.complete("2 + 2 = ", **fields)["logprobs"]["top_logprobs"]
    assert_close([np.exp(list(first.values())).sum(), end["<|im_end|>"]], [1, 0])


@pytest.mark.declined("response_format", by=["vllm"])
def test_a_keyword_that_an_engine_would_skip_is_enforced_or_refused(engine):
    schema = {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 99}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    choices = engine.post(COMPLETIONS, prompt="N:", response_format=form, n=5)["choices"]
    assert {int(choice["text"]) % 7 for choice in choices} == {0}


@pytest.mark.trained
def test_a_tool_loop_sends_the_reply_object_straight_back(engine):
    messages = user("What is the weather in Rome?")
    options = {"model": "tools", "tools": TOOLS, "temperature": 0, "max_tokens": 80}
    named = {"type": "function", "function": {"name": "weather"}}
    create = sdk(engine).chat.completions.create
    (choice,) = create(messages=messages, tool_choice=named, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in CITY["enum"]
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    options |= {"max_tokens": 8, "extra_body": {"return_token_ids": True}}
    reply = create(messages=messages, **options)
    prompt = tokenizer(SMOL).decode(reply.prompt_token_ids)
    assert '"weather", "arguments": {"city": "' in prompt and "<tool_response>\nSunny" in prompt
    assert reply.choices[0].message.content


@pytest.mark.trained
def test_a_strict_tool_holds_the_call_that_the_model_chooses_to_make(engine):
    """This model is too small to choose one, so it is shown an example that breaks the schema."""
    fields = {"model": "tools", "tools": [function("weather", True, city=CITY)], "temperature": 0}
    example = '<tool_call>\n{"name": "forecast", "arguments": {"town": "Oslo"}}\n</tool_call>'
    turn = [*user("Oslo?"), {"role": "assistant", "content": example}]
    choice = engine.chat(
        [*turn * 2, *user("Oslo?")], max_tokens=60, parallel_tool_calls=False, **fields
    )
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in CITY["enum"]
    plain = engine.post(CHAT, messages=user("Say hello."), max_tokens=4, **fields)["choices"][0]
    assert plain["message"]["content"]
