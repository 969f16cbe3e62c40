"""What holds for chat holds for Responses and Messages: ids, keys, limits, logs and failover."""

import copy
import random

import pytest
from anthropic.types import ErrorResponse
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import ErrorObject
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from tests.agents.coding_agents import FIRST_TURNS, second_turn
from tests.support.chat import TOOLS
from tests.support.dialects import (
    MESSAGES,
    RESPONSES,
    body_for,
    checked,
    create_message,
    message_error,
    message_tool,
    reply_of,
    respond,
    response_tool,
    stream_events,
    typed_events,
)
from tests.support.engines.chain import ChainEngine
from tests.support.engines.chain_server import chain
from tests.support.engines.scripted import END, TOKEN, playing, scripted_gateway
from tests.support.gateway import attached
from tests.support.http import user, wait_until
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference
from tokenport.api.anthropic.requests import MessagesRequest
from tokenport.api.openai.responses.requests import ResponsesRequest

both = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def test_one_conversation_gives_the_same_ids_in_all_three_dialects(local, stream):
    fields = {"model": "tools", "seed": 5, "top_k": 40, "max_tokens": 24, "return_token_ids": True}
    function = {"name": "weather", "arguments": '{"city": "Rome"}'}
    chat = local.post(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "Be brief."},
            *user("Rome?"),
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "c", "function": function}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
        ],
        tools=TOOLS,
        **fields,
    )
    items = [
        *user("Rome?"),
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
    ]
    tools = list(map(response_tool, TOOLS))
    response = respond(local, stream, instructions="Be brief.", input=items, tools=tools, **fields)
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Rome"}}
    messages = [
        *user("Rome?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
        *user([{"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}]),
    ]
    tools = list(map(message_tool, TOOLS))
    message = create_message(
        local, stream, system="Be brief.", messages=messages, tools=tools, **fields
    )
    for reply in (response, message):
        assert reply["prompt_token_ids"] == chat["prompt_token_ids"]
        assert reply["token_ids"] == chat["choices"][0]["token_ids"]


def test_logprobs_are_those_of_a_plain_forward_pass(local, stream):
    fields = {"seed": 5, "max_tokens": 8, "top_logprobs": 2, "return_token_ids": True}
    reply = respond(local, stream, input="Hi", **fields)
    logprobs = [each["logprob"] for each in reply["output"][0]["content"][0]["logprobs"]]
    expected = reference(SMOL).scores(reply["prompt_token_ids"] + reply["token_ids"])
    assert_close(logprobs, expected[-len(reply["token_ids"]) :])


@both
def test_a_coding_agents_second_turn_reuses_the_firsts_prefix(local, path):
    # The model would write on to the end of its context.
    fields = {"model": "tools", "stop": list("eta"), "temperature": 0, "return_token_ids": True}
    first = reply_of(path, stream_events(local, path, **FIRST_TURNS[path] | fields))
    second = reply_of(path, stream_events(local, path, **second_turn(path, first) | fields))
    prompt, usage = first["prompt_token_ids"], second["usage"]
    assert second["prompt_token_ids"][: len(prompt)] == prompt
    cached = usage.get("cache_read_input_tokens") or usage["input_tokens_details"]["cached_tokens"]
    assert cached >= len(prompt) - 1


@both
def test_a_stream_outlives_a_killed_engine_and_is_counted_and_logged(path):
    with (
        ChainEngine(0.02) as a,
        ChainEngine(0.02) as b,
        attached(a.replica("a"), b.replica("b")) as gateway,
    ):
        body = body_for(path, user("Hi"), max_tokens=60, return_token_ids=True)
        with gateway.open_stream(path, **body) as response:
            stream = typed_events(response)
            events = [next(stream) for _ in range(8)]
            is_on_a = gateway.metric("sequences_running", replica="a")
            (a if is_on_a else b).kill()
            reply = reply_of(path, [*events, *stream])
        assert reply["token_ids"] == chain(reply["prompt_token_ids"], 60)
        assert reply["replica"] == ("b" if is_on_a else "a")
        assert gateway.metric("requests_total", route=path, status="200") == 1
        (line,) = wait_until(lambda: [x for x in gateway.requests_logged() if x["route"] == path])
        assert (line["failovers"], line["generated_tokens"]) == (1, 60)


def test_keys_and_their_limits_apply():
    keys = [{"name": "a", "key": "secret-a", "requests_per_minute": 2}]
    with scripted_gateway(api_keys=keys) as gateway:
        hello = {"messages": user("Hi")}
        assert message_error(gateway, 401, **hello)["type"] == "authentication_error"
        gateway.http.headers["x-api-key"] = "wrong"
        assert gateway.refused(RESPONSES, 401, input="Hi")["code"] == "invalid_api_key"
        gateway.http.headers["x-api-key"] = "secret-a"
        assert create_message(gateway, **hello, max_tokens=1)["content"]
        assert respond(gateway, input="Hi", max_tokens=1)["output"]
        assert message_error(gateway, 429, **hello)["type"] == "rate_limit_error"
        assert gateway.refused(RESPONSES, 429, input="Hi")["code"] == "rate_limit_exceeded"


@both
def test_sampling_fields_and_weight_version_are_honoured(qwen, path):
    qwen.post(path, **body_for(path, user("Hi"), seed=3, min_p=0.25, repetition_penalty=1.5))
    sampling = qwen.engine.jobs[0].sampling
    assert (sampling.min_p, sampling.repetition_penalty) == (0.25, 1.5)
    error = qwen.refused(path, 409, **body_for(path, user("Hi"), weight_version="next"))
    assert error["code"] == "weight_version_unavailable"


@both
def test_a_conversation_stays_on_the_replica_that_has_its_prefix(path):
    with scripted_gateway([{"name": name} for name in "abc"]) as gateway:
        messages, replicas = user("A long question. " * 30), set()
        for _ in range(4):
            replicas.add(gateway.post(path, **body_for(path, messages))["replica"])
            messages += [{"role": "assistant", "content": "Yes."}, *user("Why?")]
        assert len(replicas) == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(ResponsesRequest, ResponseCreateParamsBase), (MessagesRequest, MessageCreateParamsBase)],
)
def test_every_field_of_the_sdks_is_known(ours, theirs):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() <= {"betas"}  # It is a header.


ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "\0", "x" * 200, "text", [], [None], [[]], {}]
ODD_VALUES += [{"type": "text"}, [{"type": []}], "assistant", "<|im_end|>", "tokenport1.AAAA"]


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@both
def test_damaged_requests_get_no_500_and_errors_have_their_dialects_body(qwen, path):
    qwen.engine.script, chance, statuses = playing(TOKEN, END), random.Random(0), set()
    whole = second_turn(path, None)
    for _ in range(600):
        places = list(places_in(body := copy.deepcopy(whole)))
        (holder, key), (other, other_key) = chance.sample(places, 2)
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice([*ODD_VALUES, *[other[other_key]] * 6]))
        response = qwen.http.post(path, json=body | {"stream": False})
        statuses.add(response.status_code)
        assert response.status_code < 500, body
        if response.status_code != 200 and path == MESSAGES:
            checked(ErrorResponse, response.json())
        elif response.status_code != 200:
            checked(ErrorObject, response.json()["error"])
    assert statuses >= {200, 400}
