"""OpenAI's clients, made to record their chats.

The two hooks lie below `create`, `parse`, `stream` and `with_raw_response` alike, and are in the
class so that a copy from `with_options` records too.
"""

from typing import Any
from weakref import WeakKeyDictionary

from openai import AsyncOpenAI, OpenAI

from tokenport.client.calls import EXACT
from tokenport.client.experience import (
    Experience,
    Json,
    convert_api_output_to_experience,
    from_choice,
)

_CHAT = "/chat/completions"


def blocking_class(model: str, history: list[Experience] | None) -> type[OpenAI]:
    recorder = _Recorder(history)

    class TokenportOpenAI(OpenAI):
        model_path = model

        def _prepare_options(self, options: Any) -> Any:
            return recorder.prepare(super()._prepare_options(options))

        def _process_response_data(self, *, data: Any, cast_to: Any, response: Any) -> Any:
            recorder.note(data, response)
            return super()._process_response_data(data=data, cast_to=cast_to, response=response)

    return TokenportOpenAI


def asyncio_class(model: str, history: list[Experience] | None) -> type[AsyncOpenAI]:
    recorder = _Recorder(history)

    class TokenportAsyncOpenAI(AsyncOpenAI):
        model_path = model

        async def _prepare_options(self, options: Any) -> Any:
            return recorder.prepare(await super()._prepare_options(options))

        def _process_response_data(self, *, data: Any, cast_to: Any, response: Any) -> Any:
            recorder.note(data, response)
            return super()._process_response_data(data=data, cast_to=cast_to, response=response)

    return TokenportAsyncOpenAI


class _Recorder:
    def __init__(self, history: list[Experience] | None) -> None:
        hooks = ("_prepare_options", "_process_response_data")
        if history is not None and not all(hasattr(OpenAI, hook) for hook in hooks):
            raise RuntimeError("This version of the openai package cannot be recorded.")
        self._history = history
        self._streams: WeakKeyDictionary[Any, _Stream] = WeakKeyDictionary()

    def prepare(self, options: Any) -> Any:
        if self._history is not None and options.url == _CHAT and options.method == "post":
            options.extra_json = {**(options.extra_json or {}), **EXACT, "logprobs": True}
        return options

    def note(self, data: Any, response: Any) -> None:
        kind = data.get("object") if isinstance(data, dict) else None
        if self._history is not None and kind == "chat.completion":
            self._history += convert_api_output_to_experience(data)
        elif self._history is not None and kind == "chat.completion.chunk":
            self._history += self._streams.setdefault(response, _Stream()).add(data)


class _Stream:
    """Adds chunks up. A choice that never finishes gives no experience."""

    def __init__(self) -> None:
        self._first: Json = {}
        self._chunks: dict[int, list[Json]] = {}

    def add(self, chunk: Json) -> list[Experience]:
        self._first = self._first or chunk
        finished = []
        for choice in chunk["choices"]:
            self._chunks.setdefault(choice["index"], []).append(choice)
            if choice["finish_reason"]:
                finished.append(from_choice(_whole(self._chunks.pop(choice["index"])), self._first))
        return finished


def _whole(parts: list[Json]) -> Json:
    deltas = [part["delta"] for part in parts]
    ids = [token for part in parts for token in part.get("token_ids", ())]
    entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    message: Json = {"role": "assistant", "token_ids": ids}
    message["content"] = "".join(delta["content"] or "" for delta in deltas)
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in calls]
    return {**parts[-1], "token_ids": ids, "logprobs": {"content": entries}, "message": message}
