"""Tool calls and reasoning through the API, from an engine that says what it is told to."""

import json

import openai
import pytest

from tests.support.chat import TOOLS, function, real_template, saying
from tests.support.engines.scripted import scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, joined, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer

THOUGHT = "<think>\nParis 🦀 first.\n</think>"
FIRST = '\n\nOn it.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
SECOND = '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
CALLS = [{"name": "weather", "arguments": '{"city": "Paris"}'}, {"name": "time", "arguments": "{}"}]
ASK = {"messages": user("Weather?"), "tools": TOOLS}
LONG = [{"options": {"context_length": 4096}}]


def with_template(name, **model):
    return scripted_gateway(LONG, {"chat_template": str(real_template(name)), **model})


@pytest.fixture(scope="module")
def qwen():
    with with_template("Qwen-Qwen3-0.6B") as gateway:
        yield gateway


def prompt_sent(gateway):
    return tokenizer(SMOL).decode(gateway.engine.jobs[-1].prompt)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_a_step", [1, 3, 1000])
def test_reasoning_and_calls_keep_their_ids_logprobs_and_counts(qwen, stream, tokens_a_step):
    qwen.engine.script = saying(text := THOUGHT + FIRST + SECOND, tokens_a_step)
    fields = {**ASK, "logprobs": True, "return_token_ids": True, "n": 2}
    if stream:
        chunks = qwen.stream(CHAT, **fields, stream_options={"include_usage": True})
        choice, usage = joined(chunks, 1), chunks[-1]["usage"]
    else:
        reply = qwen.post(CHAT, **fields)
        choice, usage = reply["choices"][1], reply["usage"]
    message, ids = choice["message"], [*tokenizer(SMOL).encode(text), 2]
    assert (message["reasoning_content"], message["content"]) == ("Paris 🦀 first.", "On it.")
    assert [call["function"] for call in message["tool_calls"]] == CALLS
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert [call.get("index") for call in message["tool_calls"]] == (
        [0, 1] if stream else [None] * 2
    )
    assert (choice["token_ids"], choice["finish_reason"]) == (ids, "tool_calls")
    assert 2 * len(choice["logprobs"]["content"]) == usage["completion_tokens"] == 2 * len(ids)
    thinking = len(tokenizer(SMOL).encode(THOUGHT))
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * thinking}


def test_the_sdk_adds_up_a_stream_and_sends_it_back_as_the_model_wrote_it(qwen):
    qwen.engine.script = saying(THOUGHT + FIRST + SECOND)
    client = openai.OpenAI(base_url=f"{qwen.url}/v1", api_key="unused")
    with client.chat.completions.stream(model="org/smol", **ASK) as stream:
        message = stream.get_final_completion().choices[0].message
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": "7"} for each in message.tool_calls
    ]
    messages = [*ASK["messages"], message, *results]
    client.chat.completions.create(model="org/smol", messages=messages, tools=TOOLS)
    assert f"assistant\n{THOUGHT}{FIRST}{SECOND}<|im_end|>" in prompt_sent(qwen)


def test_reasoning_is_accepted_under_both_names(qwen):
    for name in ("reasoning", "reasoning_content"):
        qwen.chat([*user("a"), {"role": "assistant", "content": "b", name: "because"}])
        assert "<think>\nbecause\n</think>" in prompt_sent(qwen)


def test_without_parallel_calls_the_reply_ends_where_a_second_begins(qwen):
    qwen.engine.script = saying(FIRST + SECOND)
    choice = qwen.chat(**ASK, parallel_tool_calls=False, return_token_ids=True)
    assert ([call["function"] for call in choice["message"]["tool_calls"]]) == CALLS[:1]
    assert tokenizer(SMOL).decode(choice["token_ids"]) == f"{FIRST}\n<tool_call>"
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("text", "ends", "fields"),
    [
        (SECOND, True, {"tool_choice": "none"}),
        (SECOND, True, {"tools": []}),
        (SECOND[:30], False, {}),
    ],
)
def test_a_call_that_is_unasked_or_cut_short_is_content(qwen, text, ends, fields):
    qwen.engine.script = saying(text, ends=ends)
    choice = qwen.chat(**ASK | fields)
    assert choice["message"] == {"role": "assistant", "content": text, "refusal": None}
    assert choice["finish_reason"] == ("stop" if ends else "length")
    assert qwen.complete("a")["text"] == text


