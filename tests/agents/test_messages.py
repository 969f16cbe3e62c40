"""/v1/messages: what it makes of a request, and how it writes a reply."""

import json

import pytest
from anthropic.types import ErrorResponse

from tests.support.chat import TOOLS, call_text, last_prompt, saying, slowly
from tests.support.dialects import (
    MESSAGES,
    checked,
    create_message,
    message_error,
    message_tool,
    stream_events,
)
from tests.support.engines.scripted import END, TOKEN, playing
from tests.support.http import user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport.api.http import keep_alive
from tokenport_adapters.protocol import Step

OFFERED = list(map(message_tool, TOOLS))
WEATHER = call_text("weather", city="Rome")
THOUGHT = "<think>\nRome is a city.\n</think>\n\n"
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Rome"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
HI = {"messages": user("Hi")}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def approximated(gateway, **fields):
    gateway.engine.script = saying("Hi.")
    response = gateway.send(f"{MESSAGES}?beta=true", **HI, max_tokens=9, **fields)
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get("x-tokenport-approximated", "").split(", ")))


def test_reasoning_text_and_calls_become_blocks_in_order(qwen, stream):
    written = f"{THOUGHT}One moment.\n{WEATHER}\n{call_text('time')}"
    qwen.engine.script = slowly(saying(written))
    reply = create_message(qwen, stream, **HI, tools=OFFERED)
    thought, said, *calls = reply["content"]
    assert (thought["thinking"], said["text"]) == ("Rome is a city.", "One moment.")
    assert [(x["name"], x["input"]) for x in calls] == [("weather", {"city": "Rome"}), ("time", {})]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("tool_use", None)
    assert reply["usage"]["input_tokens"] == len(qwen.engine.jobs[0].prompt)
    assert reply["usage"]["output_tokens"] == len(tokenizer(SMOL).encode(written)) + 1


def test_every_kind_of_block_gives_the_prompt_that_chat_gives(qwen):
    call = {"function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    calls = [{"id": "c1", **call}, {"id": "c2", **call}]
    qwen.chat(
        [
            {"role": "system", "content": "Be brief.\nUse tools."},
            *user("Notes\nIt rains.\nRome?"),
            {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
            {"role": "tool", "tool_call_id": "c2", "content": "Error: Down"},
            *user("And?"),
            {"role": "system", "content": "Hurry."},
        ],
        tools=TOOLS,
        max_tokens=1,
    )
    notes = {"type": "text", "media_type": "text/plain", "data": "It rains."}
    turn = [{"type": "thinking", "thinking": "Hm.", "signature": "EqQB"}, text("Wait.")]
    turn += [{"type": "redacted_thinking", "data": "x"}, USE, {**USE, "id": "c2"}]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [text("Sunny")]},
        {"type": "tool_result", "tool_use_id": "c2", "content": "Down", "is_error": True},
    ]
    messages = [
        *user([{"type": "document", "source": notes, "title": "Notes"}, text("Rome?")]),
        {"role": "assistant", "content": turn},
        *user([*results, text("And?")]),
        {"role": "system", "content": "Hurry."},
    ]
    system = map(text, ["x-anthropic-billing-header: cch=1f;", "Be brief.", "Use tools."])
    fields = {"system": list(system), "messages": messages, "tools": OFFERED}
    create_message(qwen, **fields, max_tokens=1)
    chat, message = qwen.engine.jobs
    assert message.prompt == chat.prompt
    assert qwen.post(f"{MESSAGES}/count_tokens", **fields) == {"input_tokens": len(chat.prompt)}


@pytest.mark.parametrize(
    ("fields", "said", "reason", "sequence"),
    [
        ({}, "One, two. Three.", "end_turn", None),
        ({"stop_sequences": ["never", "."]}, "One, two", "stop_sequence", "."),
    ],
)
def test_a_finished_message_says_why(qwen, stream, fields, said, reason, sequence):
    qwen.engine.script = slowly(saying("One, two. Three."))
    reply = create_message(qwen, stream, **HI, **fields)
    assert reply["content"] == [{"type": "text", "text": said}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_a_cut_message_says_which_bound_cut_it(qwen, stream):
    assert create_message(qwen, stream, **HI, max_tokens=3)["stop_reason"] == "max_tokens"
    reply = create_message(qwen, stream, messages=user("word " * 2020))
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == 2048


def test_a_call_that_is_cut_never_ends_as_tool_use(qwen, stream):
    qwen.engine.script = slowly(saying(WEATHER[:55], ends=False))
    assert create_message(qwen, stream, **HI, tools=OFFERED)["stop_reason"] == "max_tokens"


def test_numbers_in_a_call_stay_as_they_were_written(qwen):
    qwen.engine.script = saying(call_text("time", id=10**30))
    assert create_message(qwen, **HI, tools=OFFERED)["content"][0]["input"] == {"id": 10**30}


@pytest.mark.parametrize(("start", "end"), [("The sky is", "The sky is"), ("", "assistant\n")])
def test_a_final_assistant_message_is_continued(qwen, stream, start, end):
    qwen.engine.script = saying(" blue.")
    messages = [*user("Hi"), {"role": "assistant", "content": start}]
    (block,) = create_message(qwen, stream, messages=messages)["content"]
    assert last_prompt(qwen).endswith(end)
    assert block["text"].endswith(" blue." if start else "blue.")


def test_input_tokens_leave_out_those_from_the_cache(qwen, stream):
    qwen.engine.script = playing(Step((1000,), finish="length", cached=5))
    usage = create_message(qwen, stream, **HI)["usage"]
    assert usage["cache_read_input_tokens"] == 5
    assert usage["input_tokens"] == len(qwen.engine.jobs[0].prompt) - 5


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "auto"}, set()),
        ({"type": "none"}, set()),
        ({"type": "any"}, {"weather", "time"}),
        ({"type": "tool", "name": "time"}, {"time"}),
    ],
)
def test_tool_choice_sets_the_grammar(qwen, choice, allowed):
    create_message(qwen, **HI, tools=[*OFFERED, SEARCH], tool_choice=choice, max_tokens=1)
    grammar = qwen.engine.jobs[0].grammar
    assert {x for x in ("weather", "time") if grammar and x in grammar.lark} == allowed


