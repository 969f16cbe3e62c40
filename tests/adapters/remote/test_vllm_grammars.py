"""Our grammars in vLLM's own library, xgrammar, which is another reader of the same Lark."""

import json
import subprocess
from itertools import compress, product

import jsonschema

from tests.support.chat import TOOLS
from tests.support.engines.servers import vllm_python
from tests.support.replies import NOT_JSON, Parsed, call_of, enforced_functions, named
from tests.support.schemas import ARGUMENT_SCHEMAS, ARGUMENT_VALUES, FORMAT_EXAMPLES, holding
from tokenport.formats.call_writer import write_calls
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.grammar.chat_reply import chat_reply
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.schema_rewriter import SchemaRewriter
from tokenport.text.grammar.string_formats import FORMATS
from tokenport.text.parsers.reply_parser import ReplyFormat
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Job
from tokenport_adapters.remote.vllm.grammars import limit

ACCEPTS = """
import json, sys, xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts
cases = [(xgrammar.Grammar.from_lark(lark), texts) for lark, texts in json.load(sys.stdin)]
print(json.dumps([[accepts(grammar, text) for text in texts] for grammar, texts in cases]))
"""
NO_CONTROLS = Vocabulary([b"a"], [], {})
NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
OBJECT = {"type": "object", "properties": {"a": NUMBER}}
SCHEMAS = [
    *({**NUMBER, name: 4} for name in ("minimum", "exclusiveMaximum", "multipleOf")),
    *({"type": "number", name: 2.5} for name in ("exclusiveMinimum", "maximum")),
    *({**TEXT, name: 2} for name in ("minLength", "maxLength")),
    *({"type": "array", name: 1} for name in ("minItems", "maxItems")),
    *({"type": "array", "items": NUMBER, name: 1} for name in ("minItems", "maxItems")),
    *({**TEXT, "pattern": pattern} for pattern in ("^a+$", r"^\x61b$", "b")),
    *(
        {**OBJECT, **more}
        for more in ({"required": ["a"]}, {"required": ["b"]}, {"minProperties": 1})
    ),
    {**OBJECT, "additionalProperties": NUMBER},
    {**OBJECT, "additionalProperties": True},
    {**TEXT, "pattern": "^a+$", "maxLength": 2},
    {**TEXT, "enum": ["a", 1]},
    {**TEXT, "enum": ["a", "ab"]},
    {**TEXT, "anyOf": [{"const": "a"}, {"const": 1}]},
    {"type": ["integer", "null"], "minimum": 4},
    {"minimum": 4},
    {"type": "array"},
    {"type": "object"},
    {"properties": {"a": NUMBER}},
    {"oneOf": [NUMBER, TEXT]},
    {"items": NUMBER},
    *(
        {"type": "object", "patternProperties": {"^a$": NUMBER}, **more}
        for more in ({}, {"additionalProperties": False}, {"properties": {"b": NUMBER}})
    ),
    {"anyOf": [NUMBER, TEXT], "minimum": 4},
    {"allOf": [NUMBER, {"minimum": 4}]},
    {"$ref": "#/$defs/n", "minimum": 4, "$defs": {"n": NUMBER}},
    {"$ref": "#/$defs/n", **TEXT, "$defs": {"n": {}}},
    {"type": "array", "prefixItems": [NUMBER], "items": TEXT},
]
VALUES = [1, 3, 4, 8, 2.5, 3.5, None, True, "", "a", "ab", "aaa", "\u061b", "é🦀", "a\n"]
VALUES += [[], [1], [1, 2], ["a"], [1, "a"], {}, {"a": 1}, {"a": "x"}, {"b": 1}, {"a": 1, "b": "x"}]


def accepted(cases):
    command = [vllm_python(), "-c", ACCEPTS]
    return json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True))


def grammar_of(reply, or_text=False):
    writer = LarkWriter(NO_CONTROLS)
    return writer.finish(
        chat_reply(writer, reply, enforced_functions(reply), or_text=or_text), "tools"
    )


