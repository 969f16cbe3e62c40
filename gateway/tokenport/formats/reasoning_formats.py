"""The built-in formats of reasoning."""

from tokenport.formats.descriptions import ReasoningFormat

_THINK = (
    *("deepseek_r1", "qwen3", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47"),
    *("granite_thinking_parser", "holo2", "kimi_k2", "ling3", "mimo", "minicpmv", "minimax_m2"),
    *("nemotron_v3", "olmo3", "poolside_v1", "step3", "step3p5", "hy_v3", "hy_v4"),
)


def _tags(names: tuple[str, ...], *tags: str) -> ReasoningFormat:
    return ReasoningFormat(
        names, tuple(f"<{tag}>" for tag in tags), tuple(f"</{tag}>" for tag in tags)
    )


def _think_and_answer(names: tuple[str, ...], tag: str, template_marker: str) -> ReasoningFormat:
    answer = (f"<{tag}>",), (f"</{tag}>",)
    return ReasoningFormat(
        names, ("<think>",), ("</think>",), *answer, template_marker=template_marker
    )


# The first whose marker is in the template is taken, so the commonest markers come last.
REASONING_FORMATS = (
    ReasoningFormat(
        ("openai_gptoss",),
        ("<|channel|>analysis<|message|>",),
        ("<|end|>",),
        answer_openings=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        answer_closings=("<|end|>",),
        message_start="<|start|>assistant",
        ignored=("<|channel|>{any}<|message|>", "<|return|>", "<|call|>"),
        reopens=True,
        template_marker="<|channel|>analysis",
    ),
    ReasoningFormat(
        ("muse_glimmer",),
        (" to=self<|message|>",),
        ("<|eom|>",),
        answer_openings=(" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
        answer_closings=("<|eom|>",),
        message_start="<|start|>assistant",
        ignored=("<|eot|>",),
        reopens=True,
        template_marker="to=self",
    ),
    ReasoningFormat(
        ("inkling",),
        ("<|content_thinking|>",),
        ("<|end_message|>",),
        answer_openings=("<|content_text|>",),
        answer_closings=("<|end_message|>",),
        message_start="<|message_model|>",
        reopens=True,
        template_marker="<|content_thinking|>",
    ),
    ReasoningFormat(
        ("solar_open",),
        ("<|think|>",),
        ("<|end|>",),
        answer_openings=("<|content|>",),
        answer_closings=("<|end|>",),
        message_start="<|begin|>assistant",
        reopens=True,
        template_marker="<|begin|>assistant<|think|>",
    ),
    ReasoningFormat(
        ("kimi_k3",),
        ("<|open|>think<|sep|>",),
        ("<|close|>think<|sep|>",),
        answer_openings=("<|open|>response<|sep|>",),
        answer_closings=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ReasoningFormat(
        ("cohere_command3", "cohere_command4"),
        ("<|START_THINKING|>",),
        ("<|END_THINKING|>",),
        answer_openings=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        answer_closings=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    ReasoningFormat(("gemma4",), ("<|channel>thought",), ("<channel|>",), reopens=True),
    ReasoningFormat(
        ("apriel",),
        ("Here are my reasoning steps:",),
        ("[BEGIN FINAL RESPONSE]",),
        ignored=("[END FINAL RESPONSE]",),
    ),
    ReasoningFormat(("apertus",), ("<|inner_prefix|>",), ("<|inner_suffix|>",)),
    ReasoningFormat(("plamo3",), ("<|plamo:begin_think:plamo|>",), ("<|plamo:end_think:plamo|>",)),
    ReasoningFormat(
        ("granite",),
        ("Here is my thought process:", "Here's my thought process:"),
        ("Here is my response:", "Here's my response:"),
    ),
    _tags(("seed_oss",), "seed:think"),
    _tags(("minimax_m3",), "mm:think"),
    _tags(("k2_horizon",), "ifm|think", "ifm|think_fast", "ifm|think_faster"),
    _tags(("hy_v3", "hy_v4"), "think:opensource"),
    _think_and_answer(("granite",), "response", "<response></response>"),
    _think_and_answer(("ernie45",), "response", "</think>\n<response>"),
    _think_and_answer(("hunyuan_a13b",), "answer", "</think>\n<answer>"),
    _tags(_THINK, "think"),
    ReasoningFormat(("mistral",), ("[THINK]",), ("[/THINK]",)),
)
