"""Gives the assistant messages of a chat their sampled ids again, when a caller drops them."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenport.client.experience import Experience, Json

_MOST_REPLIES = 20_000
# The default of the gateway's max_turns_with_ids.
_MOST_TURNS = 256


class _SampledTurn(NamedTuple):
    ids: NDArray[np.int32]
    reasoning: str
    call_ids: list[str]


class SampledTurns:
    """The latest replies, each under a hash of its conversation and of what it said."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, list[_SampledTurn]] = OrderedDict()

    def remember(self, model: str, messages: Sequence[Json], replies: list[Experience]) -> None:
        for message in (each.message for each in replies if each.message):
            *_, key = _keys(model, [*messages, message])
            ids = np.array(message["token_ids"], np.int32)
            turn = _SampledTurn(ids, _reasoning(message), _call_ids(message))
            self._turns[key] = [*self._turns.pop(key, [])[-_MOST_TURNS:], turn]
            if len(self._turns) > _MOST_REPLIES:
                self._turns.popitem(last=False)

    def with_ids(self, model: str, messages: Sequence[Json]) -> list[Json]:
        result = list(messages)
        room = _MOST_TURNS - sum(each.get("token_ids") is not None for each in result)
        for at, key in reversed(list(enumerate(_keys(model, result)))):
            is_bare = room > 0 and result[at].get("token_ids") is None
            if is_bare and (turn := _best(self._turns.get(key, []), result[at])):
                result[at], room = {**result[at], "token_ids": turn.ids.tolist()}, room - 1
        return result


def _best(turns: list[_SampledTurn], message: Json) -> _SampledTurn | None:
    turns = [each for each in turns if _reasoning(message) in ("", each.reasoning)]
    turns = [each for each in turns if each.call_ids == _call_ids(message)] or turns
    # Rollouts of one prompt can say the same after other thoughts, and must not swap those.
    return turns[-1] if len({each.reasoning for each in turns}) == 1 else None


def _keys(model: str, messages: Sequence[Json]) -> Iterator[bytes]:
    so_far = blake2b(model.encode(), digest_size=16)
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
        if isinstance(content, str) and message.get("role") == "assistant":
            content = content.strip()
        functions = [call.get("function", {}) for call in message.get("tool_calls") or ()]
        calls = [(each.get("name"), _parsed(each.get("arguments"))) for each in functions]
        so_far.update(json.dumps([message.get("role"), content, calls], sort_keys=True).encode())
        yield so_far.digest()


def _parsed(arguments: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(arguments)
    return arguments


def _reasoning(message: Json) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "").strip()


def _call_ids(message: Json) -> list[str]:
    return [call.get("id") for call in message.get("tool_calls") or ()]
