"""Formats that a config describes, or that a tokenizer's `response_template` declares."""

import json
import logging

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from tests.support.chat import function, real_template
from tests.support.parts import SMOL, copy_tokenizer
from tests.support.replies import Constraint, Parsed, call_of
from tokenport.config.checks import ConfigError, parse_config
from tokenport.formats.call_writer import write_calls
from tokenport.text.load import load_text
from tokenport.text.parsers.reply_parser import ReplyFormat
from tokenport_adapters.errors import LoadError

TOOL = function("add", a={"type": "integer"}, note={"type": "string"})
FUNCTIONS = {"add": TOOL["function"]["parameters"]}
CALL = "add", {"a": 1, "note": "007"}
JSON = json.dumps(CALL[1])
# It lists the tools, and leaves it to a format to say how calls are written.
TEMPLATE = "{{ tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
THINKING = {"open": "<ponder>", "close": "</ponder>", "content": "text"}
BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def config_of(source="model", **model):
    entry = {"source": str(source), "replicas": [{"engine": "transformers"}], **model}
    return parse_config({"models": {"m": entry}}).models["m"]


@pytest.fixture
def load(tmp_path):
    copy_tokenizer(SMOL, tmp_path)

    def load(response_template=None, **model):
        file = tmp_path / "tokenizer_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"response_template": response_template})
        )
        return load_text(config_of(tmp_path, **{"chat_template": TEMPLATE, **model}), str(tmp_path))

    return load


def reply_of(text):
    return ReplyFormat(text.reasoning_format, "undecided", text.tool_format, FUNCTIONS)


def declaring(**fields):
    fields = {"content": {"content": "text"}, **fields}
    return {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>", "fields": fields}


@pytest.mark.parametrize(
    ("description", "calls"),
    [
        ({"call": "<call {name}>{arguments}</call>"}, f"<call add>{JSON}</call>\n" * 2),
        (
            {"call": '{"tool": "{name}", "input": {arguments}}', "separator": ", "}
            | {"opening": "TOOLS: [", "closing": "]"},
            "TOOLS: [%s, %s]" % ((f'{{"tool": "add", "input": {JSON}}}',) * 2),
        ),
        (
            {"call": "<use {name}>\n{arguments}\n</use>", "argument": "<{key}>{value}</{key}>\n"},
            "<use add>\n<a>1</a>\n<note>007</note>\n</use>\n" * 2,
        ),
        (
            {"call": "@@{name}\n{arguments}@@end", "argument": "{key}: {value}\n"},
            "@@add\na: 1\nnote: 007\n@@end\n" * 2,
        ),
        ({"call": ">>> {name}{arguments}", "syntax": "python"}, ">>> add(a=1, note='007')\n" * 2),
        (
            {"call": "§{name}{arguments}", "syntax": "gemma", "quote": "~"},
            "§add{a:1,note:~007~}" * 2,
        ),
    ],
)
def test_a_described_format_is_parsed_and_enforced(load, description, calls):
    reasoning = {"opening": "<ponder>", "closing": "</ponder>"}
    text = load(tool_parser=description, reasoning_parser=reasoning)
    assert (text.tool_parser, text.reasoning_parser) == ("custom", "custom")
    reply, written = reply_of(text), f"<ponder>Hm.</ponder>On it. {calls.strip()}"
    assert Parsed(reply, written).whole == ("Hm.", "On it.", [CALL] * 2)
    grammar = Constraint(reply, or_text=True)
    assert grammar.allows(written) and not grammar.allows(written.replace("1", "one"))
    assert grammar.allows(write_calls(text.tool_format, [call_of(*CALL)]))


def test_a_description_that_cannot_be_read_back_stops_the_load(load):
    with pytest.raises(LoadError, match="cannot be read back"):
        load(tool_parser={"call": "<a>{name}x{arguments}"})


@pytest.mark.parametrize(("setting", "warns"), [("hermes", False), ("mistral", True)])
def test_a_setting_that_contradicts_the_template_gets_a_warning(load, caplog, setting, warns):
    load(tool_parser=setting, chat_template="chatml-tools")
    assert ("the chat template writes calls as hermes" in caplog.text) == warns


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"tool_parser": "qwen3coder"}, "tool_parser.*nearest is 'qwen3_coder'"),
        ({"reasoning_parser": "deepseek-r1"}, "reasoning_parser.*'deepseek_r1'"),
        ({"tool_parser": {}}, r"tool_parser\.call"),
        ({"tool_parser": {"call": "<a>{name}</a>"}}, r"tool_parser\.call.*\{arguments\} once"),
        ({"tool_parser": {"call": "{name}{arguments}", "sytax": "json"}}, "'syntax'"),
        ({"tool_parser": {"call": "{name}{arguments}", "syntax": "gemma"}}, r"tool_parser\.quote"),
        ({"tool_parser": {"call": "{name}{arguments};", "argument": "{value}"}}, r"\{key\}"),
        ({"tool_parser": "auto"}, "Leave the key out"),
        ({"stream_tool_calls": True}, "under defaults"),
        ({"tool_parser": {"call": "{name}{arguments}", "quote": "~"}}, "remove it"),
        ({"tool_parser": {"call": "<a {name} {idx}>{arguments}"}}, r"\{idx\}, which is no slot"),
        ({"tool_parser": {"call": r"<a {name}>\n{arguments}"}}, "double quotes"),
        ({"tool_parser": {"call": '{"a": "{name}", "b": "{arguments}"}'}}, "Leave them out"),
        ({"tool_parser": {"call": '{"a": {name}, "b": {arguments}}'}}, "needs quotes"),
        ({"tool_parser": {"call": '{{"a": "{name}", "b": {arguments}}}'}}, "doubled"),
        ({"tool_parser": {"call": "!{name}({arguments})", "syntax": "python"}}, "its own"),
        ({"reasoning_parser": {"start": "<a>"}}, "opening and closing"),
        ({"reasoning_parser": {"opening": "<a>"}}, r"reasoning_parser\.closing"),
        ({"reasoning_parser": {"opening": "<a>", "closing": " "}}, "whitespace"),
    ],
)
def test_a_bad_description_is_refused_with_its_key_and_cause(setting, cause):
    with pytest.raises(ConfigError, match=cause):
        config_of(**setting)


