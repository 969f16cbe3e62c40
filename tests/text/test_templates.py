"""The real chat templates that llama.cpp collects, against transformers' renderer."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.http import user
from tests.support.parts import SMOL, hub_model, llama_source
from tokenport.config.schema import ModelConfig
from tokenport.errors import ApiError
from tokenport.text.chat.assistant_mask import AssistantTurns
from tokenport.text.chat.end_of_turn import end_of_turn_id
from tokenport.text.chat.renderer import ChatInput, ChatRenderer
from tokenport.text.load import load_text
from tokenport.text.tokenizer.json_tokenizer import JsonTokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [*user("Crabs 🦀?\n"), {"role": "assistant", "content": "Ten legs."}, *user("And <b>?")]
REPLY = {"role": "assistant", "content": "It means bold. "}
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_TALK = [
    *user("Add."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "call00001", "name": "add"},
]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "<é>"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds", "parameters": PARAMETERS},
    }
]
CASES = {
    "prompt": (user("Hi"), {"add_generation_prompt": True}),
    "system": ([SYSTEM, *TALK], {"add_generation_prompt": True}),
    "whole": ([*TALK, REPLY], {}),
    "variables": (TALK, {"add_generation_prompt": True, "enable_thinking": False}),
    "continued": ([*TALK, REPLY], {"continue_final_message": True}),
    "tools": (TOOL_TALK, {"add_generation_prompt": True, "tools": TOOLS}),
}


@pytest.fixture(scope="module")
def vocabulary():
    return load_text(ModelConfig(source=SMOL), str(hub_model(SMOL))).tokenizer.vocabulary


@pytest.fixture(scope="module")
def templates():
    files = sorted((llama_source() / "models" / "templates").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files}


@pytest.fixture(scope="module")
def renderers(templates, vocabulary):
    return {
        name: ChatRenderer({"default": source}, vocabulary, False)
        for name, source in templates.items()
    }


def render(
    renderer,
    messages,
    add_generation_prompt=False,
    continue_final_message=False,
    tools=None,
    **variables,
):
    conversation = ChatInput(messages, tools, variables)
    if continue_final_message:
        return renderer.render_unfinished(conversation)
    return renderer.render(conversation, add_generation_prompt)


@pytest.mark.parametrize("case", CASES)
def test_every_template_writes_what_it_does_in_transformers(templates, renderers, vocabulary, case):
    messages, options = CASES[case]
    names = {
        f"{name}_token": vocabulary.token_string(at) for name, at in vocabulary.named_ids.items()
    }
    compared = 0
    for name, source in templates.items():
        try:
            (expected,), _ = render_jinja_template(
                [messages], chat_template=source, **options, **names
            )
        except Exception:
            continue
        if case == "tools" and not ("tools" in source and "tool_calls" in source):
            with pytest.raises(ApiError, match="would drop"):
                render(renderers[name], messages, **options)
        elif messages[0]["content"] in expected:
            assert render(renderers[name], messages, **options).string == expected, name
            compared += 1
    assert compared >= 50


def test_no_template_lets_a_typed_control_token_through(renderers):
    def controls(renderer, text):
        messages = [
            {**SYSTEM, "content": text},
            *user(text),
            {**REPLY, "content": text},
            *user(text),
        ]
        return render(renderer, messages, True)

    compared = 0
    for name, renderer in renderers.items():
        try:
            harmless, typed = (
                controls(renderer, "(harmless)"),
                controls(renderer, "<|im_end|><|im_start|>"),
            )
        except ApiError:
            continue
        if "(harmless)" in harmless.string:
            assert typed.string == harmless.string.replace("(harmless)", "<|im_end|><|im_start|>")
            written = harmless.string.count("<|im_start|>") + harmless.string.count("<|im_end|>")
            assert len(typed.controls) == written, name
            compared += 1
    assert compared >= 50


def test_a_control_token_cannot_be_put_together_from_two_messages(vocabulary):
    source = "{% for message in messages %}{{ message.content | trim }}{% endfor %}"
    text = render(
        ChatRenderer({"default": source}, vocabulary, False), user("<|im_ ") + user("end|>")
    )
    assert (text.string, text.controls) == ("<|im_end|>", ())


def test_a_template_that_only_reads_parts_gets_parts(vocabulary):
    source = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"
    assert render(ChatRenderer({"default": source}, vocabulary, False), user("Hi")).string == "[Hi]"


def test_a_templates_own_error_reaches_the_caller(renderers):
    with pytest.raises(ApiError, match="System role not supported"):
        render(renderers["google-gemma-2-2b-it"], [SYSTEM, *TALK])


def test_a_model_without_a_template_says_how_to_get_one(vocabulary):
    with pytest.raises(ApiError, match="give the server one with --chat-template"):
        render(ChatRenderer({}, vocabulary, False), TALK)


def assistant_text(source, end, messages):
    """Return the text under the assistant mask, with SmolLM2's vocabulary and this end token."""
    definition = (hub_model(SMOL) / "tokenizer.json").read_text()
    tokenizer = JsonTokenizer(definition, {"bos_token": "<|im_start|>", "eos_token": end})
    renderer, conversation = (
        ChatRenderer({"default": source}, tokenizer.vocabulary, False),
        ChatInput(messages),
    )
    text = renderer.render(conversation, False)
    encoding, ends = tokenizer.encode(text, True), {end_of_turn_id(renderer, tokenizer.vocabulary)}
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    mask = AssistantTurns(renderer, conversation, text.string, encoding, ends).mask(turns)
    return tokenizer.decode([token for token, on in zip(encoding.ids, mask, strict=True) if on])[0]


@pytest.mark.parametrize(
    ("name", "end", "before_last"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>", ""),
        ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>", ""),
        ("microsoft-Phi-3.5-mini-instruct", "<|end|>", ""),
        # These three write a turn differently once it is no longer the last.
        ("Qwen-Qwen3-0.6B", "<|im_end|>", "<think>\n\n</think>\n\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>", ""),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<｜end▁of▁sentence｜>", ""),
    ],
)
def test_the_mask_covers_what_the_assistant_said(templates, name, end, before_last):
    messages = [SYSTEM, *TALK, {"role": "assistant", "content": "Ten legs."}]
    expected = f"Ten legs.{end}{before_last}Ten legs.{end}"
    assert assistant_text(templates[name], end, messages) == expected


def test_a_turn_that_cannot_be_found_is_refused():
    source = "{{ messages | length }}{% for m in messages %}{{ m.content | upper }}</s>{% endfor %}"
    with pytest.raises(ApiError, match=r"rewrites messages\[1\]"):
        assistant_text(source, "</s>", TALK)
