"""A row's result: all that the model produced, and nothing that differs between runs."""

from typing import Any

from msgspec import Struct

from tokenport.batch.input.endpoints import MESSAGES, RESPONSES
from tokenport.batch.input.request_builder import RowRequest

INVALID_ROW = "invalid_row"
"""The error code of a row from which no request could be built."""
# `reasoning` repeats `reasoning_content`.
_FRAMING = ("index", "object", "role", "reasoning")
_ABOUT_THE_PROMPT = ("prompt_token_ids", "prompt_text", "prompt_logprobs")
_ENVELOPE = ("id", "object", "type", "role", "model", "created_at", "completed_at")
_REQUEST_ECHO = (
    *("store", "background", "truncation", "instructions", "max_output_tokens", "metadata"),
    *("parallel_tool_calls", "reasoning", "temperature", "text", "tool_choice", "tools"),
    *("top_logprobs", "top_p"),
)
_RANDOM_IDS = ("id", "call_id")

Output = dict[str, Any]


class RowError(Struct, frozen=True):
    """The error that is written to the output for a failed row."""

    code: str
    message: str
    param: str | None = None


def output_of(request: RowRequest, reply: dict[str, Any]) -> Output:
    """Return the part of a reply that is written to the output."""
    _forget_the_cache(reply.get("usage", {}))
    if request.endpoint is RESPONSES:
        parts = [part for item in reply["output"] for part in item.get("content", ())]
        return _agent_output(reply, "output", parts, "output_text")
    if request.endpoint is MESSAGES:
        return _agent_output(reply, "content", reply["content"], "text")
    results = list(map(_result, reply["choices"] if "choices" in reply else reply["data"]))
    output = {"choices": results} if request.is_plural or len(results) > 1 else results[0]
    return output | {name: reply[name] for name in (*_ABOUT_THE_PROMPT, "usage") if name in reply}


def _forget_the_cache(usage: Output) -> None:
    """What was found in a prefix cache depends on the rows that ran before."""
    for name in ("prompt_tokens_details", "input_tokens_details", "cache_creation_input_tokens"):
        usage.pop(name, None)
    if "cache_read_input_tokens" in usage:
        usage["input_tokens"] += usage.pop("cache_read_input_tokens")


def _agent_output(reply: Output, items: str, parts: list[Output], text_type: str) -> Output:
    """Return a reply of Responses or Messages in its own shape, with its text in front."""
    text = "".join(part["text"] for part in parts if part["type"] == text_type)
    kept = {items: [_without(item, _RANDOM_IDS) for item in reply[items]]}
    return {"text": text} | _without(reply, (*_ENVELOPE, *_REQUEST_ECHO)) | kept


def _without(fields: Output, names: tuple[str, ...]) -> Output:
    return {name: each for name, each in fields.items() if each is not None and name not in names}


def _result(choice: dict[str, Any]) -> Output:
    # Fields are left out by name, not kept by name, so that those of a newer gateway stay.
    if (message := choice.pop("message", None)) is not None:
        choice = {"text": message.pop("content") or "", **message, **choice}
    elif "text" in choice:
        choice = {"text": choice.pop("text"), **choice}
    for call in choice.get("tool_calls") or ():
        # The gateway draws a tool call's id at random.
        call.pop("id", None)
    return _without(choice, _FRAMING)
