"""The calls that llama.cpp's chat templates write are detected, read back and allowed."""

import json
import random
from dataclasses import replace
from itertools import pairwise, product

import pytest

from tests.support.parts import ROOT, SMOL
from tests.support.references.chat_templates import rendered, sources, written_turn
from tests.support.references.forward_pass import tokenizer
from tests.support.replies import BYTES, Constraint, Parsed, detected, with_control_tokens
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.parsers.reasoning_parser import phase_after
from tokenport.text.parsers.reply_parser import ReplyFormat

PAGE = (ROOT / "docs/tool-formats.md").read_text()
UNREAD = {"meetkai-functionary-medium-v3.2"}
FAMILIES = {
    "hermes": ["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "ibm-granite-granite-4.0"],
    "granite": ["ibm-granite-granite-3.3-2B-Instruct"],
    "llama3_json": ["meta-llama-Llama-3.1-8B-Instruct"],
    "mistral": ["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"],
    "qwen3_coder": ["Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"],
    "glm45": ["GLM-4.6", "GLM-4.7-Flash"],
    "openai": ["openai-gpt-oss-120b"],
    "gemma4": ["google-gemma-4-31B-it"],
    "deepseek_v3": ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "llama-cpp-deepseek-r1"],
    "deepseek_v31": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek_v32": ["deepseek-ai-DeepSeek-V3.2"],
    "deepseek_v4": ["deepseek-ai-DeepSeek-V4"],
    "kimi_k2": ["moonshotai-Kimi-K2", "Kimi-K2-Instruct", "Kimi-K2-Thinking"],
    "kimi_k3": ["Kimi-K3"],
    "minimax_m2": ["MiniMax-M2"],
    "minimax_m3": ["MiniMax-M3"],
    "seed_oss": ["ByteDance-Seed-OSS"],
    "nemotron_json": ["NVIDIA-Nemotron-Nano-v2"],
    "command_r": ["CohereForAI-c4ai-command-r-plus-tool_use"],
    "cohere_command3": ["CohereForAI-c4ai-command-r7b-12-2024-tool_use"],
    "lfm2": ["LFM2.5-8B-A1B", "LFM2-8B-A1B"],
    None: ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", *UNREAD],
}
WORDS = ["007", "1.50", "true", "None", "null", "[1]", '{"a": 1}', "é🦀", "a < b", "</b>", "x, y)"]
WORDS += ["\n", "\n\n", "    ", "\t", " ", "}", "]", "$&", "\\n", "C:\\dir", '"hi"', "it's"]
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"label": TEXT, "x": COUNT}, "required": ["label", "x"]}
POINT["additionalProperties"] = False
# The keys are in order, since some templates sort them and a grammar keeps the schema's.
PROPERTIES = {
    "code": TEXT,
    "count": COUNT,
    "flag": {"type": "boolean"},
    "limit": {"type": "integer", "nullable": True},
    "mode": {"type": "string", "enum": ["1", "fast"]},
    "point": POINT,
    "ratio": {"type": "number"},
    "tags": {"type": "array", "items": TEXT},
}
FUNCTIONS = {
    "edit_file": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
    "edit": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Edits.",
            "parameters": schema
            | {
                "properties": {
                    k: v | {"description": "One."} for k, v in schema["properties"].items()
                }
            },
        },
    }
    for name, schema in FUNCTIONS.items()
]


def generated_call(chance, words):
    def text():
        return "".join(chance.choices(words, k=chance.randint(0, 5)))

    values = {
        "count": chance.randint(-99, 10**12),
        "flag": chance.random() < 0.5,
        "limit": chance.randint(0, 9),
        "mode": chance.choice(["1", "fast"]),
        "point": {"label": text(), "x": 7},
        "ratio": chance.choice([0.5, -2.25, 1e-07]),
        "tags": [text() for _ in range(chance.randint(0, 3))],
    }
    chosen = {key: value for key, value in values.items() if chance.random() < 0.5}
    return ("edit", {}) if chance.random() < 0.15 else ("edit_file", {"code": text(), **chosen})


