"""The messages with which a chat template is tried out."""

from typing import Any

from tokenport.text.chat.template import Message

FUNCTION = "trial_function"
PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "Any text."}},
    "required": ["x"],
}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {"name": FUNCTION, "description": "A trial.", "parameters": PARAMETERS},
    }
]


def said(role: str) -> Message:
    return {"role": role, "content": f"Words of the {role}."}


def calling(count: int = 1, value: str = "y", call_id: str = "") -> Message:
    function = {"name": FUNCTION, "arguments": {"x": value}}
    calls = [
        {"id": call_id or _call_id(number), "type": "function", "function": function}
        for number in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(number: int = 0) -> Message:
    return said("tool") | {"tool_call_id": _call_id(number)}


def _call_id(number: int) -> str:
    # Mistral's templates take only nine letters and digits.
    return f"trial{number:04}"


QUESTION, ANSWER = said("user"), said("assistant")