def test_parallel_calls_can_be_turned_off(qwen, stream):
    qwen.engine.script = saying(f"{WEATHER}\n{WEATHER}")
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert (
        len(create_message(qwen, stream, **HI, tools=OFFERED, tool_choice=choice)["content"]) == 1
    )


def test_what_is_not_honoured_is_named(qwen):
    assert approximated(qwen, tools=[SEARCH, *OFFERED]) == {"web_search"}
    budget = {"type": "enabled", "budget_tokens": 1024}
    assert approximated(qwen, thinking=budget) == {"thinking.budget_tokens"}
    assert approximated(qwen, output_config={"effort": "high"}) == {"output_config.effort"}
    clearing = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    assert approximated(qwen, context_management=clearing) == {"context_management"}
    keeping = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    harmless = {"metadata": {"user_id": "u"}, "thinking": {"type": "adaptive"}}
    assert not approximated(qwen, context_management=keeping, **harmless)


def test_thinking_can_be_turned_off(qwen):
    assert not approximated(qwen, thinking={"type": "disabled"})
    assert last_prompt(qwen).endswith("<think>\n\n</think>\n\n")


PDF = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"messages": user([PDF])}, "messages[0].content[0].source.type", "text"),
        ({"messages": user([USE])}, "messages[0].content", "role user"),
        (
            {"messages": [*user("a"), {"role": "assistant", "content": [USE]}]},
            "messages[1]",
            "tool_result",
        ),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice", "hosted"),
        (
            {"tools": [SEARCH, *OFFERED], "tool_choice": {"type": "tool", "name": "web_search"}},
            "tool_choice",
            "hosted",
        ),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "needs it"),
        ({"tools": TOOLS}, "tools[0].function", "input_schema"),
        ({"tool_choice": "auto"}, "tool_choice", '{"type": "auto"}'),
        ({"messages": [{"id": "msg_1", **user("a")[0]}]}, "messages[0].id", "role and content"),
        ({"container": "c"}, "container", "stored state"),
        ({"temprature": 0}, "temprature", "'temperature'"),
    ],
)
def test_a_refusal_names_its_field_and_what_to_do(qwen, fields, param, advice):
    error = message_error(qwen, **HI | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert advice in error["message"]


def test_a_prompt_that_does_not_fit_gets_the_usual_words(qwen):
    fields = {"messages": user("word " * 3000)}
    count = qwen.post(f"{MESSAGES}/count_tokens", **fields)["input_tokens"]
    message = message_error(qwen, **fields)["message"]
    assert message == f"prompt is too long: {count} tokens > 2048 maximum"


def test_errors_outside_the_body_have_the_dialects_shape_too(qwen):
    assert message_error(qwen, 404, **HI, model="other")["type"] == "not_found_error"
    assert message_error(qwen, 404, f"{MESSAGES}/batches")["type"] == "not_found_error"
    for response in (qwen.http.post(MESSAGES, content="{"), qwen.http.get(MESSAGES)):
        body = checked(ErrorResponse, response.json())
        assert body["request_id"] == response.headers["request-id"]


def test_a_stream_that_fails_ends_in_an_error_event(qwen):
    qwen.engine.script = playing(TOKEN, 0.05, RuntimeError("a bug"))
    *_, last = stream_events(qwen, MESSAGES, **HI, max_tokens=9)
    assert checked(ErrorResponse, last)["error"]["type"] == "api_error"


def test_a_silent_stream_sends_pings(qwen, monkeypatch):
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.02)
    lines = []
    qwen.engine.script = playing(TOKEN, lambda: "event: ping" in lines, END)
    with qwen.open_stream(MESSAGES, **HI, max_tokens=9) as response:
        for line in response.iter_lines():
            lines.append(line)
    assert json.loads(lines[lines.index("event: ping") + 1][6:]) == {"type": "ping"}
