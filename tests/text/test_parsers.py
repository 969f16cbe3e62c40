"""What models really write, which is not always what their templates do."""

import json
import random
from dataclasses import replace

import pytest

from tests.support.replies import Parsed, call_of, named
from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import SLOT
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.parsers.reply_parser import ReplyFormat

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
FUNCTIONS = {"time": {}, "write": {"properties": {"text": TEXT, "line": COUNT}}}
TIME, WRITE = ("time", {}), ("write", {"text": "a"})
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
FINAL = "<|start|>assistant<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|>"
TO_WRITE = '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"text": "a"}'


def reply_in(tools, reasoning="qwen3", phase="undecided", functions=FUNCTIONS):
    return ReplyFormat(named(reasoning, REASONING_FORMATS), phase, named(tools), functions)


def read(reply, text, cut=False):
    """The reasoning, content and calls, which must not depend on the pieces."""
    whole = Parsed(reply, [text], cut).whole
    assert Parsed(reply, text, cut).whole == whole
    return whole


def element(value, key="text", name="write"):
    body = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>\nHm.\n</think>\n\nSure.\n{CALL}\n{CALL}", ("Hm.", "Sure.", [TIME] * 2)),
        (f"One.\n{CALL}\nTwo.\n{CALL}\nThree.", ("", "One.\nTwo.\nThree.", [TIME] * 2)),
        (f"<think>{CALL}</think>No.", (CALL, "No.", [])),
        (f"<think>Hm.\n{CALL}\n{CALL}\n", ("Hm.", "", [TIME] * 2)),
        (f"<think>Say {CALL} to it?", (f"Say {CALL} to it?", "", [])),
        ("</think>\n\nYes.", ("", "Yes.", [])),
        ("<think>cut short </thi", ("cut short </thi", "", [])),
        (" <thin", ("", " <thin", [])),
        ("a <think>b</think> <tool \n", ("", "a <think>b</think> <tool \n", [])),
        (f"Use <tool_call> so: {CALL}", ("", "Use <tool_call> so:", [TIME])),
        (f"<tool_call>{{oops</tool_call>{CALL}", ("", "<tool_call>{oops</tool_call>", [TIME])),
        (CALL.removesuffix("\n</tool_call>"), ("", "", [TIME])),
    ],
)
def test_text_and_reasoning_stand_anywhere_around_calls(text, expected):
    assert read(reply_in("hermes"), text) == expected


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"name": "write"}', {}),
        ('{"name": "write", "arguments": null}', {}),
        ('{"name": "write", "arguments": ""}', {}),
        ('{"arguments": {"text": "a"}, "name": "write"}', {"text": "a"}),
        ('{"type": "function", "name": "write", "parameters": {"line": 1}}', {"line": 1}),
        (r'{"name": "write", "arguments": "{\n  \"text\": \"\\\"é\\\"\"\n}"}', {"text": '"é"'}),
        (
            r'{"name": "write", "arguments": {"text": "\"}</tool_call>"}}',
            {"text": '"}</tool_call>'},
        ),
        ('{"name": "write", "arguments": {"text": "if a:\n\tb"}}', {"text": "if a:\n\tb"}),
        (r'{"name": "write", "arguments": {"text": "\ud83e\udd80"}}', {"text": "🦀"}),
    ],
)
def test_a_json_call_is_read_in_each_way_that_models_write_it(written, arguments):
    found = read(reply_in("hermes"), f"<tool_call>{written}</tool_call>")
    assert found == ("", "", [("write", arguments)])


