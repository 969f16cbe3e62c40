"""A reply as a row of parts (reasoning, text and calls), each closed before the next opens."""

from typing import Literal, Protocol

import msgspec

from tokenport.api.common.agents.message_list import MessageList
from tokenport.api.common.messages import new_call_id
from tokenport.generation.delta import Delta
from tokenport.generation.inputs.carried_ids import CarriedIds
from tokenport.models.model import Model

PartKind = Literal["reasoning", "text", "call"]


class ReplyPart:
    def __init__(self, kind: PartKind, index: int, name: str = "", call_id: str = "") -> None:
        self.kind, self.index, self.name, self.call_id = kind, index, name, call_id
        self.pieces: list[str] = []
        self.is_whole = False
        """Whether it was closed, and neither cut short nor, as a call, broken."""
        self.is_last = False
        self.opaque = ""
        """For reasoning, the turn's ids as far as they were known when it closed."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartListener(Protocol):
    def opened(self, part: ReplyPart) -> None: ...

    def extended(self, part: ReplyPart, piece: str) -> None: ...

    def closed(self, part: ReplyPart) -> None: ...


class Turn:
    """The state of one reply. The `listener` hears of each change to its parts."""

    def __init__(self, model: Model, listener: PartListener) -> None:
        self._model, self._listener = model, listener
        self.parts: list[ReplyPart] = []
        self.open: ReplyPart | None = None
        self.ids: list[int] = []
        self.count = self.reasoning_count = 0
        self.last = Delta(0)
        self.partial: CarriedIds | None = None
        """The ids that the latest reasoning carries, if the turn went on after it."""
        self.whole_ids = ""
        """The opaque string of a finished turn with reasoning."""

    def add(self, delta: Delta) -> None:
        self.ids += delta.ids
        self.count += delta.count
        self.reasoning_count += delta.reasoning_count
        self.last = delta
        if delta.finish_reason:
            self.whole_ids = self._encode_whole(delta)
        # One delta can end a call and hold the text after it.
        for call in delta.calls:
            if not call.name:
                self.write("call", call.arguments)
        if delta.reasoning:
            self.write("reasoning", delta.reasoning)
        if delta.text:
            self.write("text", delta.text)
        for call in delta.calls:
            if call.name:
                self._begin("call", call.name, call.id or new_call_id(self._model))
                self.write("call", call.arguments)

    def write(self, kind: PartKind, piece: str) -> None:
        if not ((part := self.open) and part.kind == kind):
            part = self._begin(kind)
        part.pieces.append(piece)
        self._listener.extended(part, piece)

    def finish(self, in_text: bool = False) -> None:
        """Close the last part. With `in_text`, that is a text, if only an empty one."""
        is_cut = self.last.finish_reason in ("length", "abort", "content_filter")
        if in_text:
            if self.open and self.open.kind != "text":
                self._close(is_cut, is_last=False)
            self.write("text", "")
        self._close(is_cut, is_last=True)

    def has_lost_ids(self) -> bool:
        """Return whether the next request could not rebuild the ids from what was carried."""
        if not (self.partial and self.whole_ids):
            return False
        history = MessageList()
        for part in self.parts:
            if part.kind == "call":
                history.add_call(part.call_id, part.name, part.text, "")
            elif part.kind == "text":
                history.add_text(part.text, "")
        history.end_turn([])
        message = history.messages[0].for_template(short_ids=False)
        return self.partial.ids_for(message, self._model) != self.ids

    def carry_whole_ids(self) -> None:
        """End with a reasoning part that has no text, and all the turn's ids."""
        self._begin("reasoning")
        self._close(is_cut=False, is_last=True)

    def _begin(self, kind: PartKind, name: str = "", call_id: str = "") -> ReplyPart:
        self._close(is_cut=False, is_last=False)
        self.open = part = ReplyPart(kind, len(self.parts), name, call_id)
        self.parts.append(part)
        self._listener.opened(part)
        return part

    def _close(self, is_cut: bool, is_last: bool) -> None:
        if not (part := self.open):
            return
        self.open, part.is_last = None, is_last
        part.is_whole = _is_json(part.text) if part.kind == "call" else not is_cut
        if part.kind == "reasoning":
            is_partial = bool(self.ids) and not self.last.finish_reason
            self.partial = CarriedIds(self.ids.copy()) if is_partial else None
            part.opaque = self.partial.encode() if self.partial else self.whole_ids
        self._listener.closed(part)

    def _encode_whole(self, last: Delta) -> str:
        reasoning = self._text_of("reasoning") + last.reasoning
        # An engine that gave only text for some tokens leaves no ids to trust.
        if not reasoning or len(self.ids) != self.count:
            return ""
        return CarriedIds.of_turn(self.ids, reasoning, self._text_of("text") + last.text).encode()

    def _text_of(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
