"""Puts the text that stands for each image, sound or video where a chat template places it."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenport.errors import ApiError
from tokenport.text.chat.template import ChatTemplate, Message
from tokenport.text.tokenizer.control_tokens import new_mark

_KEY = "stand_in"


class MediaStandIn(NamedTuple):
    number: int
    """The input's index among those of the conversation."""
    placeholder: str
    """What a chat template writes for the input."""
    text: str
    """What the prompt gets instead."""


def with_stand_ins(messages: list[Message], stand_ins: Sequence[MediaStandIn]) -> list[Message]:
    """Return the messages with a stand-in on each part that is not text."""
    left = iter(stand_ins)
    return _with_parts_changed(messages, lambda part: {**part, _KEY: next(left)})


def render_with_media(
    template: ChatTemplate, messages: list[Message], prompted: bool, variables: dict[str, Any]
) -> str:
    """Apply the template to messages that have stand-ins, and put those in the placeholders' stead.

    A template that knows no such part is given its placeholder as text, as SmolVLM2's needs.
    """
    if not (parts := list(_media_parts(messages))):
        return template.render(messages, prompted, variables)
    stand_ins: list[MediaStandIn] = [part[_KEY] for part in parts]
    if stand_ins != sorted(set(stand_ins)):
        message = "To fit this model's chat template, the messages' media would change their order."
        raise ApiError(message, "messages", code="chat_template_error")
    texts: dict[str, deque[str]] = {}
    for each in stand_ins:
        texts.setdefault(each.placeholder, deque()).append(each.text)
    pattern, guard = re.compile("|".join(map(re.escape, texts))), new_mark()
    of_each_kind = {part["type"]: part for part in parts}
    unknown = {kind for kind, part in of_each_kind.items() if not _writes(template, part)}

    def for_template(part: dict[str, Any]) -> dict[str, Any]:
        as_text = {"type": "text", "text": part[_KEY].placeholder}
        return as_text if part["type"] in unknown else _bare(part)

    # A placeholder need not be a control token, and must stay text where a user wrote it.
    messages, variables = _guarded([messages, variables], pattern, guard)
    text = template.render(_with_parts_changed(messages, for_template), prompted, variables)
    placed = pattern.sub(lambda x: texts[x[0]].popleft() if texts[x[0]] else x[0], text)
    return placed.replace(guard, "")


def _writes(template: ChatTemplate, part: dict[str, Any]) -> bool:
    trial = [{"role": "user", "content": [_bare(part)]}]
    try:
        return part[_KEY].placeholder in template.render(trial, True, {"tools": None})
    except ApiError:
        return False


def _bare(part: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in part.items() if name != _KEY}


def _is_media(part: dict[str, Any]) -> bool:
    return part["type"] in ("image", "audio", "video")


def _media_parts(messages: list[Message]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(message["content"], list):
            yield from filter(_is_media, message["content"])


def _with_parts_changed(
    messages: list[Message], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> list[Message]:
    return [
        {**each, "content": [change(x) if _is_media(x) else x for x in each["content"]]}
        if isinstance(each["content"], list)
        else each
        for each in messages
    ]


def _guarded(value: Any, pattern: re.Pattern[str], guard: str) -> Any:
    """Put `guard` inside each match, in every string of JSON-like data."""
    if isinstance(value, str) and pattern.search(value):
        return pattern.sub(lambda match: match[0][0] + guard + match[0][1:], value)
    if isinstance(value, list):
        return [_guarded(item, pattern, guard) for item in value]
    if isinstance(value, dict):
        pairs = ((_guarded(key, pattern, guard), item) for key, item in value.items())
        return {key: _guarded(item, pattern, guard) for key, item in pairs}
    return value
