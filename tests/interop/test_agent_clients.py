"""Stock agent libraries run tool loops on a real model, with only the base URL set."""

import json
from typing import Literal

import agents
import anthropic
import inspect_ai
import openai
import pydantic_ai
import pytest
from inspect_ai import solver
from inspect_ai.dataset import Sample
from inspect_ai.tool import tool as inspect_tool
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.gateway import serving
from tests.support.parts import GRANITE, gguf

pytestmark = [pytest.mark.large, pytest.mark.slow]

QUESTION = "What is the weather in Lisbon?"
CAPITAL = "What is the capital of France?"


class Capital(BaseModel):
    city: str
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def granite():
    # Greedy by default, since these clients set no temperature.
    model = {"source": str(gguf(GRANITE)), "aliases": ["gpt-*", "claude-*"]}
    model["defaults"] = {"temperature": 0, "max_tokens": 80}
    with serving(config={"models": {"granite": model}}) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def _clients_point_at_the_gateway(granite, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{granite.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", granite.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    # The Agents SDK would send its traces to OpenAI.
    agents.set_tracing_disabled(True)
    yield
    assert granite.metric("requests_total", route="/v1/chat/completions") == 0


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def weather():
    """A tool that keeps the cities that it was asked about."""

    def get_weather(city: str) -> str:
        """Get the current weather in a city.

        Args:
            city: The name of the city.
        """
        get_weather.cities.append(city)
        return json.dumps({"temperature_celsius": 23})

    get_weather.cities = []
    return get_weather


def test_openais_sdk_creates_streams_and_parses(stream):
    responses = openai.OpenAI().responses

    def answer(**fields):
        if not stream:
            send = responses.parse if "text_format" in fields else responses.create
            return send(model="granite", **fields)
        with responses.stream(model="granite", **fields) as events:
            return events.get_final_response()

    assert "Paris" in answer(input=CAPITAL).output_text
    parsed = answer(input=CAPITAL, text_format=Capital)
    assert parsed.output_parsed == Capital(city="Paris", continent="Europe")
    history = [{"role": "user", "content": CAPITAL}, *parsed.output]
    history.append({"role": "user", "content": "And of Italy?"})
    assert "Rome" in answer(input=history).output_text
    count = responses.input_tokens.count(model="granite", input=CAPITAL)
    assert count.input_tokens == parsed.usage.input_tokens


async def run_agent(agent, question, stream):
    if not stream:
        return await agents.Runner.run(agent, question)
    result = agents.Runner.run_streamed(agent, question)
    assert [event async for event in result.stream_events()]
    return result


async def test_the_agents_sdk_runs_a_tool(weather, stream):
    agent = agents.Agent(name="Assistant", tools=[agents.function_tool(weather)])
    result = await run_agent(agent, QUESTION, stream)
    assert weather.cities == ["Lisbon"] and "23" in result.final_output


async def test_the_agents_sdk_hands_off_to_an_agent_with_a_typed_output(stream):
    expert = agents.Agent(
        name="Geographer", handoff_description="Knows capitals.", output_type=Capital
    )
    settings = agents.ModelSettings(tool_choice="required")
    desk = agents.Agent(name="Desk", handoffs=[expert], model_settings=settings)
    result = await run_agent(desk, CAPITAL, stream)
    assert result.last_agent is expert
    assert result.final_output == Capital(city="Paris", continent="Europe")


@pytest.mark.parametrize("model", ["openai:granite", "anthropic:granite"])
async def test_pydantic_ai_runs_a_tool(weather, stream, model):
    agent = pydantic_ai.Agent(model, tools=[weather])
    if stream:
        async with agent.run_stream(QUESTION) as result:
            output = await result.get_output()
    else:
        output = (await agent.run(QUESTION)).output
    assert weather.cities == ["Lisbon"] and "23" in output


def test_inspect_ai_runs_a_tool(weather, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    @inspect_tool
    def get_weather():
        async def execute(city: str) -> str:
            return weather(city)

        execute.__doc__ = weather.__doc__
        return execute

    steps = [solver.use_tools(get_weather()), solver.generate()]
    task = inspect_ai.Task([Sample(QUESTION)], solver=steps)
    (log,) = inspect_ai.eval(task, "openai/gpt-5", log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert weather.cities == ["Lisbon"] and "23" in log.samples[0].output.completion


def test_langchain_runs_a_tool(weather, stream):
    tool = langchain_tool(weather)
    model = ChatOpenAI(model="granite", use_responses_api=True, streaming=stream).bind_tools([tool])
    messages = [HumanMessage(QUESTION)]
    messages.append(reply := model.invoke(messages))
    messages += map(tool.invoke, reply.tool_calls)
    assert "23" in model.invoke(messages).text and weather.cities == ["Lisbon"]


def test_anthropics_sdk_runs_a_tool_loop(weather, stream):
    messages, tool = anthropic.Anthropic().messages, anthropic.beta_tool(weather)
    history = [{"role": "user", "content": QUESTION}]
    fields = {"model": "claude-local", "messages": history, "tools": [tool.to_dict()]}

    def answer():
        if not stream:
            return messages.create(**fields, max_tokens=80)
        with messages.stream(**fields, max_tokens=80) as events:
            return events.get_final_message()

    first = answer()
    (use,) = first.content
    assert (first.stop_reason, use.input) == ("tool_use", {"city": "Lisbon"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": tool.call(use.input)}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    last = answer()
    assert last.stop_reason == "end_turn" and "23" in last.content[0].text
    assert last.usage.cache_read_input_tokens > 0
    prompt_tokens = last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert messages.count_tokens(**fields).input_tokens == prompt_tokens


def test_anthropics_tool_runner_and_parser_work(weather, stream):
    client, fields = anthropic.Anthropic(), {"model": "granite", "max_tokens": 80}
    runner = client.beta.messages.tool_runner(
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        stream=stream,
        **fields,
    )
    assert "23" in runner.until_done().content[0].text and weather.cities == ["Lisbon"]
    asked = [{"role": "user", "content": CAPITAL}]
    parsed = client.messages.parse(messages=asked, output_format=Capital, **fields)
    assert parsed.parsed_output == Capital(city="Paris", continent="Europe")
