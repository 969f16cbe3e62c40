"""Requests in the shapes that coding agents send."""

from tests.support.dialects import MESSAGES, RESPONSES

_COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
_SHELL = {"name": "shell", "description": "Runs a command."}
_CACHED = {"cache_control": {"type": "ephemeral"}}
_PATCH = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}


def _item(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def _text(text):
    return {"type": "text", "text": text, **_CACHED}


def _system(nonce):
    return [_text(f"x-anthropic-billing-header: cc_version=2; cch={nonce};"), _text("You code.")]


FIRST_TURNS = {
    RESPONSES: {
        "instructions": "You code.",
        "input": [
            _item("developer", "The sandbox is read-only."),
            _item("user", "<cwd>/src</cwd>"),
            _item("user", "What is in this folder?"),
        ],
        "tools": [
            {"type": "function", **_SHELL, "strict": False, "parameters": _COMMAND},
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": _PATCH},
            {
                "type": "namespace",
                "name": "mcp__docs__",
                "description": "The docs.",
                "tools": [{"type": "function", "name": "find", "parameters": {"type": "object"}}],
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "7f3a",
        "client_metadata": {"installation": "7f3a"},
    },
    MESSAGES: {
        "system": _system("a1"),
        "messages": [
            {"role": "user", "content": [_text("<cwd>/src</cwd>"), _text("What is here?")]},
            {"role": "system", "content": "The sandbox is read-only."},
        ],
        "tools": [
            {**_SHELL, "input_schema": _COMMAND, **_CACHED},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "max_tokens": 32_000,
        "metadata": {"user_id": "7f3a"},
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
}
_THOUGHT = [{"type": "reasoning_text", "text": "Look."}]
_CALLS = {
    RESPONSES: [
        {"type": "reasoning", "summary": [], "content": _THOUGHT, "encrypted_content": "x"},
        {
            "type": "function_call",
            "call_id": "a",
            "name": "find",
            "namespace": "mcp__docs__",
            "arguments": "{}",
        },
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "*** Begin."},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [{"type": "input_text", "text": "None"}],
        },
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ],
    MESSAGES: [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "tool_use", "id": "a", "name": "shell", "input": {"cmd": "ls"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [_text("a.py")]}],
        },
    ],
}


def second_turn(path, reply):
    """The request after this reply, or if there is none, after a turn with every kind of part."""
    first = FIRST_TURNS[path]
    if path == RESPONSES:
        added = [*reply["items_done"], _item("user", "Go on.")] if reply else _CALLS[path]
        return {**first, "input": first["input"] + added}
    said = reply and {"role": "assistant", "content": reply["content"]}
    added = [said, {"role": "user", "content": "Go on."}] if reply else _CALLS[path]
    return {**first, "system": _system("b2"), "messages": first["messages"] + added}
