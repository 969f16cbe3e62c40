"""Tools that take one text, perhaps in a grammar."""

import json
import random
import re
from itertools import islice

import pytest

from tests.support.chat import call_text, last_prompt, saying, slowly
from tests.support.dialects import RESPONSES, respond, stream_events
from tests.support.http import user
from tests.support.replies import Constraint, Parsed, call_of, named
from tokenport.api.openai.responses.custom_input import CustomInput
from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import SLOT
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.parsers.reply_parser import ReplyFormat

PATCH = '*** Begin\n+print("é\\n")\n+\tpass\n*** End'
PATCH_GRAMMAR = """start: "*** Begin" LF line+ "*** End"
line: "+" /(.+)/ LF  // One added line.
%import common.LF
"""
PATCH_REGEX = r"\*\*\* Begin\n(\+.+\n)+\*\*\* End"
EDIT = {"type": "custom", "name": "edit", "description": "Edits a file."}
ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def with_grammar(definition, syntax="lark"):
    return {**EDIT, "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def test_a_call_has_the_bare_text_and_is_sent_back_as_it_was_written(qwen, stream):
    written = call_text("edit", input=PATCH).replace("\\u00e9", "é")
    qwen.engine.script = slowly(saying(written))
    (call,) = respond(qwen, stream, input="Edit.", tools=[EDIT])["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "edit", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    respond(qwen, input=[*user("Edit."), call, result], tools=[EDIT])
    assert written in last_prompt(qwen)


def test_the_text_streams_while_it_is_written(qwen):
    qwen.engine.script = slowly(saying(call_text("edit", input=PATCH * 5)))
    events = stream_events(qwen, RESPONSES, input="Edit.", tools=[EDIT])
    assert sum(each["type"] == "response.custom_tool_call_input.delta" for each in events) > 10


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": PATCH + "🦀\0"}), PATCH + "🦀\0"),
        (' {\n"input" : "a" , "more": "b"}', "a"),
        ('{"why": "%s", "input": "a"}' % ("b" * 99), "a"),
        ('{"patch": "a"}', "a"),
        ("{}", ""),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
    ],
)
def test_the_text_is_the_same_however_the_arguments_are_cut(arguments, text):
    for size in (1, 2, 3, 7, len(arguments)):
        reader = CustomInput()
        pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(pieces) + reader.finish(arguments) == reader.text == text


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_the_grammar_holds_in_every_format(form):
    reply = ReplyFormat(None, "answering", form, {"edit": ONE_TEXT}, is_constrained=True)
    grammar, chance = Constraint(reply, inputs={"edit": PATCH_GRAMMAR}), random.Random(0)
    for text, is_valid in ((PATCH, True), (PATCH.replace("+p", "p"), False), (PATCH[:-1], False)):
        assert grammar.allows(write_calls(form, [call_of("edit", {"input": text})])) == is_valid
    words = ["*** End", "+", "\n", "\\n", '"', '\\"', "\\\\", "a"]
    # A bare text that holds the format's own markers cannot be read back.
    if form.syntax != "elements":
        words += [part for each in form.spellings for part in SLOT.split(each)[::2] if part]
    samples = list(islice(filter(None, (grammar.sample(chance, words) for _ in range(200))), 3))
    calls = [call for each in samples for call in Parsed(reply, [each]).calls]
    assert len(calls) >= 3
    assert all(re.fullmatch(PATCH_REGEX, arguments["input"]) for _, arguments in calls), samples


@pytest.mark.parametrize(
    ("lark", "valid", "invalid"),
    [
        ('?start: item ("\\n" item)* -> rows\nitem: /[^\\n]+/', 'a"\nb', "a\n\nb"),
        ('start: "(" start ")" | ESCAPED_STRING\n%import common.ESCAPED_STRING', '(("a"))', '("a"'),
        ("start: INT+\n%import common (INT, WS)\n%ignore WS", "1\n2 3", "1,2"),
        ('start: word?\nword: "a".."c"\n  | "start"  # or no word', "", "d"),
    ],
)
def test_each_kind_of_grammar_holds_inside_a_quoted_string(lark, valid, invalid):
    reply = ReplyFormat(None, "answering", named("hermes"), {"edit": ONE_TEXT}, is_constrained=True)
    grammar = Constraint(reply, inputs={"edit": lark})
    assert grammar.allows(call_text("edit", input=valid))
    assert not grammar.allows(call_text("edit", input=invalid))


@pytest.mark.parametrize(
    "tool", [with_grammar('start: "\\"" /[0-9]{3}/ "\\n"'), with_grammar(r'"\d{3}\n', "regex")]
)
def test_a_real_model_is_held_to_the_grammar(local, tool):
    fields = {"tools": [tool], "tool_choice": {"type": "custom", "name": "edit"}, "temperature": 0}
    (call,) = respond(local, True, model="tools", input="Edit.", max_tokens=60, **fields)["output"]
    assert re.fullmatch(r'"\d{3}\n', call["input"])


@pytest.mark.parametrize(
    "tool", [with_grammar("start: missing"), with_grammar("(", "regex"), with_grammar("}\nx: {")]
)
def test_a_grammar_that_cannot_be_read_is_refused(qwen, tool):
    error = qwen.refused(RESPONSES, input="Edit.", tools=[tool])
    assert (error["code"], error["param"]) == ("invalid_grammar", "tools")
