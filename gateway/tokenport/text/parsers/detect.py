"""The choice of a model's tool parser and reasoning parser, by its config or its own files."""

import json
import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from tokenport.config.reply_formats import ReasoningParser, ToolParser
from tokenport.errors import ApiError
from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import ReasoningFormat, ToolFormat, fill, first_word
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.response_template import (
    UnreadableTemplate,
    declared_reasoning_format,
    declared_tool_format,
)
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.chat.renderer import ChatInput, ChatRenderer
from tokenport.text.chat.template import Message
from tokenport.text.chat.trial_messages import (
    ANSWER,
    FUNCTION,
    PARAMETERS,
    QUESTION,
    TOOLS,
    calling,
)
from tokenport.text.parsers.call_syntax import is_marker
from tokenport.text.parsers.written_calls import calls_around
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)

Form = TypeVar("Form")

_VALUE = "trial_value"


def tool_format(
    setting: ToolParser | None, chat: ChatRenderer, response_template: Any = None
) -> ToolFormat | None:
    """Return the format that the `tool_parser` setting names or describes, or else detect it."""
    if setting == "hf":
        return _declared(declared_tool_format, response_template, "tool_parser")
    if setting == "none":
        return None
    if setting:
        return _chosen_tool_format(setting, chat)
    built_in = _written_by(chat, TOOL_FORMATS)
    if not (declared := _declared(declared_tool_format, response_template)):
        return built_in
    example = write_calls(declared, calling(value=_VALUE)["tool_calls"])
    is_covered = built_in and _length_read(example, built_in, None)
    return built_in if is_covered else declared


def _chosen_tool_format(setting: ToolParser, chat: ChatRenderer) -> ToolFormat:
    if isinstance(setting, str):
        forms = [form for form in TOOL_FORMATS if setting in form.names]
    else:
        forms = [setting.as_format()]
        example = write_calls(forms[0], calling(value=_VALUE)["tool_calls"])
        if not _length_read(example, forms[0], _VALUE):
            raise LoadError(f"tool_parser describes calls that cannot be read back: {example!r}")
    if found := _written_by(chat, forms):
        return found
    if other := _written_by(chat, TOOL_FORMATS):
        log.warning(
            "tool_parser is %s, but the chat template writes calls as %s, and the prompt will too",
            *(forms[-1].name, other.name),
        )
    return forms[-1]


def reasoning_format(
    setting: ReasoningParser | None, chat: ChatRenderer, response_template: Any = None
) -> ReasoningFormat | None:
    """Return the format that the `reasoning_parser` setting names or describes, or detect it."""
    if setting == "hf":
        return _declared(declared_reasoning_format, response_template, "reasoning_parser")
    if setting and not isinstance(setting, str):
        return setting.as_format()
    # Some templates put their markers together from parts.
    thought = ANSWER | {"reasoning_content": "Hm."}
    text = chat.source + _rendered(chat, [QUESTION, thought]) + _rendered(chat, [QUESTION], True)
    named = [form for form in REASONING_FORMATS if not setting or setting in form.names]
    found = next(
        (each for each in named if (each.template_marker or each.closings[0]) in text), None
    )
    if setting:
        return (found or named[-1]) if named else None
    declared = _declared(declared_reasoning_format, response_template)
    is_covered = found and declared and set(found.closings) & set(declared.closings)
    return found if is_covered else declared or found


def _declared(
    read: Callable[[Any], Form | None], response_template: Any, key: str = ""
) -> Form | None:
    """Return a response template's format. With the `key` that asks for it, there must be one."""
    problem = "tokenizer_config.json has none, or it does not describe this part of a reply"
    try:
        if form := response_template and read(response_template):
            return form
    except UnreadableTemplate as error:
        problem = str(error)
    except (AttributeError, LookupError, TypeError, ValueError):
        problem = "its fields do not have the form that transformers describes"
    else:
        if not key:
            return None
    if key:
        raise LoadError(f"{key} is hf, but the response_template cannot be used: {problem}")
    log.warning("the tokenizer's response_template cannot be used: %s", problem)
    return None


def _written_by(chat: ChatRenderer, forms: Iterable[ToolFormat]) -> ToolFormat | None:
    """Return the format in which the most of a call that the template writes is read back.

    A marker is not enough: several model families put other things between the same markers.
    """

    @cache
    def turn(value: str, call_id: str) -> str:
        return _rendered(chat, [QUESTION, calling(value=value, call_id=call_id)], tools=TOOLS)

    spoken = _rendered(chat, [QUESTION, ANSWER], tools=TOOLS).rpartition(ANSWER["content"])[0]
    # The line breaks tell a format that pads its values from one that does not.
    for value in (f"\n{_VALUE}\n", _VALUE):
        lengths = {
            form: _length_read(text, form, value, spoken)
            for form in forms
            if (text := turn(value, fill(form.history_id, name=FUNCTION, index="0")))
        }
        if any(lengths.values()):
            return max(lengths, key=lengths.__getitem__)
    return next((x for x in forms if any(each in chat.source for each in x.template_markers)), None)


def _length_read(text: str, form: ToolFormat, value: str | None, before_answer: str = "") -> int:
    """Return how much of the text is a call in this format with that value, or with any."""
    starts = [form.opening + each for each in form.calls]
    if _VALUE not in text or not any(first_word(each) in text for each in starts):
        return 0
    found = calls_around(text, text.rfind(_VALUE), form, {FUNCTION: PARAMETERS})
    if not found or (value and json.loads(found.calls[0].arguments) != {"x": value}):
        return 0
    # A call without a marker is one only where it opens the message.
    before = text[: found.start].strip()
    opens = before_answer.strip().endswith(before[-16:]) or before_answer.startswith(before)
    is_marked = any(is_marker(each.removeprefix("{name}")) for each in starts)
    return found.end - found.start if opens or is_marked else 0


def _rendered(
    chat: ChatRenderer, messages: list[Message], prompted: bool = False, tools: Any = None
) -> str:
    try:
        return chat.render_trial(ChatInput(messages, tools), prompted)
    except ApiError:
        return ""
