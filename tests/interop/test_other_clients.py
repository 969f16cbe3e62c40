import json
import subprocess
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.chat import CITY, TOOLS


class Weather(BaseModel):
    """Gives the weather."""

    city: Literal["Paris", "Rome"]


def test_the_node_sdk_completes_streams_and_calls_a_tool(llamacpp_gateway, node_folder):
    command = ["node", "client.js", f"{llamacpp_gateway.url}/v1", json.dumps(TOOLS)]
    got = json.loads(subprocess.check_output(command, cwd=node_folder))
    assert "Paris" in got["whole"] == got["streamed"] == got["deltas"] == got["response"]
    assert json.loads(got["call"]["arguments"])["city"] in CITY["enum"]
    assert got["after"] and got["keptIds"]


def test_langchain_completes_streams_and_calls_a_tool(llamacpp_gateway):
    where = {"base_url": f"{llamacpp_gateway.url}/v1", "api_key": "unused", "max_retries": 0}
    model = ChatOpenAI(model="tools", temperature=0, max_tokens=60, **where)
    question = "What is the capital of France?"
    streamed = "".join(chunk.content for chunk in model.stream(question))
    assert "Paris" in model.invoke(question).content == streamed

    messages = [HumanMessage("What is the weather in Rome?")]
    first, *rest = model.bind_tools([Weather], tool_choice="Weather").stream(messages)
    (call,) = (reply := sum(rest, first)).tool_calls
    assert Weather(**call["args"])
    messages += [reply, ToolMessage("Sunny", tool_call_id=call["id"])]
    assert model.bind_tools([Weather]).invoke(messages, max_tokens=4).content
    assert isinstance(model.with_structured_output(Weather).invoke(question), Weather)
