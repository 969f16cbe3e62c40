"""A turn's token ids as an opaque string, which clients send back with its reasoning.

Clients store these strings, so every later release must read this format. Nothing in one is
trusted: its ids are checked against the turn's text, as `token_ids` are.
"""

import base64
import struct
from contextlib import suppress
from typing import Self

from msgspec import Struct

from tokenport.errors import ApiError
from tokenport.models.model import Model
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.chat.template import Message
from tokenport.text.chat.trial_messages import QUESTION, TOOLS
from tokenport.text.tokenizer.control_tokens import new_mark

_PREFIX = "tokenport1."
_HEADER = struct.Struct("<ii")
_UNKNOWN = -1


class CarriedIds(Struct, frozen=True):
    """A turn's ids, or in a stream those that were sampled by the end of its reasoning."""

    ids: list[int]
    reasoning_length: int = _UNKNOWN
    content_length: int = _UNKNOWN
    """The lengths show a shortened text, which the ids of a cut turn cannot."""

    @classmethod
    def of_turn(cls, ids: list[int], reasoning: str, content: str) -> Self:
        return cls(ids, len(reasoning.strip()), len(content.strip()))

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """Return what a string carries, or None if it is another server's."""
        with suppress(ValueError, struct.error):
            if text.startswith(_PREFIX):
                data = base64.b64decode(text.removeprefix(_PREFIX), b"-_", validate=True)
                count = (len(data) - _HEADER.size) // 4
                ids = struct.unpack_from(f"<{count}I", data, _HEADER.size)
                return cls(list(ids), *_HEADER.unpack_from(data))
        return None

    def encode(self) -> str:
        data = _HEADER.pack(self.reasoning_length, self.content_length)
        data += struct.pack(f"<{len(self.ids)}I", *self.ids)
        return _PREFIX + base64.urlsafe_b64encode(data).decode()

    def ids_for(self, message: Message, model: Model) -> list[int] | None:
        """Return the whole turn's ids, or None if they plainly are not this message's."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        if not (self.ids and max(self.ids) < len(model.vocabulary) and isinstance(content, str)):
            return None
        if self.content_length == _UNKNOWN:
            return self._completed(message, model)
        is_same = not reasoning or len(reasoning.strip()) == self.reasoning_length
        return self.ids if is_same and len(content.strip()) == self.content_length else None

    def _completed(self, message: Message, model: Model) -> list[int] | None:
        """Add the ids of what follows the reasoning, as the template and the tokenizer have it."""
        if not (form := model.text.reasoning_format):
            return None
        mark, closing = new_mark(), form.closings[0]
        turn = [QUESTION, message | {"reasoning_content": mark}]
        tools = TOOLS if "tool_calls" in message else None
        try:
            text = model.text.chat.render(ChatInput(turn, tools), False)
        except ApiError:
            return None
        rest = text.string.partition(mark)[2].partition(closing)[2]
        known = model.tokenizer.decode(self.ids)[0].partition(closing)[2]
        if not rest.startswith(known):
            return None
        left = text.part_from(len(text.string) - len(rest) + len(known))
        ids = model.tokenizer.encode_following(left).ids
        end = next((at for at, each in enumerate(ids) if each in model.text.end_of_turn_ids), None)
        return self.ids + (ids if end is None else ids[: end + 1])