@pytest.mark.parametrize(
    ("field", "calls"),
    [
        (
            {"open": "<run>", "close": "</run>", "content": "json"}
            | {"transform": {"type": "function", "function": "{content}"}},
            f'<run>{{"name": "add", "arguments": {JSON}}}</run>' * 2,
        ),
        (
            {"open_pattern": r"\[do (?P<name>\w+)\]\s*", "close": "[done]", "content": "json"},
            f"[do add]\n{JSON}[done]" * 2,
        ),
        (
            {"open_pattern": r'<use tool="(?P<name>[^"]+)">', "close": "</use>"}
            | {"content": "xml-inline"}
            | {"content_args": {"tag_pattern": r'<set k="(?P<key>\w+)">(?P<value>.*?)</set>'}},
            '<use tool="add"><set k="a">1</set><set k="note">007</set></use>' * 2,
        ),
    ],
)
def test_a_response_template_is_read_as_transformers_reads_it(load, field, calls):
    field = {"repeats": True, "transform": BY_NAME} | field
    template = declaring(reasoning_content=THINKING, tool_calls=field)
    text, written = load(template), f"<ponder>Hm.</ponder>On it.{calls}"
    expected = parse_response(written, template, prefix="<|im_start|>", tools=[TOOL])
    made = [(x["function"]["name"], x["function"]["arguments"]) for x in expected["tool_calls"]]
    assert (text.tool_parser, text.reasoning_parser, made) == ("hf", "hf", [CALL] * 2)
    whole = expected["reasoning_content"], expected["content"], made
    assert Parsed(reply_of(text), written).whole == whole
    assert Constraint(reply_of(text), or_text=True).allows(written)


@pytest.mark.parametrize(
    ("model_type", "template", "name"),
    [
        ("qwen3", "Qwen-Qwen3-0.6B", "hermes"),
        ("qwen3_5", "Qwen3.5-4B", "qwen3_coder"),
        ("gemma4", "google-gemma-4-31B-it", "gemma4"),
    ],
)
def test_a_built_in_format_that_covers_a_response_template_is_preferred(
    load, model_type, template, name
):
    (declared,) = (x for types, x in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    chosen = {"chat_template": str(real_template(template))}
    assert load(declared, **chosen).tool_parser == name
    assert load(declared, **chosen, tool_parser="hf").tool_parser == "hf"


@pytest.mark.parametrize(
    "template",
    [declaring(tool_calls={"open_pattern": "(a+)+b", "content": "json"}), {"fields": 7}, "text"],
)
def test_a_response_template_that_cannot_be_used_is_a_warning_unless_it_was_asked_for(
    load, caplog, template
):
    with caplog.at_level(logging.WARNING):
        assert load(template).tool_parser is None
    assert "response_template cannot be used" in caplog.text
    with pytest.raises(LoadError, match="tool_parser is hf, but"):
        load(template, tool_parser="hf")
