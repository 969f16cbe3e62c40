"""A conversation with a mark for each text and call, which shows what a chat template drops."""

import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from tokenport.text.chat.template import Message
from tokenport.text.tokenizer.control_tokens import new_mark


class Part(NamedTuple):
    """A message's text, or one of its calls."""

    message: int
    name: str


class Skeleton:
    def __init__(self, messages: list[Message]) -> None:
        self._mark, self._parts = new_mark(), list[Part]()
        self.messages = [self._message(at, each) for at, each in enumerate(messages)]

    def missing_from(self, text: str, sampled: Container[int] = ()) -> Iterator[Part]:
        """Yield the parts that the rendered skeleton lacks.

        A `sampled` message needs no place, but what follows it must have one after it.
        """
        marks = re.finditer(rf"{self._mark}(\d{{7}})", text)
        last_places = {int(found[1]): found.start() for found in marks}
        start = 0
        for number, part in enumerate(self._parts):
            place = last_places.get(number, -1)
            if part.message not in sampled:
                if place < start:
                    yield part
            elif not number or self._parts[number - 1].message != part.message:
                start = max(start, place)

    def _message(self, at: int, message: Message) -> Message:
        bare = dict(message)
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            bare["tool_calls"] = [self._call(Part(at, f"tool_calls[{n}]"), x) for n, x in calls]
        if "reasoning_content" in message:
            bare["reasoning_content"] = "Hm."
        if isinstance(content := message["content"], str):
            bare["content"] = self._new(Part(at, "content")) if _is_text(content) else ""
        else:
            bare["content"] = [
                {**each, "text": self._new(Part(at, "content"))} if each.get("text") else each
                for each in content
            ]
        return bare

    def _call(self, part: Part, call: dict[str, Any]) -> dict[str, Any]:
        given = call["function"]["arguments"]
        arguments = dict.fromkeys(
            given if given and isinstance(given, dict) else "x", self._new(part)
        )
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _new(self, part: Part) -> str:
        self._parts.append(part)
        return f"{self._mark}{len(self._parts) - 1:07}"


def shape_of(messages: list[Message]) -> tuple[Any, ...]:
    """Return what a template's choice of the messages to write can be expected to depend on."""
    return tuple(
        (each["role"], *each, _content_shape(each["content"]), len(each.get("tool_calls", ())))
        for each in messages
    )


def _content_shape(content: Any) -> Any:
    return _is_text(content) if isinstance(content, str) else tuple(x["type"] for x in content)


def _is_text(content: str) -> bool:
    return bool(content) and not content.isspace()