@pytest.mark.parametrize(
    ("form", "text", "calls"),
    [
        ("qwen3_coder", element("a").removeprefix("<tool_call>\n"), [WRITE]),
        ("qwen3_coder", element("a").replace("</parameter>\n", ""), [WRITE]),
        ("qwen3_coder", element("a").removesuffix("\n</tool_call>"), [WRITE]),
        ("qwen3_coder", element("a").replace("\n", ""), [WRITE]),
        ("qwen3_coder", "<tool_call>\n<function=time>\n</function>\n</tool_call>", [TIME]),
        ("glm47", "<tool_call>time</tool_call><tool_call>time\n</tool_call>", [TIME] * 2),
        ("pythonic", "[write(text='a',), time()]", [WRITE, TIME]),
        ("pythonic", '[write(text="""a"b""", line=-1)]', [("write", {"text": 'a"b', "line": -1})]),
        (
            "pythonic",
            "[time(a=(True, None), b={'c': .5})]",
            [("time", {"a": [True, None], "b": {"c": 0.5}})],
        ),
        ("llama3_json", '{"name": "time", "arguments": {}}', [TIME]),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.time:0 "
            "<|tool_call_argument_begin|> {} <|tool_call_end|>",
            [TIME],
        ),
        ("gemma4", "<|tool_call>call:write{text:a}<tool_call|>", [WRITE]),
        ("gemma4", '<|tool_call>call:write{"text": "a"}<tool_call|>', [WRITE]),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> time:12 "
            "<|tool_call_argument_begin|> {} <|tool_call_end|> <|tool_calls_section_end|>",
            [TIME],
        ),
    ],
)
def test_a_call_with_a_usual_slip_is_still_a_call(form, text, calls):
    assert read(reply_in(form), text) == ("", "", calls)


