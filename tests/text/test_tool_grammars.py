"""The grammars of chat replies: all that they allow is read as calls that fit their schemas."""

import json
import random
import re
from itertools import islice, product

import jsonschema
import pytest

from tests.support.replies import (
    BYTES,
    NOT_JSON,
    Constraint,
    Parsed,
    call_of,
    named,
    with_control_tokens,
)
from tests.support.schemas import ARGUMENT_SCHEMAS, ARGUMENT_VALUES, holding
from tokenport.errors import ApiError
from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import SLOT, pieces
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.grammar.marker_regex import text_without
from tokenport.text.parsers.reply_parser import ReplyFormat

HERMES = named("hermes")
TIME = {"time": {"type": "object", "additionalProperties": False}}
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def constrained(form, functions, reasoning=None, phase="answering"):
    return ReplyFormat(reasoning, phase, form, functions, is_constrained=True)


def is_valid(arguments, schema):
    checker = jsonschema.FormatChecker(["date", "ipv4", "uuid"])
    return jsonschema.Draft202012Validator(schema, format_checker=checker).is_valid(arguments)


@pytest.mark.parametrize("form", REASONING_FORMATS, ids=lambda form: form.name)
def test_a_grammar_holds_only_after_the_reasoning(form):
    thought = f"a <tool_call> {{ </th\n{form.closings[0]}{form.message_start}"
    inside, before = (
        Constraint(constrained(HERMES, TIME, form, phase)) for phase in ("thinking", "undecided")
    )
    assert inside.allows(thought + CALL) and before.allows(form.openings[0] + thought + CALL)
    assert before.allows(CALL)
    assert not inside.allows(thought + "no") and not inside.allows(thought + thought + CALL)


@pytest.mark.parametrize("form", REASONING_FORMATS, ids=lambda form: form.name)
def test_an_answer_under_a_schema_follows_free_reasoning(form):
    reply = ReplyFormat(form, "undecided")
    head = f"{form.openings[0]}Hm {{.{form.closings[0]}{form.message_start}"
    head += "".join(form.answer_openings[:1])
    grammar = Constraint(reply, answer={"type": "integer"})
    assert grammar.allows(f"{head}42") and not grammar.allows(f"{head}No.")
    assert Parsed(reply, [f"{head}42"]).whole == ("Hm {.", "42", [])


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_whatever_is_sampled_under_a_grammar_is_read_as_valid_calls(form):
    text, chance = {"type": "string"}, random.Random(form.calls[0])
    properties = {
        "a": text,
        "b": {"type": ["integer", "null"]},
        "c": {"type": "array", "items": text, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": ["a"]}
    functions = {"f": schema | {"additionalProperties": False}, **TIME}
    reply = constrained(form, functions)
    words = [word for each in form.spellings for kind, word in pieces(each) if kind == "text"]
    words += [part for each in form.spellings for part in SLOT.split(each)[::2] if part]
    words += [*"fab7\"',)]}\n\\", "time", "null"]
    for vocabulary in (BYTES, with_control_tokens(form.spellings)):
        grammar = Constraint(reply, vocabulary)
        samples = list(islice(filter(None, (grammar.sample(chance, words) for _ in range(200))), 6))
        assert len(samples) == 6
        for sampled in samples:
            parsed = Parsed(reply, [sampled])
            assert parsed.ends_in_calls and not parsed.content, sampled
            assert all(is_valid(given, functions[name]) for name, given in parsed.calls), sampled


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_value_that_is_not_written_as_json_is_allowed_just_if_its_schema_does(name):
    form = named(name)
    for schema in map(holding, ARGUMENT_SCHEMAS):
        reply = constrained(form, {"f": schema})
        grammar, allowed = Constraint(reply), 0
        for value in ARGUMENT_VALUES:
            text = write_calls(form, [call_of("f", {"x": value})])
            if grammar.allows(text):
                ((_, arguments),) = Parsed(reply, [text]).calls
                assert is_valid(arguments, schema), (schema, text)
                allowed += 1
            else:
                assert not is_valid({"x": value}, schema), (schema, text)
        assert allowed, schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "strng"),
        ({"$ref": "#/$defs/none"}, "points to nothing"),
        ({"enum": ["</parameter>"]}, "holds the marker"),
    ],
)
def test_a_schema_that_a_format_cannot_enforce_is_refused_with_the_cause(schema, cause):
    with pytest.raises(ApiError, match=f"'f' cannot be enforced at properties.x.*{cause}"):
        Constraint(constrained(named("qwen3_coder"), {"f": holding(schema)}))


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_plain_text_and_a_second_call_are_allowed_only_if_the_request_does(form):
    once, twice = (write_calls(form, [call_of("time", {})] * count) for count in (1, 2))
    for parallel, or_text in product((False, True), repeat=2):
        grammar = Constraint(ReplyFormat(None, "answering", form, TIME, parallel), or_text=or_text)
        assert grammar.allows(once)
        assert grammar.allows(twice) == (parallel and form.parallel)
        assert grammar.allows(json.dumps("It is < 5 [T] here.")) == or_text


@pytest.mark.parametrize("markers", [("<ab>",), ("aab",), ("<a<", "b>"), ("abab", "ba<")])
def test_the_regexes_for_text_without_markers_agree_with_a_plain_search(markers):
    without, through = (re.compile(text_without(markers, then)) for then in (None, markers[0]))
    for text in map("".join, product("<ab>x", repeat=6)):
        assert bool(without.fullmatch(text)) == all(each not in text for each in markers)
        is_first = text.endswith(markers[0]) and all(each not in text[:-1] for each in markers)
        assert bool(through.fullmatch(text)) == is_first
