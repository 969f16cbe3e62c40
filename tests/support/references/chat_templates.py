"""What the real chat templates in llama.cpp's source write for a turn, by plain Jinja."""

import json
import re
from datetime import datetime
from functools import cache
from itertools import product, takewhile
from operator import eq

import jinja2

from tests.support.parts import llama_source

QUESTION = {"role": "user", "content": "What now?"}
# What closes a turn in these templates. The gateway never shows such a token to its parsers.
_END_OF_TURN = re.compile(
    r"(</s>|<\|(im_end|eot_id|eom_id|end_of_text|call|calls|eot|end_of_msg|role_end|assistant_end"
    r"|(END|START)_OF_TURN_TOKEN|content_model_end_sampling|tool_response)\|?>|<｜end▁of▁sentence｜>"
    r"|<seed:eos>|\[e~\[|<end_of_sentence>|<SPECIAL_12>|</assistant>|<\|ifm\|im_end\|>|<sep>"
    r"|<｜hy_eos[:\w]*｜>|<\|message_sep\|>\s*\Z|\n<\|end\|>).*",
    re.DOTALL,
)


def _refuse(message):
    raise jinja2.TemplateError(message)


def _to_json(value, ensure_ascii=False, **layout):
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **layout)


@cache
def sources():
    files = sorted((llama_source() / "models" / "templates").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files}


@cache
def _compiled(name):
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters |= {"tojson": _to_json, "from_json": json.loads}
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", sources()[name])
    return environment.from_string(source, {"bos_token": "<s>", "eos_token": "</s>"})


def rendered(name, messages, **variables):
    """The template's text, or "" if it refuses."""
    try:
        return _compiled(name).render(messages=messages, **variables)
    except Exception:
        return ""


def written_turn(name, tools, calls, reasoning=""):
    """A prompt and the turn after it, less its end token, or None if the calls are not written.

    `calls` are pairs of a name and arguments.
    """
    variables = {"tools": tools, "enable_thinking": bool(reasoning), "thinking": bool(reasoning)}
    prompt = rendered(name, [QUESTION], add_generation_prompt=True, **variables)
    for content, spell in product(("", None), (dict, json.dumps)):
        message = {"role": "assistant", "content": content, "tool_calls": []}
        message |= dict.fromkeys(("reasoning_content", "thinking", "tool_plan"), reasoning)
        for at, (called, arguments) in enumerate(calls):
            # This template writes the id alone, which holds the name in Kimi's own API.
            call_id = (
                f"functions.{called}:{at}" if name == "moonshotai-Kimi-K2" else f"call0000{at}"
            )
            function = {"name": called, "arguments": spell(arguments)}
            message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        if not reasoning:
            del message["thinking"]
        whole = rendered(name, [QUESTION, message], add_generation_prompt=False, **variables)
        before, turn = (text.partition(QUESTION["content"])[2] for text in (prompt, whole))
        shared = before[: len(list(takewhile(bool, map(eq, before, turn))))]
        if shared != before:
            # The two can part inside a marker.
            shared = re.sub(r"<[^<>]*\Z", "", shared)
        turn = _END_OF_TURN.sub("", turn.removeprefix(shared).removeprefix("<|CHATBOT_TOKEN|>"))
        if calls[0][0] in turn:
            # This template opens the reasoning only in a prompt, and not in a past turn.
            return before if reasoning and name.startswith("Apriel-1.6") else shared, turn
    return None