def generated_turns(name, count):
    """Triples of a reply's format, its text, and the reasoning and calls that this stands for."""
    chance, (_, tools, reasoning) = random.Random(name), detected(name)
    # These write a string's quotes and backslashes as they are, so that not all can be read back.
    is_ambiguous = name.startswith("LFM2.5")
    words = [each for each in WORDS if not (is_ambiguous and set(each) & set("\\'\""))]
    for _ in range(count):
        calls = [generated_call(chance, words) for _ in range(chance.choice([1, 1, 2, 3]))]
        thought = chance.choice(["", "So: mend <it>.\n\nYes."])
        written = written_turn(name, TOOLS, calls, thought)
        # Some templates take one call a turn.
        if not written or written[1].count("edit") < len(calls):
            calls = calls[:1]
            written = written_turn(name, TOOLS, calls, thought)
        prompt, turn = written
        phase = phase_after(prompt, None, reasoning) if reasoning else "answering"
        reply = ReplyFormat(reasoning, phase, tools, FUNCTIONS)
        yield reply, turn, (thought if thought in turn else "", "", calls)


@pytest.fixture(scope="module")
def writers():
    return [name for name in sources() if written_turn(name, TOOLS, [("edit_file", {"code": "a"})])]


def turns_of_all(names, count):
    return (turn for name in names if name not in UNREAD for turn in generated_turns(name, count))


def tokens_of(text):
    """The text of each of SmolLM2's tokens, which splits these markers over ordinary tokens."""
    spans = tokenizer(SMOL)(text, return_offsets_mapping=True)["offset_mapping"]
    ends = sorted({0, len(text), *(end for _, end in spans)})
    return [text[start:end] for start, end in pairwise(ends)]


def test_each_family_is_detected():
    for expected, names in FAMILIES.items():
        for name in names:
            form = detected(name)[1]
            assert (form and form.name) == expected, name


def test_nearly_every_template_that_writes_calls_has_a_format_and_the_docs_list_the_rest(writers):
    assert {name for name in writers if not detected(name)[1]} == UNREAD
    assert f"Of the {len(writers)} templates" in PAGE and "Functionary 3.2" in PAGE


def test_the_docs_have_each_formats_names():
    names = {name for form in (*TOOL_FORMATS, *REASONING_FORMATS) for name in form.names}
    assert {name for name in names if f"`{name}`" not in PAGE} == set()


def test_what_a_template_writes_is_read_back_whole_and_token_by_token(writers):
    for reply, turn, expected in turns_of_all(writers, 12):
        whole = Parsed(reply, [turn])
        assert whole.whole == expected, turn
        for pieces in (tokens_of(turn), turn):
            for streams in (False, True):
                parsed = Parsed(replace(reply, streams_calls=streams), pieces)
                assert (parsed.whole, parsed.written) == (expected, whole.written), turn


def test_a_reply_that_is_cut_at_any_token_gives_no_call_but_those_that_were_meant(writers):
    for reply, turn, (_, _, calls) in turns_of_all(writers, 2):
        tokens = tokens_of(turn)
        for count in range(len(tokens)):
            held = Parsed(reply, ["".join(tokens[:count])], cut=True)
            assert held.calls == calls[: len(held.calls)], tokens[:count]
            streamed = Parsed(
                replace(reply, streams_calls=True), ["".join(tokens[:count])], cut=True
            )
            assert streamed.written[: len(held.calls)] == held.written
            for _, arguments in streamed.written[len(held.calls) :]:
                assert not streamed.ends_in_calls
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


def test_the_grammar_allows_what_a_template_writes_and_no_wrong_call(writers):
    # The one leaves out its closing marker, and the other escapes what is not ASCII.
    slipping = {"deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Reka-Edge"}
    for reply, turn, (_, _, calls) in turns_of_all(sorted(set(writers) - slipping), 3):
        vocabularies, turn = (BYTES, with_control_tokens(reply.spellings)), turn.rstrip()
        for vocabulary, or_text in product(vocabularies, (False, True)):
            grammar = Constraint(reply, vocabulary, or_text=or_text)
            assert grammar.allows(turn), turn
            if calls[0][0] == "edit_file":
                assert not grammar.allows(turn.replace("edit_file", "edit_fil")), turn
                assert not grammar.allows(turn.replace("code", "cod")), turn


@pytest.mark.parametrize(
    ("name", "variables", "phase"),
    [
        ("Qwen-Qwen3-0.6B", {}, "undecided"),
        ("Qwen-Qwen3-0.6B", {"enable_thinking": False}, "answering"),
        ("Qwen-QwQ-32B", {"enable_thinking": True}, "thinking"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", {"enable_thinking": True}, "thinking"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", {}, "undecided"),
        ("openai-gpt-oss-120b", {}, "undecided"),
    ],
)
def test_a_prompt_shows_whether_its_reply_begins_inside_the_reasoning(name, variables, phase):
    messages = [{"role": "user", "content": "<think>"}]
    prompt = rendered(name, messages, add_generation_prompt=True, **variables)
    assert phase_after(prompt, None, detected(name)[2]) == phase
