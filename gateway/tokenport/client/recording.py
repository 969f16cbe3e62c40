"""The recording of chats made through the openai SDK as experiences."""

from typing import Any
from weakref import WeakKeyDictionary

from tokenport.client.experience import (
    Experience,
    Json,
    convert_api_output_to_experience,
    from_choice,
)
from tokenport.client.gateway_calls import EXPERIENCE_FIELDS

_CHAT = "/chat/completions"


class ChatRecorder:
    """Appends an experience to `history` for each finished choice. With None, it does nothing."""

    def __init__(self, history: list[Experience] | None) -> None:
        self._history = history
        self._streams: WeakKeyDictionary[Any, _ChunkAccumulator] = WeakKeyDictionary()

    def extra_fields(self, method: str, path: str) -> Json:
        """Return the fields to add to a request so that its reply can be recorded."""
        if self._history is not None and path == _CHAT and method == "post":
            return {**EXPERIENCE_FIELDS, "logprobs": True}
        return {}

    def record(self, data: Any, response: Any) -> None:
        """Record a whole reply or one chunk. `response` identifies the chunk's stream."""
        kind = data.get("object") if isinstance(data, dict) else None
        if self._history is not None and kind == "chat.completion":
            self._history += convert_api_output_to_experience(data)
        elif self._history is not None and kind == "chat.completion.chunk":
            self._history += self._streams.setdefault(response, _ChunkAccumulator()).add(data)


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
