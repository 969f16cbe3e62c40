"""/v1/responses: what it makes of a request, and how it writes a reply."""

import json

import pytest
from openai.types.responses import ResponseFailedEvent

from tests.support.chat import TOOLS, call_text, last_prompt, saying, slowly
from tests.support.dialects import RESPONSES, checked, respond, response_tool, stream_events
from tests.support.engines.scripted import TOKEN, entry, playing
from tests.support.http import user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport_adapters.protocol import Step

OFFERED = list(map(response_tool, TOOLS))
WEATHER = call_text("weather", city="Rome")
THOUGHT = "<think>\nRome is a city.\n</think>\n\n"
LOGPROBS = ["message.output_text.logprobs"]
GROUP = {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": OFFERED}


def approximated(gateway, **fields):
    gateway.engine.script = saying("Hi.")
    response = gateway.send(RESPONSES, input="Hi", **fields)
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get("x-tokenport-approximated", "").split(", ")))


def test_reasoning_text_and_calls_become_items_in_order(qwen, stream):
    text = f"{THOUGHT}One moment.\n{WEATHER}\n{call_text('time')}"
    qwen.engine.script = slowly(saying(text))
    reply = respond(qwen, stream, input="Rome?", tools=OFFERED, metadata={"run": "7"})
    thought, message, weather, time = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Rome is a city."}]
    assert message["content"][0]["text"] == "One moment."
    assert (weather["name"], json.loads(weather["arguments"])) == ("weather", {"city": "Rome"})
    assert (time["name"], time["arguments"]) == ("time", "{}")
    assert weather["call_id"] != time["call_id"]
    assert {each["status"] for each in [reply, *reply["output"]]} == {"completed"}
    assert (reply["store"], reply["metadata"], reply["model"]) == (False, {"run": "7"}, "org/smol")
    usage, encode = reply["usage"], tokenizer(SMOL).encode
    assert usage["input_tokens"] == len(qwen.engine.jobs[0].prompt)
    assert usage["output_tokens"] == len(encode(text)) + 1
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(encode(THOUGHT.rstrip()))
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


def test_every_kind_of_item_gives_the_prompt_that_chat_gives(qwen):
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    qwen.chat(
        [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Use tools."},
            *user("Rome?\nNow."),
            {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        ],
        tools=TOOLS,
        max_tokens=1,
    )
    said = [{"type": "output_text", "text": "Wait.", "annotations": [], "logprobs": []}]
    thought = [{"type": "reasoning_text", "text": "Hm."}]
    items = [
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "input_text", "text": x} for x in ("Rome?", "Now.")]},
        {"type": "additional_tools", "role": "developer", "tools": OFFERED[1:]},
        {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": "gAAAAB"},
        {"type": "message", "role": "assistant", "id": "m", "status": "completed", "content": said},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    ]
    fields = {"instructions": "Be brief.", "input": items, "tools": OFFERED[:1]}
    respond(qwen, **fields, max_output_tokens=1)
    chat, response = qwen.engine.jobs
    assert response.prompt == chat.prompt
    count = qwen.post(f"{RESPONSES}/input_tokens", **fields)
    assert count == {"object": "response.input_tokens", "input_tokens": len(chat.prompt)}


@pytest.mark.parametrize(
    ("text", "kind"), [("Well", "message"), (THOUGHT[:15], "reasoning"), (WEATHER[:50], None)]
)
def test_a_reply_that_is_cut_is_incomplete(qwen, stream, text, kind):
    qwen.engine.script = slowly(saying(text, ends=False))
    reply = respond(qwen, stream, input="Rome?", tools=OFFERED)
    assert (reply["status"], reply["output"][-1]["status"]) == ("incomplete", "incomplete")
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert reply["output"][-1]["type"] == (kind or ("function_call" if stream else "message"))


def test_an_empty_reply_has_an_empty_message(qwen, stream):
    qwen.engine.script = saying("")
    (message,) = respond(qwen, stream, input="Hi")["output"]
    assert message["content"][0]["text"] == ""


@pytest.mark.parametrize("text", ["A long answer. " * 9, THOUGHT + "Yes.", f"Wait.\n{WEATHER}"])
def test_logprobs_cover_every_sampled_token(qwen, stream, text):
    qwen.engine.script = slowly(saying(text))
    fields = {"include": LOGPROBS, "top_logprobs": 2, "return_tokens_as_token_ids": True}
    output = respond(qwen, stream, input="Hi", tools=OFFERED, **fields)["output"]
    tokens = [x for item in output if "role" in item for x in item["content"][0]["logprobs"]]
    ids = [*tokenizer(SMOL).encode(text), 2]
    assert [each["token"] for each in tokens] == [f"token_id:{each}" for each in ids]
    assert {(each["logprob"], len(each["top_logprobs"])) for each in tokens} == {(-0.5, 2)}


