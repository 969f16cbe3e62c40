"""Gathers a conversation's items or blocks into the messages that a chat would have."""

from typing import Any, Literal

from tokenport.api.common.content_parts import ContentPart, ImageUrl
from tokenport.api.common.messages import FunctionCall, Message, ToolCall
from tokenport.generation.inputs.carried_ids import CarriedIds
from tokenport.media.kinds import MediaSource

Content = list[str | MediaSource]


class _OpenTurn:
    def __init__(self, place: str) -> None:
        self.place = place
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self.carried: CarriedIds | None = None
        self.follows_text = False


class MessageList:
    """A builder of messages. An assistant's parts that follow each other become one turn."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.places: list[str] = []
        self.media: list[MediaSource] = []
        self.carried: dict[int, CarriedIds] = {}
        self._turn: _OpenTurn | None = None

    def add_message(
        self,
        role: Literal["system", "developer", "user", "tool"],
        content: Content,
        place: str,
        call_id: str | None = None,
    ) -> None:
        self.end_turn()
        self.media += [each for each in content if isinstance(each, MediaSource)]
        self._append(Message(role=role, content=_written(content), tool_call_id=call_id), place)

    def add_text(self, text: str, place: str) -> None:
        turn = self._open(place)
        # A stream splits one text where a call or reasoning comes between, and adds nothing there.
        if text:
            turn.texts += ["\n", text] if turn.follows_text else [text]
            turn.follows_text = True

    def add_reasoning(self, text: str, opaque: str, place: str) -> None:
        carried = CarriedIds.decode(opaque)
        if not (text or carried):
            return
        turn = self._open(place)
        turn.follows_text = False
        if text:
            turn.thoughts += ["\n", text] if turn.thoughts and not text[0].isspace() else [text]
        if carried and not (turn.carried and len(turn.carried.ids) > len(carried.ids)):
            turn.carried = carried

    def add_call(
        self, call_id: str, name: str, arguments: str | dict[str, Any], place: str
    ) -> None:
        turn = self._open(place)
        turn.follows_text = False
        turn.calls.append(
            ToolCall(id=call_id, function=FunctionCall(name=name, arguments=arguments))
        )

    def end_turn(self, token_ids: list[int] | None = None, place: str = "") -> None:
        """Close the assistant's turn, if one is open. `token_ids` stand at `place`."""
        if not (turn := self._turn if token_ids is None else self._open(place)):
            return
        if turn.carried and token_ids is None:
            self.carried[len(self.messages)] = turn.carried
        message = Message(
            role="assistant",
            content="".join(turn.texts),
            reasoning_content="".join(turn.thoughts) or None,
            tool_calls=turn.calls or None,
            token_ids=token_ids,
        )
        self._append(message, place or turn.place)
        self._turn = None

    def _open(self, place: str) -> _OpenTurn:
        self._turn = self._turn or _OpenTurn(place)
        return self._turn

    def _append(self, message: Message, place: str) -> None:
        self.messages.append(message)
        self.places.append(place)


def _written(content: Content) -> str | list[ContentPart]:
    if len(texts := [each for each in content if isinstance(each, str)]) == len(content):
        return "\n".join(texts)
    return [
        ContentPart(type="text", text=each)
        if isinstance(each, str)
        else ContentPart(type="image_url", image_url=ImageUrl(url=each.url))
        for each in content
    ]
