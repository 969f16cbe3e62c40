"""A conversation goes into each real chat template whole, and in the form that it expects."""

import random

import pytest

from tests.support.chat import TOOLS
from tests.support.references.chat_templates import rendered, sources
from tests.support.replies import BYTES, call_of, detected
from tokenport.errors import ApiError
from tokenport.text.chat.renderer import ChatInput, ChatRenderer

# A letter for each message: system, developer, user, assistant, and a round of 1 or 2 calls, which
# has text beside its calls if the letter is a capital.
SHAPES = ["u", "su", "ssu", "du", "sdu", "dsu", "uu", "suau", "uasu", "suasu", "duadu", "suaduau"]
SHAPES += ["uo", "uO", "ut", "uT", "sutou", "uOau", "duTOauo", "uos", "uaau"]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
FAMILIES = [
    *("Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B", "GLM-4.6", "GLM-4.7-Flash", "Kimi-K3"),
    *("openai-gpt-oss-120b", "google-gemma-4-31B-it", "HuggingFaceTB-SmolLM3-3B", "MiniMax-M2"),
    *("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4"),
    *("moonshotai-Kimi-K2", "ByteDance-Seed-OSS", "ibm-granite-granite-4.0"),
]


def conversation(shape):
    """Messages of that shape, and the words that must reach the prompt."""
    messages, words = [], []

    def word():
        words.append(f"word{len(words):02}")
        return words[-1]

    for letter in shape:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": word()})
            continue
        ids = [f"call{len(messages):03}{n:02}" for n in range(1 + (letter in "tT"))]
        calls = [call_of("weather", {"city": word()}) | {"id": each} for each in ids]
        text = word() if letter.isupper() else ""
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        messages += [{"role": "tool", "content": word(), "tool_call_id": each} for each in ids]
    return messages, words


def prompt(name, messages):
    tools = TOOLS if any("tool_calls" in each for each in messages) else None
    renderer, chat = detected(name)[0], ChatInput(messages, tools)
    renderer.check_nothing_is_dropped(chat, True, "messages")
    return renderer.render(chat, True).string


def test_on_every_template_each_message_is_in_the_prompt_or_the_request_is_refused():
    chance, served, mended = random.Random(0), 0, 0
    shapes = SHAPES + ["u" + "".join(chance.choices("sduuaoOtT", k=4)) + "u" for _ in range(10)]
    for name in sources():
        for shape in shapes:
            messages, words = conversation(shape)
            try:
                text = prompt(name, messages)
            except ApiError as error:
                assert error.code == "chat_template_error"
                continue
            assert all(each in text for each in words), (name, shape)
            plain = rendered(name, messages, tools=TOOLS, add_generation_prompt=True)
            served, mended = served + 1, mended + any(each not in plain for each in words)
    print(f"Of {len(sources()) * len(shapes)} conversations, {served} are served, {mended} mended")
    assert served > 0.75 * len(sources()) * len(shapes) and mended > 100


@pytest.mark.parametrize("name", FAMILIES)
def test_the_usual_conversations_of_agents_are_never_refused(name):
    has_tools = detected(name)[1]
    for shape in ["ssu", "du", "sdu", "suasu", "uu", *(["uT", "duTOauo"] if has_tools else [])]:
        messages, words = conversation(shape)
        assert all(each in prompt(name, messages) for each in words), shape


def test_a_refusal_names_the_part_that_would_be_dropped():
    source = "{% for m in messages[-2:] %}{{ m.content }}{% endfor %}"
    renderer = ChatRenderer({"default": source}, BYTES, False)
    with pytest.raises(ApiError, match=r"would drop messages\[0\].content.*role user"):
        renderer.check_nothing_is_dropped(ChatInput(conversation("uau")[0]), True, "messages")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>Hm.<|end|>"),
        ("openai-gpt-oss-120b", "<|start|>functions.weather to=assistant"),
        ("google-gemma-4-31B-it", "<|tool_response>response:weather{"),
        ("deepseek-ai-DeepSeek-V3.1", 'weather<｜tool▁sep｜>{"city": "word01"}'),
        ("moonshotai-Kimi-K2", "<|tool_call_begin|>functions.weather:0<|"),
        ("moonshotai-Kimi-K2", "## Return of functions.weather:0"),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_THINKING|>Hm.<|END_THINKING|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]"),
    ],
)
def test_a_round_of_calls_is_given_in_the_form_that_the_template_expects(name, expected):
    messages, _ = conversation("uo")
    messages[1]["reasoning_content"] = "Hm."
    assert expected in prompt(name, messages)


def test_a_developer_message_keeps_its_role_only_where_the_template_has_one():
    messages, _ = conversation("du")
    assert "<|start|>developer<|message|># Instructions\n\nword00" in prompt(
        "openai-gpt-oss-120b", messages
    )
    assert "<|im_start|>system\nword00" in prompt("Qwen-Qwen3-0.6B", messages)
