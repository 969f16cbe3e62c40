"""Finds a session's own replies in the history or the text that an agent sends back.

A reply is known by a hash of all that came before it and of what it said. The hash leaves out what
agents change without meaning to: reasoning, ids of calls, and the spelling of arguments.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec

from tokenport.generation.delta import Delta
from tokenport.sessions.records import NONE, HistoryMark
from tokenport.sessions.session_log import SessionLog
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.chat.template import Message
from tokenport.text.tokenizer.vocabulary import Vocabulary

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class ChatHistory:
    """One request's messages, with the latest reply among them that the session knows."""

    def __init__(
        self,
        session: SessionLog,
        settings: object,
        chat: ChatInput,
        images: list[str],
        is_open: bool,
    ) -> None:
        """`settings` are what else the prompt depends on. An open chat continues its last turn."""
        self._session, self._chat = session, chat
        self._hash = blake2b(_encode([settings, chat.tools, chat.variables]), digest_size=16)
        self._position = len(chat.messages) - is_open
        self._begun = chat.messages[self._position :]
        found = (self._best(at, keys) for at, keys in reversed([*self._keys(iter(images))]))
        self.known = next((each for each in found if each != NONE), NONE)
        """The index of that reply's trace, or `NONE`."""

    def mark(self, reply: Delta) -> HistoryMark:
        """Return the mark of a reply to these messages."""
        calls = [{"function": {"name": x.name, "arguments": x.arguments}} for x in reply.calls]
        turn = [*self._begun, {"content": reply.text, "tool_calls": calls}]
        known = self._session.traces[self.known].mark if self.known != NONE else None
        since = range(known.position + 1 if known else 0, self._position)
        messages = self._chat.messages
        thoughts = [(at, _thought(messages[at])) for at in since if _is_turn(messages[at])]
        thoughts.append((self._position, _thought({"reasoning_content": reply.reasoning})))
        key, call_ids = _with(self._hash, _said(turn)), tuple(call.id for call in reply.calls)
        return HistoryMark(key, self._position, self.known, tuple(thoughts), call_ids)

    def _keys(self, images: Iterator[str]) -> Iterator[tuple[int, list[bytes]]]:
        """Hash the messages, and yield each assistant message's index with its possible keys."""
        before_turn, turn = self._hash, list[Message]()
        for at, message in enumerate(self._chat.messages):
            if _is_turn(message):
                before_turn = before_turn if turn else self._hash.copy()
                turn.append(message)
                data = _said([message])
                # Some agents send a reply's text and its calls as two messages.
                joined = [_with(before_turn, _said(turn))] if len(turn) == 2 else []
                yield at, [_with(self._hash, data), *joined]
            else:
                parts = message["content"] if isinstance(message["content"], list) else ()
                own = [next(images) for part in parts if part["type"] != "text"]
                turn, data = [], _encode([{**message, "tool_call_id": None}, own])
            if at < self._position:
                self._hash.update(data)

    def _best(self, at: int, keys: list[bytes]) -> int:
        session = self._session
        found = (index for key in keys for index in session.by_mark.get(key, ()))
        scores = {index: score for index in found if (score := self._agreement(index, at)) >= 0}
        best = max(scores, key=lambda x: (scores[x], session.preferring_leaves(x)), default=NONE)
        if best != NONE:
            self.index = at
        return best

    def _agreement(self, index: int, at: int) -> int:
        """Return how much speaks for this trace among equal ones, or -1 if it was edited."""
        messages, score = self._chat.messages, 0
        while index != NONE:
            mark = self._session.traces[index].mark
            assert mark
            for position, thought in mark.thoughts:
                if position <= at and (given := _thought(messages[position])):
                    if given != thought:
                        return -1
                    score += 1
            calls = messages[min(mark.position, at)].get("tool_calls", ())
            score += sum(call.get("id") in mark.call_ids for call in calls)
            index = mark.follows
        return score


class TextHistory:
    """One text prompt, with the longest earlier prompt and completion that it begins with."""

    def __init__(
        self, session: SessionLog, settings: object, text: str, tokens: Vocabulary
    ) -> None:
        self._data, self._piece = text.encode(), tokens.piece
        self._hash, self.known, hashed = blake2b(_encode(settings), digest_size=16), NONE, 0
        self.rest = text
        """The text that follows what is known."""
        lengths = {each.mark.position for each in session.traces if each.mark}
        for length in sorted(each for each in lengths if each <= len(self._data)):
            self._hash.update(self._data[hashed:length])
            hashed = length
            if found := session.by_mark.get(self._hash.digest()):
                with suppress(UnicodeDecodeError):
                    self.rest = self._data[length:].decode()
                    self.known = max(found, key=session.preferring_leaves)
        self._hash.update(self._data[hashed:])

    def mark(self, reply: Delta) -> HistoryMark:
        # Its tokens are spelled out in full, so a prompt that uses them says what was sent.
        data = b"".join(map(self._piece, reply.ids))
        return HistoryMark(_with(self._hash, data), len(self._data) + len(data), self.known)


def _with(start: blake2b, data: bytes) -> bytes:
    whole = start.copy()
    whole.update(data)
    return whole.digest()


def _is_turn(message: Message) -> bool:
    return message["role"] == "assistant" and isinstance(message["content"], str)


def _thought(message: Message) -> bytes:
    text = message.get("reasoning_content", "").strip()
    return blake2b(text.encode(), digest_size=8).digest() if text else b""


def _said(turn: Iterable[Message]) -> bytes:
    messages = list(turn)
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    calls = [(each["name"], _plain(_parsed(each["arguments"]))) for each in functions]
    return _encode_sorted(["".join(each["content"] for each in messages).strip(), calls])


def _parsed(arguments: Any) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    return arguments


def _plain(value: Any, depth: int = 64) -> Any:
    """Return JSON data with whole numbers as integers, since JavaScript writes 1.0 as 1."""
    if isinstance(value, dict) and depth:
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list) and depth:
        return [_plain(each, depth - 1) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