@pytest.mark.parametrize(
    "value",
    [
        *("", " ", "\n", "\n\n  a\n\n", "\tdef f():\r\n\t\treturn 1 \n", '"a"', "a &amp; b"),
        *("</parameter>", "a\n</parameter>\nb", "</function>\n</tool_call> c", "</think>"),
        *("<parameter=line>\n1", '<|"|> a', "</arg_value> b", CALL),
    ],
)
def test_a_string_keeps_its_whitespace_and_any_marker_in_it(value):
    call = "write", {"text": value, "line": 2}
    for form in TOOL_FORMATS:
        reply, text = replace(reply_in("hermes"), tools=form), write_calls(form, [call_of(*call)])
        assert read(reply, text) == ("", "", [call]), form.name


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((TEXT, each, each) for each in ("007", "1.50", "null", "True", "[1]", '{"a": 1}')),
        *((COUNT, each, 7) for each in ("7", " 7 ", '"7"', "007")),
        (COUNT, "12345678901234567890", 12345678901234567890),
        (COUNT, "seven", "seven"),
        ({"type": "number"}, "-1e-3", -0.001),
        ({"type": "number"}, "nan", "nan"),
        *(({"type": "boolean"}, each, False) for each in ("false", "False", "FALSE")),
        *(({"type": ["string", "null"]}, each, None) for each in ("null", "None")),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "integer", "nullable": True}, "", None),
        *(({"anyOf": [TEXT, COUNT]}, *each) for each in [("7", 7), ("007", "007"), ("1.5", "1.5")]),
        ({"oneOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": "</parameter>\\n"}', {"a": "</parameter>\n"}),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1] and more", "[1] and more"),
        ({"anyOf": [TEXT, {"type": "array"}]}, str([1] * 200), [1] * 200),
        *(({}, *each) for each in [("7", 7), ("007", "007"), ("a", "a"), ("[1]", [1])]),
    ],
)
def test_a_bare_value_is_typed_by_the_tools_schema(schema, text, value):
    definitions = {"code": TEXT, "loop": {"$ref": "#/$defs/loop"}}
    functions = {"write": {"properties": {"text": schema}, "$defs": definitions}}
    ((_, arguments),) = read(reply_in("qwen3_coder", functions=functions), element(text))[2]
    assert json.dumps(arguments) == json.dumps({"text": value})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}<|start|>assistant{TO_WRITE}", ("Hm.", "", [WRITE])),
        (
            f"{ANALYSIS}<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
            f"<|start|>assistant{TO_WRITE}",
            ("Hm.", "On it.", [WRITE]),
        ),
        (f"{ANALYSIS}<|start|>assistant{ANALYSIS}{FINAL}Yes.", ("Hm.\nHm.", "Yes.", [])),
        (TO_WRITE.replace("commentary", "analysis"), ("", "", [WRITE])),
        (TO_WRITE.replace(" <|constrain|>json", "<|channel|>commentary"), ("", "", [WRITE])),
        (" to=functions.time<|channel|>commentary json<|message|>{}", ("", "", [TIME])),
        ("<|channel|>final?<|message|>Yes.<|return|>", ("", "Yes.", [])),
    ],
)
def test_the_channels_of_gpt_oss_are_told_apart(text, expected):
    assert read(reply_in("openai", "openai_gptoss"), text) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        *(("hermes", CALL.replace(*change)) for change in [("time", "other"), ("{}", "[]")]),
        *(("hermes", CALL.replace(*change)) for change in [("{}", "{,}"), ("}\n", "} x")]),
        ("hermes", CALL.replace("{}", '"no JSON"')),
        ("hermes", CALL.replace("{}", '{"a": NaN}')),
        ("hermes", CALL.replace("{}", '{"a": ' + "[" * 5000 + "]" * 5000 + "}")),
        ("hermes", f"Well:\n{CALL[:30]}"),
        ("llama3_json", '{"answer": 42}'),
        ("llama3_json", 'Try {"name": "time", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS]time[ARGS]{"a"}'),
        ("qwen3_coder", element("a", name="other")),
        ("qwen3_coder", element("a").partition("</parameter>")[0]),
        ("pythonic", "[1, 2]"),
        ("pythonic", "[time(__import__('os'))]"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_is_returned_as_content_unchanged(form, text):
    assert read(reply_in(form), text) == ("", text, [])


def test_a_call_that_a_limit_cuts_between_two_arguments_is_no_call():
    text = element("a").partition("</function>")[0]
    assert read(reply_in("qwen3_coder"), text) == ("", "", [WRITE])
    assert read(reply_in("qwen3_coder"), text, cut=True) == ("", text, [])


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_a_long_string_streams_while_it_is_written(form):
    text = write_calls(form, [call_of("write", {"text": "word " * 200})])
    reply = ReplyFormat(tools=form, functions=FUNCTIONS, streams_calls=True)
    halfway = Parsed(reply, text).parts[: text.index("word") + 500]
    assert "".join(x.arguments for *_, calls in halfway for x in calls).count("word") == 100


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_the_result_does_not_depend_on_where_the_text_is_cut(form):
    chance, count = random.Random(form.calls[0]), 0
    calls = [call_of(*each) for each in (TIME, ("write", {"text": "\\é\n", "line": 1}))]
    whole = [write_calls(form, each) for each in ([calls[0]], [calls[1]], calls)]
    for _ in range(150):
        reasoning = chance.choice(REASONING_FORMATS)
        markers = [part for each in form.spellings for part in SLOT.split(each)[::2]]
        parts = [*whole * 5, *markers, *reasoning.spellings, *' \n"{}[]\\;<é', "x" * 150]
        text = "".join(chance.choices(parts, k=chance.randint(1, 6)))
        parallel, streams, cut = (chance.random() < 0.5 for _ in range(3))
        phase = chance.choice(["undecided"] * 4 + ["thinking", "answering"])
        reply = ReplyFormat(reasoning, phase, form, FUNCTIONS, parallel, streams)
        first, second = (Parsed(reply, pieces, cut) for pieces in ([text], text))
        for name in ("reasoning", "content", "written", "ends_in_calls"):
            assert getattr(first, name) == getattr(second, name), (text, reply)
        if first.ends_in_calls:
            assert parallel or len(first.calls) == 1
            count += len(first.calls)
    assert count > 10
