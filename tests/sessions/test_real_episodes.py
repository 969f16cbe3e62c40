"""An agent that knows nothing of ids runs on a real model, against one plain forward pass."""

import json
import subprocess
import sys

import agents
import numpy as np
import openai
import pytest

from tests.support.agents import AGENTS, SessionClient
from tests.support.chat import function
from tests.support.gateway import free_port, serving
from tests.support.parts import GRANITE, ROOT, hub_model
from tests.support.references.forward_pass import assert_close, reference, tokenizer
from tokenport.client import AsyncClient

pytestmark = [pytest.mark.large, pytest.mark.slow]

TOOLS = [function("get_weather", city={"type": "string"})]
TOOLS[0]["function"]["description"] = "Get the current weather in a city."
WEATHER = json.dumps({"temperature_celsius": 23})
QUESTIONS = [f"What is the weather in {city}?" for city in ("Lisbon", "Rome", "Oslo")]
SAMPLING = {"temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def granite():
    with serving(
        hub_model(GRANITE), "--name=granite", "--trainer-port", port := free_port()
    ) as gateway:
        gateway.trainer_url = f"http://127.0.0.1:{port}"
        yield gateway


def assert_exact(ids, mask, logprobs):
    counted = np.flatnonzero(mask)
    assert_close(np.array(logprobs)[counted], reference(GRANITE).scores(ids)[counted - 1])


@pytest.mark.parametrize("dialect", AGENTS)
def test_six_turns_with_tools_are_one_exact_trajectory(granite, dialect):
    session = SessionClient(granite, sampling=SAMPLING)
    agent = AGENTS[dialect](session, TOOLS, lambda _: WEATHER, stream=dialect == "responses")
    for question in QUESTIONS:
        agent.say(question)
        assert agent.take_turn() and not agent.take_turn()
    (trajectory,) = session.trajectories()
    assert len(trajectory["spans"]) == 6
    assert_exact(trajectory["token_ids"], trajectory["loss_mask"], trajectory["logprobs"])


async def test_the_agents_sdk_is_exact_where_its_text_would_be_tokenised_otherwise(granite):
    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return WEATHER

    agents.set_tracing_disabled(True)
    text = tokenizer(GRANITE)
    # The model is led to spell one word in two tokens, of which tokenising its text makes one.
    (whole,), (first,), (second,) = map(text.encode, (" current", " cur", "rent"))
    bias = [[[*text.encode("The"), first], 100], [[first, second], 100]]
    async with (
        AsyncClient(granite.url, "granite") as client,
        client.session(sampling=SAMPLING | {"sequence_bias": bias}) as session,
    ):
        own = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)
        model = agents.OpenAIResponsesModel("granite", own)
        agent, history = agents.Agent(name="Assistant", model=model, tools=[get_weather]), []
        for question in QUESTIONS:
            history.append({"role": "user", "content": question})
            history = (await agents.Runner.run(agent, history)).to_input_list()
    (episode,) = await session.experiences()
    ids, before = episode.tokens.tolist(), [0] * episode.prompt_length
    assert np.diff(episode.action_mask.astype(int), prepend=0).clip(0).sum() >= 5
    assert text.encode(text.decode(ids)).count(whole) > ids.count(whole)
    assert_exact(ids, [*before, *episode.action_mask], [*before, *episode.logprobs])


def test_the_example_trains_an_agent_with_its_own_logprobs(granite, tmp_path):
    command = [sys.executable, ROOT / "docs" / "examples" / "train_agent.py", "--steps=1"]
    command += ["--group=3", "--url", granite.trainer_url, "--source", hub_model(GRANITE)]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    steps = list(map(json.loads, output.splitlines()))
    assert [step["step"] for step in steps] == [0, 1]
    assert 0 < max(step["largest_logprob_difference"] for step in steps) < 1e-3
