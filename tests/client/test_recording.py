"""The client's sessions and its history, for callers that send only text back."""

import json

import openai
import pytest

from tests.support.chat import TOOLS, call_text, letter_by_letter, sampling
from tests.support.http import user
from tokenport.client import AsyncClient, Client, GatewayError

THOUGHT = "<think>\n{}\n</think>\n\n"
QUESTION = user("Rome?")


def will_say(gateway, text):
    gateway.engine.script = sampling(ids := [*letter_by_letter(text), 2], 9)
    return ids


def as_text(call):
    arguments = json.dumps(json.loads(call.function.arguments), indent=2)
    written = {"id": call.id, "type": "function"}
    written["function"] = {"name": call.function.name, "arguments": arguments}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
    return [{"role": "assistant", "tool_calls": [written]}, result]


def test_a_session_gives_its_episode_during_and_after_its_block(qwen):
    ids = will_say(qwen, THOUGHT.format("Hm.") + call_text("weather", city="Rome"))
    with Client(qwen.url, "org/smol").session(sampling={"temperature": 0.5}) as session:
        create = openai.OpenAI(
            base_url=session.base_url, api_key=session.api_key
        ).chat.completions.create
        assert session.experiences() == []
        (call,) = (
            create(model="org/smol", messages=QUESTION, tools=TOOLS).choices[0].message.tool_calls
        )
        create(model="org/smol", messages=QUESTION + as_text(call), tools=TOOLS)
    (episode,), (first, second) = session.experiences(), qwen.engine.jobs
    assert (episode.tokens.tolist(), episode.prompt_length) == (
        second.prompt + ids,
        len(first.prompt),
    )
    assert episode.tokens[episode.prompt_length :][episode.action_mask].tolist() == ids * 2
    assert episode.logprobs.tolist() == (-0.5 * episode.action_mask).tolist()
    assert (episode.weight_version, episode.model, first.sampling.temperature) == (
        "0",
        "org/smol",
        0.5,
    )
    assert qwen.http.get(f"/sessions/{session.id}").status_code == 404


async def test_an_asyncio_session_gives_all_its_trajectories_even_if_its_block_fails(qwen):
    async with AsyncClient(qwen.url, "org/smol") as client:
        with pytest.raises(KeyError):
            async with client.session(id="mine") as session:
                qwen.post("/sessions/mine/v1/completions", prompt="a", n=40)
                raise KeyError
        assert len(await session.experiences()) == 40
        async with client.session() as lost:
            qwen.http.delete(f"/sessions/{lost.id}")
        with pytest.raises(GatewayError, match="deleted"):
            await lost.experiences()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_history_does_not_drift_when_only_text_comes_back(qwen, stream):
    client = Client(qwen.url, "org/smol", enable_history=True)
    completions = client.get_openai_client().chat.completions

    def ask(messages):
        fields = {"model": "org/smol", "messages": messages, "tools": TOOLS}
        if not stream:
            return completions.create(**fields).choices[0].message
        with completions.stream(**fields) as events:
            return events.get_final_completion().choices[0].message

    calls = []
    for thought in ("Left.", "Right."):
        will_say(qwen, THOUGHT.format(thought) + call_text("weather", city="Rome"))
        calls += ask(QUESTION).tool_calls
    will_say(qwen, "Sunny.")
    ask(QUESTION + as_text(calls[0]))
    said = [{"role": "assistant", "content": "Sunny."}, *user("Thanks.")]
    client.chat(QUESTION + as_text(calls[0]) + said, tools=TOOLS)
    client.chat(QUESTION + as_text(calls[1]), tools=TOOLS)
    left, right, second, third, other = (
        x.tokens.tolist() for x in client.extract_experience_from_history()
    )
    for earlier, later in ((left, second), (second, third), (right, other)):
        assert later[: len(earlier)] == earlier
