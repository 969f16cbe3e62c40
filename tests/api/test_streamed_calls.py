"""Arguments that stream while they are written, and streams that have nothing to send."""

import json

import openai
import pytest

from tests.support.chat import function, real_template, saying, slowly
from tests.support.engines.scripted import END, TOKEN, playing, scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, joined, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport.api.http import keep_alive
from tokenport.client import Client

CODE = 'def f():\n\treturn "é🦀\\n"\n' * 5
ARGUMENTS = {"code": CODE, "line": 7}
CALL = (
    f"<tool_call>\n<function=write>\n<parameter=code>\n{CODE}\n</parameter>\n"
    "<parameter=line>\n7\n</parameter>\n</function>\n</tool_call>"
)
TOOLS = [function("write", code={"type": "string"}, line={"type": "integer"})]
ASK = {"messages": user("Write."), "tools": TOOLS}
LONG = [{"options": {"context_length": 4096}}]


def coder_gateway(**model):
    return scripted_gateway(LONG, {"chat_template": str(real_template("Qwen3-Coder")), **model})


@pytest.fixture(scope="module")
def coder():
    with coder_gateway() as gateway:
        yield gateway


def call_parts(chunks):
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    return [part for delta in deltas for part in delta.get("tool_calls", ())]


def test_streamed_arguments_join_to_those_of_the_whole_reply(coder):
    coder.engine.script = slowly(saying(f"On it.\n{CALL}\n{CALL}"))
    whole = coder.chat(**ASK, stream_tool_calls=True)["message"]
    chunks = coder.stream(CHAT, **ASK, stream_tool_calls=True)
    choice, parts = joined(chunks), call_parts(chunks)
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    assert functions == [call["function"] for call in whole["tool_calls"]]
    assert [json.loads(each["arguments"]) for each in functions] == [ARGUMENTS] * 2
    assert (choice["message"]["content"], choice["finish_reason"]) == ("On it.", "tool_calls")
    # As in OpenAI's streams, only a call's first part names it.
    firsts = [part for part in parts if part.keys() != {"index", "function"}]
    assert [(x["index"], x["type"], x["function"]["name"]) for x in firsts] == [
        (at, "function", "write") for at in (0, 1)
    ]
    assert len(parts) > 10


def test_the_sdk_and_our_client_add_up_streamed_arguments(coder):
    coder.engine.script = slowly(saying(CALL))
    sdk, fields = openai.OpenAI(base_url=f"{coder.url}/v1", api_key="unused"), {"model": "org/smol"}
    fields |= {**ASK, "extra_body": {"stream_tool_calls": True}}
    with sdk.chat.completions.stream(**fields) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("write", ARGUMENTS)
    with Client(coder.url, "org/smol", enable_history=True) as client:
        list(client.get_openai_client().chat.completions.create(**fields, stream=True))
        (experience,) = client.extract_experience_from_history()
    assert experience.tokens[experience.prompt_length :].tolist() == [
        *tokenizer(SMOL).encode(CALL),
        2,
    ]


def test_a_call_comes_whole_unless_the_request_or_the_models_defaults_say_otherwise(coder):
    def part_count(gateway, **fields):
        gateway.engine.script = slowly(saying(CALL))
        return len(call_parts(gateway.stream(CHAT, **ASK, **fields)))

    assert part_count(coder) == 1
    with coder_gateway(defaults={"stream_tool_calls": True}) as gateway:
        assert part_count(gateway) > part_count(gateway, stream_tool_calls=False) == 1


@pytest.mark.parametrize(
    ("text", "ends", "fields", "reason"),
    [
        (CALL[:80], False, {}, "length"),
        (f"{CALL}\n{CALL[:80]}", False, {}, "length"),
        (f"{CALL}\n{CALL[:80]}", True, {}, "stop"),
        (CALL, True, {"stop": ["<parameter=line>"]}, "stop"),
        (CALL.replace("</function>", "</function> Oops."), True, {}, "stop"),
    ],
    ids=["limit", "limit in the second", "end in the second", "stop string", "broken"],
)
def test_a_streamed_call_that_is_cut_short_or_breaks_is_not_taken_for_one(
    coder, text, ends, fields, reason
):
    coder.engine.script = saying(text, ends=ends)
    choice = joined(coder.stream(CHAT, **ASK, **fields, stream_tool_calls=True))
    assert choice["finish_reason"] == reason
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice["message"]["tool_calls"][-1]["function"]["arguments"])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_silent_stream_sends_comments(coder, monkeypatch, path, steps_before):
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.02)
    fields = {"model": "org/smol", "stream": True}
    fields |= {"messages": user("a")} if path == CHAT else {"prompt": "a"}
    lines = []
    coder.engine.script = playing(
        *[TOKEN] * steps_before, lambda: lines.count(": keep-alive") >= 2, TOKEN, END
    )
    with coder.http.stream("POST", path, json=fields, timeout=20) as response:
        for line in filter(None, response.iter_lines()):
            lines.append(line)
    assert lines[-1] == "data: [DONE]"


def test_the_sdk_skips_the_comments(coder, monkeypatch):
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.02)
    coder.engine.script = playing(TOKEN, 0.1, TOKEN, END)
    sdk = openai.OpenAI(base_url=f"{coder.url}/v1", api_key="unused")
    chunks = list(sdk.chat.completions.create(model="org/smol", messages=user("a"), stream=True))
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_call_that_is_held_does_not_leave_the_stream_silent(coder, monkeypatch):
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.02)
    coder.engine.script = slowly(saying(CALL))
    text = coder.send(CHAT, **ASK, stream=True).text
    assert ": keep-alive" in text[text.index("data: ") : text.index("tool_calls")]