def test_each_format_of_tool_call_is_enforced_after_thinking_and_beside_free_text():
    cases, expected = [], []
    functions = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for form, or_text in product(TOOL_FORMATS, (False, True)):
        thinking = named("openai_gptoss" if form.name == "openai" else "qwen3", REASONING_FORMATS)
        thought = f"Hm <a> </th.{thinking.closings[0]}{thinking.message_start}"
        calls = [call_of("weather", {"city": "Rome"}), call_of("time", {})][: 1 + form.parallel]
        call, text = (
            write_calls(form, calls),
            "".join(thinking.answer_openings[:1]) + "It is <hot>.",
        )
        lark = grammar_of(ReplyFormat(thinking, "thinking", form, functions), or_text).lark
        cases.append(
            (lark, [thought + each for each in (call, call.replace("Rome", "Oslo"), text)])
        )
        expected.append([True, False, or_text])
    assert accepted(cases) == expected


def test_a_value_that_is_not_written_as_json_is_held_to_its_schema():
    replies, cases = [], []
    for name, schema in product(NOT_JSON, map(holding, ARGUMENT_SCHEMAS)):
        reply = ReplyFormat(tools=named(name), functions={"f": schema}, is_constrained=True)
        if limit(Job([], 0), grammar := grammar_of(reply)) is None:
            calls = ([call_of("f", {"x": value})] for value in ARGUMENT_VALUES)
            replies.append(reply)
            cases.append((grammar.lark, [write_calls(reply.tools, each) for each in calls]))
    assert len(cases) >= len(NOT_JSON) * (len(ARGUMENT_SCHEMAS) - 2)
    for reply, (_, texts), verdicts in zip(replies, cases, accepted(cases), strict=True):
        assert any(verdicts), reply
        for text in compress(texts, verdicts):
            jsonschema.validate(Parsed(reply, [text]).calls[0][1], reply.functions["f"])


def test_a_schema_is_sent_to_vllm_only_if_all_that_it_then_allows_is_valid():
    sent = {}
    for schema in SCHEMAS:
        writer = LarkWriter(NO_CONTROLS)
        grammar = writer.finish(writer.schema(schema), "")
        if limit(Job([], 0), grammar) is None:
            sent[grammar.lark] = jsonschema.Draft202012Validator(schema)
    texts = [json.dumps(value, ensure_ascii=False) for value in VALUES]
    verdicts = accepted([(lark, texts) for lark in sent])
    wrong = [
        (validator.schema, value)
        for validator, row in zip(sent.values(), verdicts, strict=True)
        for value, allowed in zip(VALUES, row, strict=True)
        if allowed and not validator.is_valid(value)
    ]
    assert (wrong, len(sent) >= 12) == ([], True)


def test_the_rewrites_of_libraries_schemas_are_enforced_there_too():
    def keys(names):
        return {"type": "object", "propertyNames": names, "additionalProperties": NUMBER}

    def tagged(tag):
        return {"type": "object", "properties": {"is": {"const": tag, "default": tag}}}

    cases = [
        (keys(TEXT), {"a": 1}, {"a": "x"}),
        (keys({**TEXT, "enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
        (keys({**TEXT, "pattern": "^a+$"}), {"aa": 1}, {"b": 1}),
        ({"oneOf": [tagged("cat"), tagged("dog")]}, {"is": "dog"}, {}),
        ({**TEXT, "format": "password"}, "a", 1),
        *(({**TEXT, "format": name}, good, "?") for name, good in FORMAT_EXAMPLES.items()),
    ]
    assert FORMAT_EXAMPLES.keys() == FORMATS.keys()
    given = []
    for schema, *values in cases:
        writer = LarkWriter(NO_CONTROLS)
        grammar = writer.finish(writer.schema(SchemaRewriter(schema).result), "")
        assert limit(Job([], 0), grammar) is None, schema
        given.append((grammar.lark, list(map(json.dumps, values))))
    assert accepted(given) == [[True, False]] * len(cases)