def test_cached_tokens_are_the_engines(qwen, stream):
    qwen.engine.script = playing(Step((1000,), (entry(1000, 0),), finish="length", cached=5))
    usage = respond(qwen, stream, input="Hi")["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == 5


def test_a_namespaces_tools_are_called_and_sent_back_under_their_own_names(qwen, stream):
    qwen.engine.script = saying(text := call_text("mcp__sky__weather", city="Rome"))
    (call,) = respond(qwen, stream, input="Rome?", tools=[GROUP])["output"]
    assert (call["namespace"], call["name"]) == ("mcp__sky__", "weather")
    assert last_prompt(qwen).count("The sky.") == 1
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"}
    respond(qwen, input=[*user("Rome?"), call, result], tools=[GROUP])
    assert text in last_prompt(qwen)


@pytest.mark.parametrize(
    ("choice", "tools", "allowed"),
    [
        ("auto", OFFERED, set()),
        ("required", OFFERED, {"weather", "time"}),
        ({"type": "function", "name": "time"}, OFFERED, {"time"}),
        ({"type": "function", "name": "weather"}, [GROUP], {"weather"}),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "weather"}, {"type": "web_search"}],
            },
            OFFERED,
            {"weather"},
        ),
    ],
)
def test_tool_choice_sets_the_grammar(qwen, choice, tools, allowed):
    reply = respond(qwen, input="Hi", tools=tools, tool_choice=choice, max_output_tokens=1)
    grammar = qwen.engine.jobs[0].grammar
    assert {x for x in ("weather", "time") if grammar and x in grammar.lark} == allowed
    assert reply["tool_choice"] == choice


def test_what_is_not_honoured_is_named(qwen):
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "local_shell"}]
    assert approximated(qwen, tools=[*hosted, *OFFERED]) == {"web_search", "local_shell"}
    assert "web_search" not in last_prompt(qwen)
    assert approximated(qwen, text={"verbosity": "low"}) == {"text.verbosity"}
    assert approximated(qwen, reasoning={"effort": "high"}) == {"reasoning.effort"}
    harmless = {"store": True, "background": False, "user": "u", "client_metadata": {"a": 1}}
    assert not approximated(qwen, **harmless, prompt_cache_key="k", reasoning={"summary": "auto"})


def test_no_effort_turns_thinking_off(qwen):
    assert not approximated(qwen, reasoning={"effort": "none"})
    assert last_prompt(qwen).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "r", "input": [{}]}, "previous_response_id", "in input"),
        ({"conversation": "c"}, "conversation", "in input"),
        ({"background": True}, "background", "stream"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0].type", "item itself"),
        ({"input": user([{"type": "input_file"}])}, "input[0].content[0].type", "input_text"),
        ({"input": []}, "input", "no message"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
        ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "tool_choice", "hosted"),
        (
            {"tool_choice": {"type": "function", "name": "tim"}, "tools": OFFERED},
            "tool_choice",
            "'time'",
        ),
        ({"tools": TOOLS}, "tools[0].function", "chat's shape"),
        ({"tools": [{"type": "funtcion", "name": "a"}]}, "tools[0].type", "function"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "needs it"),
        ({"messages": user("Hi")}, "messages", "input"),
        ({"include": ["logprobs"]}, "include[0]", "message.output_text.logprobs"),
        ({"n": 2}, "n", "choices"),
        ({"max_output_tokens": 2, "max_tokens": 3}, "max_output_tokens", "differ"),
    ],
)
def test_a_refusal_names_its_field_and_what_to_do(qwen, fields, param, advice):
    error = qwen.refused(RESPONSES, **{"input": "Hi", **fields})
    assert error["param"] == param and advice in error["message"]


def test_a_route_that_needs_stored_state_says_so(qwen):
    for path in ("/v1/conversations", f"{RESPONSES}/resp_1", f"{RESPONSES}/compact"):
        assert "whole conversation" in qwen.refused(path, 404)["message"]


def test_max_output_tokens_is_only_a_bound_but_the_prompt_must_fit(qwen, stream):
    qwen.engine.script = saying("Hi.")
    assert respond(qwen, stream, input="Hi", max_output_tokens=32_000)["status"] == "completed"
    job = qwen.engine.jobs[0]
    assert len(job.prompt) + job.max_tokens == 2048
    error = qwen.refused(RESPONSES, input=(long := "word " * 3000), stream=stream)
    assert error["code"] == "context_length_exceeded"
    assert "exceeds the context window" in error["message"]
    assert qwen.post(f"{RESPONSES}/input_tokens", input=long)["input_tokens"] > 3000


def test_a_stream_that_fails_ends_in_response_failed(qwen):
    qwen.engine.script = playing(TOKEN, 0.05, RuntimeError("a bug"))
    *before, last = stream_events(qwen, RESPONSES, input="Hi")
    failed = checked(ResponseFailedEvent, last)["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
    assert [each["status"] for each in failed["output"]] == ["incomplete"]
    assert last["sequence_number"] == len(before)
