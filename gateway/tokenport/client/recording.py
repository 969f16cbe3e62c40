"""The recording of chats made through the openai SDK as experiences."""

import json
from typing import Any
from weakref import WeakKeyDictionary

from tokenport.client.experience import (
    Experience,
    Json,
    convert_api_output_to_experience,
    from_choice,
    plain_messages,
)
from tokenport.client.gateway_calls import EXPERIENCE_FIELDS
from tokenport.client.sampled_turns import SampledTurns


class ChatRecorder:
    """Appends an experience to `history` for each finished choice."""

    def __init__(self, history: list[Experience], turns: SampledTurns) -> None:
        self._history, self._turns = history, turns
        self._streams: WeakKeyDictionary[Any, _ChunkAccumulator] = WeakKeyDictionary()

    def extra_fields(self, body: Json) -> Json:
        """Return the fields that let a chat be recorded, and extend the turns before it."""
        messages = self._turns.with_ids(body["model"], plain_messages(body["messages"]))
        return {**EXPERIENCE_FIELDS, "logprobs": True, "messages": messages}

    def record(self, data: Any, response: Any) -> None:
        """Record a whole reply or one chunk. `response` identifies the chunk's stream."""
        kind, finished = data.get("object") if isinstance(data, dict) else None, []
        if kind == "chat.completion":
            finished = convert_api_output_to_experience(data)
        elif kind == "chat.completion.chunk":
            finished = self._streams.setdefault(response, _ChunkAccumulator()).add(data)
        if finished:
            self._history += finished
            body = json.loads(response.request.content)
            self._turns.remember(body["model"], body["messages"], finished)


class _ChunkAccumulator:
    """Collects one stream's chunks. A choice that never finishes gives no experience."""

    def __init__(self) -> None:
        self._first: Json = {}
        self._chunks: dict[int, list[Json]] = {}

    def add(self, chunk: Json) -> list[Experience]:
        """Add a chunk, and return an experience for each choice that it finishes."""
        self._first = self._first or chunk
        finished = []
        for choice in chunk["choices"]:
            self._chunks.setdefault(choice["index"], []).append(choice)
            if choice["finish_reason"]:
                finished.append(
                    from_choice(_merge_chunks(self._chunks.pop(choice["index"])), self._first)
                )
        return finished


def _merge_chunks(parts: list[Json]) -> Json:
    deltas = [part["delta"] for part in parts]
    ids = [token for part in parts for token in part.get("token_ids", ())]
    entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    message: Json = {"role": "assistant", "token_ids": ids}
    message["content"] = "".join(delta["content"] or "" for delta in deltas)
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning"] = message["reasoning_content"] = reasoning
    calls: dict[int, list[Json]] = {}
    for part in (call for delta in deltas for call in delta.get("tool_calls", ())):
        calls.setdefault(part["index"], []).append(part)
    if calls:
        message["tool_calls"] = list(map(_merge_call, calls.values()))
    return {**parts[-1], "token_ids": ids, "logprobs": {"content": entries}, "message": message}


def _merge_call(parts: list[Json]) -> Json:
    first, arguments = parts[0], "".join(part["function"]["arguments"] for part in parts)
    function = {"name": first["function"]["name"], "arguments": arguments}
    return {"id": first["id"], "function": function, "type": first["type"]}
