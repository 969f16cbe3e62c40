"""A model that was trained on tools runs an agent's loop on each engine, with no setting."""

import json
from contextlib import ExitStack
from itertools import pairwise

import openai
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.support.chat import function
from tests.support.engines.servers import vllm_server
from tests.support.gateway import serving
from tests.support.http import user
from tests.support.parts import GRANITE, gguf, hub_model

pytestmark = [pytest.mark.large, pytest.mark.slow]

TEXT = {"type": "string"}
TOOLS = [function("get_user_city", user_name=TEXT), function("get_weather", city=TEXT)]
TOOLS[0]["function"]["description"] = "Get the city where a user lives."
TOOLS[1]["function"]["description"] = "Get the current weather in a city."
RESULTS = {"get_user_city": {"city": "Lisbon"}, "get_weather": {"temperature_celsius": 23}}
QUESTIONS = ["In which city does the user Ana live?", "What is the weather there?"]
GREEDY = {"model": "granite", "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module", params=["transformers", "llamacpp", "vllm"])
def granite(request):
    with ExitStack() as stack:
        source, replica = hub_model(GRANITE), {"engine": request.param}
        if request.param == "llamacpp":
            source = gguf(GRANITE)
        elif request.param == "vllm":
            replica["url"] = stack.enter_context(vllm_server(GRANITE, "--max-model-len=1024"))
        model = {"source": str(source), "replicas": [replica]}
        yield stack.enter_context(serving(config={"models": {"granite": model}}))


def run_loop(gateway, stream):
    """The calls that the model makes, its answers, and each turn's prompt and reply as ids."""
    completions = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused").chat.completions
    fields = {"tools": TOOLS, "extra_body": {"return_token_ids": True, "stream_tool_calls": True}}
    messages, calls, answers, turns = [], [], [], []
    for question in QUESTIONS:
        messages += user(question)
        for _ in range(3):
            if stream:
                with completions.stream(messages=messages, **GREEDY, **fields) as events:
                    reply = events.get_final_completion()
            else:
                reply = completions.create(messages=messages, **GREEDY, **fields)
            message = reply.choices[0].message
            turns.append((reply.prompt_token_ids, message.token_ids))
            messages.append(message)
            if reply.choices[0].finish_reason != "tool_calls":
                answers.append(message.content)
                break
            for call in message.tool_calls:
                calls.append((call.function.name, json.loads(call.function.arguments)))
                result = json.dumps(RESULTS[call.function.name])
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return calls, answers, turns


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_two_tools_is_completed_and_its_ids_only_grow(granite, stream):
    calls, answers, turns = run_loop(granite, stream)
    assert calls == [("get_user_city", {"user_name": "Ana"}), ("get_weather", {"city": "Lisbon"})]
    assert "Lisbon" in answers[0] and "23" in answers[1]
    for (prompt, reply), (following, _) in pairwise(turns):
        assert following[: len(prompt + reply)] == prompt + reply


def test_a_langchain_tool_with_a_documented_argument_is_called(granite):
    @tool
    def get_weather(city: str) -> str:
        """Get the current weather for a city.

        Args:
            city: The name of the city.
        """

    model = ChatOpenAI(base_url=f"{granite.url}/v1", api_key="unused", **GREEDY)
    reply = model.bind_tools([get_weather]).invoke("What is the weather in Paris?")
    assert [(x["name"], x["args"]) for x in reply.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]
    assert not reply.content


def test_a_named_function_is_called_though_the_model_would_answer(granite):
    chosen = {"type": "function", "function": {"name": "get_weather"}}
    choice = granite.chat(user("Hello from Rome!"), tools=TOOLS, tool_choice=chosen, **GREEDY)
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"city"}


def test_the_formats_that_were_found_are_listed_and_logged(granite):
    card = granite.http.get("/v1/models/granite").json()
    assert (card["tool_parser"], card["reasoning_parser"]) == ("hermes", None)
    assert "granite: tool_parser is hermes, reasoning_parser is none" in granite.log
