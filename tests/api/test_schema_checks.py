"""What no grammar can hold is checked on the output, and an error names the tool and the place."""

import openai
import pydantic
import pytest

from tests.support.chat import call_text, function, saying
from tests.support.dialects import create_message, respond
from tests.support.http import CHAT, joined, user
from tokenport.api.common import constraints

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"x": UNIQUE}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
TWICE, ONCE = '{"x": [1, 1]}', '{"x": [1, 2]}'


@pytest.mark.parametrize(("text", "is_valid"), [(TWICE, False), (ONCE, True)])
def test_every_api_says_when_an_answer_breaks_its_schema(scripted, text, is_valid):
    scripted.engine.script = saying(text)
    chat = {"messages": user("a"), "response_format": FORMAT}
    output = {"format": {"type": "json_schema", "schema": SCHEMA}}
    named = {"format": {**output["format"], "name": "a"}}
    sampling = {"structured_outputs": {"json": SCHEMA}}
    tokens = scripted.post("/inference/v1/generate", token_ids=[5], sampling_params=sampling)
    choices = [scripted.chat(**chat), joined(scripted.stream(CHAT, **chat)), tokens["choices"][0]]
    choices.append(scripted.complete("a", response_format=FORMAT))
    assert {x["finish_reason"] for x in choices} == {"stop" if is_valid else "content_filter"}
    for stream in (False, True):
        response = respond(scripted, stream, input="a", text=named)
        message = create_message(scripted, stream, messages=user("a"), output_config=output)
        assert response["status"] == ("completed" if is_valid else "incomplete")
        assert message["stop_reason"] == ("end_turn" if is_valid else "refusal")
        choices += [response, message]
    for each in choices:
        assert "schema_error" not in each if is_valid else "at x" in each["schema_error"]
    meta = scripted.post("/generate", text="a", sampling_params=sampling)["meta_info"]
    assert meta["finish_reason"]["type"] == ("stop" if is_valid else "abort")


def test_the_sdk_does_not_parse_such_an_answer(scripted):
    scripted.engine.script = saying(TWICE)
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="-")
    model = pydantic.create_model("Numbers", x=set[int])
    with pytest.raises(openai.ContentFilterFinishReasonError):
        client.chat.completions.parse(model="org/smol", messages=user("a"), response_format=model)


def test_a_call_is_checked_against_its_own_tools_schema(qwen):
    tools = [function("any", True, x={"type": "array"}), function("each_once", True, x=UNIQUE)]
    for name, reason in [("any", "tool_calls"), ("each_once", "content_filter")]:
        qwen.engine.script = saying(call_text(name, x=[1, 1]))
        choice = qwen.chat(user("a"), tools=tools)
        assert choice["finish_reason"] == reason
    assert "'each_once'" in choice["schema_error"]


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "string", "pattern": "(a"}, "properties.x"),
        ({"type": "array", "items": {"$ref": "https://example.com/a"}}, "properties.x.items"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "properties.x"),
    ],
)
def test_an_error_names_the_tool_and_the_place(qwen, schema, place):
    tools = [function("sound", x=UNIQUE), function("faulty", x=schema)]
    error = qwen.refused(CHAT, messages=user("a"), tools=tools, tool_choice="required")
    assert (error["code"], error["param"]) == ("invalid_grammar", "tools")
    assert "'faulty'" in error["message"] and place in error["message"]
    assert not any(word in error["message"] for word in ("lenient", "coerce", "x-guidance"))


def test_a_schema_is_rewritten_once_and_any_change_makes_another_grammar(qwen, monkeypatch):
    rewritten, rewrite = [], constraints.SchemaRewriter
    monkeypatch.setattr(
        constraints, "SchemaRewriter", lambda *x: rewritten.append(x) or rewrite(*x)
    )
    tools = [function("first", True, x={"const": 1}), function("second", True)]
    changes = [
        {},
        {"tools": [function("first", True, x={"const": True}), tools[1]]},
        {"tools": [function("first", False, x={"const": 1}), tools[1]]},
        {"tool_choice": "required"},
        {"parallel_tool_calls": False},
        {"response_format": FORMAT},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ]

    def grammars():
        for change in changes:
            qwen.chat(user("a"), max_tokens=1, **{"tools": tools, **change})
        return [job.grammar.lark for job in qwen.engine.jobs[-len(changes) :]]

    first, count = grammars(), len(rewritten)
    assert len(set(first)) == len(changes) <= count
    assert (grammars(), len(rewritten)) == (first, count)