def test_a_tools_prose_stays_out_of_its_grammar_but_arguments_of_those_names_stay(qwen):
    title = {"type": "array", "items": {"const": {"title": "kept"}, "description": "A long story."}}
    tool = function("f", title=title, description={"type": "string", "title": "A long story."})
    qwen.engine.script = saying("a")
    qwen.send(CHAT, messages=user("a"), tools=[tool], tool_choice="required")
    (schema,) = qwen.engine.jobs[-1].grammar.schemas
    assert json.loads(schema)["properties"] == {
        "title": {"type": "array", "items": {"const": {"title": "kept"}}},
        "description": {"type": "string"},
    }


def test_only_required_named_or_strict_tools_need_a_grammar(qwen):
    named = {"type": "function", "function": {"name": "time"}}
    cases = [
        {},
        {"tool_choice": "required"},
        {"tool_choice": named},
        {"tools": [function("a", True)]},
    ]
    for fields in cases:
        qwen.chat(**ASK | fields)
    assert [bool(job.grammar) for job in qwen.engine.jobs[-4:]] == [False, True, True, True]


def test_allowed_tools_narrow_what_may_be_called_and_leave_the_prompt_as_it_is(qwen):
    qwen.engine.script = saying(FIRST + SECOND)
    for mode in ("auto", "required"):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
        choice = qwen.chat(**ASK, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
        assert [call["function"] for call in choice["message"]["tool_calls"]] == CALLS[1:]
        assert "Gives the weather" in prompt_sent(qwen)
        assert bool(qwen.engine.jobs[-1].grammar) == (mode == "required")


def test_mistral_gets_ids_that_its_template_takes_even_from_another_models_history():
    with with_template("mistralai-Mistral-Nemo-Instruct-2407") as gateway:
        gateway.engine.script = saying('[TOOL_CALLS][{"name": "time", "arguments": {}}]')
        message = gateway.chat(**ASK)["message"]
        assert (message["content"], len(message["tool_calls"][0]["id"])) == (None, 9)
        message["tool_calls"][0]["id"] = "call_from_elsewhere"
        result = {"role": "tool", "tool_call_id": "call_from_elsewhere", "content": "7"}
        assert gateway.chat([*ASK["messages"], message, result], tools=TOOLS)


def test_the_settings_override_what_the_template_shows():
    with with_template("Qwen-Qwen3-0.6B", reasoning_parser="none", tool_parser="none") as gateway:
        gateway.engine.script = saying(THOUGHT)
        assert gateway.chat(user("a"))["message"]["content"] == THOUGHT
        assert "tool_parser" in gateway.refused(CHAT, **ASK)["message"]
    with scripted_gateway(model={"reasoning_parser": "deepseek_r1"}) as gateway:
        gateway.engine.script = saying(f"{THOUGHT} Yes")
        assert gateway.chat(user("a"))["message"]["content"] == "Yes"


def test_reasoning_effort_reaches_a_template_that_reads_it_and_is_else_refused(qwen):
    with with_template("openai-gpt-oss-120b") as gateway:
        gateway.chat(user("a"), reasoning_effort="high", max_tokens=1)
        assert "Reasoning: high" in prompt_sent(gateway)
    assert qwen.refused(CHAT, **ASK, reasoning_effort="low")["param"] == "reasoning_effort"


def test_a_template_without_tools_is_refused_with_the_remedy(scripted):
    assert "chat_template: chatml-tools" in scripted.refused(CHAT, **ASK)["message"]


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


CHAIN = {"$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)} | {"5000": {}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema({"type": "strng"}), "Invalid type: strng"),
        (schema({"uniqueItems": "yes"}), "at uniqueItems"),
        (schema({"not": {"$ref": "http://127.0.0.1:1/a"}}), "same schema"),
        (schema({"$ref": "#/$defs/none"}), "none"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (schema({"$ref": "#/$defs/0", **CHAIN}), "too deep"),
        (schema({"description": "a" * 200_000}), "max_grammar_chars"),
        ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
        ({"structured_outputs": {"regex": "(?!a)"}}, "look-around"),
        ({**schema({}), "continue_final_message": True}, "has begun"),
        ({"structured_outputs": {"grammar": "root ::= other"}}, "other"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "one of"),
        ({"structured_outputs": {"regx": "a"}}, "'regex'"),
        ({"structured_outputs": {"regex": "a"}, **schema({})}, "one of them"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "no tools"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tim"}}},
            "'time'",
        ),
        ({"tools": TOOLS * 2}, "two functions"),
        ({"tools": [function("a b")]}, "name"),
        ({"tools": [function("a", True, x={"type": "strng"})]}, "strng"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_a_400_before_any_engine_is_called(qwen, fields, cause):
    before = len(qwen.engine.jobs)
    assert cause in qwen.refused(CHAT, messages=user("a"), **fields)["message"]
    assert len(qwen.engine.jobs) == before
    assert qwen.send(COMPLETIONS, prompt="a", **schema({"title": cause})).status_code == 200
