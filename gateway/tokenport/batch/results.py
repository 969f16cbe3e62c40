"""What is kept of a reply: all that the model made, and nothing that differs between runs."""

from typing import Any

from msgspec import Struct

from tokenport.batch.requests import Request

INVALID_ROW = "invalid_row"
"""The code of a row of which no request could be made."""
_FRAMING = ("index", "object", "role")
_ABOUT_THE_PROMPT = ("prompt_token_ids", "prompt_text", "prompt_logprobs")

Output = dict[str, Any]


class Failure(Struct, frozen=True):
    """A row's recorded error."""

    code: str
    message: str
    param: str | None = None


def output_of(request: Request, reply: dict[str, Any]) -> Output:
    results = list(map(_result, reply["choices"] if "choices" in reply else reply["data"]))
    output = {"choices": results} if request.is_plural or len(results) > 1 else results[0]
    return output | {name: reply[name] for name in (*_ABOUT_THE_PROMPT, "usage") if name in reply}


def _result(choice: dict[str, Any]) -> Output:
    # Fields are left out by name, not kept by name, so that those of a newer gateway stay.
    if (message := choice.pop("message", None)) is not None:
        choice = {"text": message.pop("content") or "", **message, **choice}
    elif "text" in choice:
        choice = {"text": choice.pop("text"), **choice}
    for call in choice.get("tool_calls") or ():
        # The gateway draws it at random.
        call.pop("id", None)
    return {
        name: each for name, each in choice.items() if each is not None and name not in _FRAMING
    }
