import asyncio
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch

from tests.support.chat import TOOLS, saying
from tests.support.engines.scripted import playing, scripted_gateway
from tests.support.gateway import attached
from tests.support.http import ADMIN_KEY, user
from tests.support.parts import ROOT, SMOL
from tests.support.references.forward_pass import assert_close, reference, tokenizer
from tests.support.references.weights import checkpoint, checkpoint_reference, small
from tokenport.client import (
    AsyncClient,
    AsyncConversation,
    Client,
    Conversation,
    GatewayError,
    convert_api_output_to_experience,
    extract_logprobs,
)
from tokenport_adapters.errors import EngineError

PROMPTS = ["The capital of France is", "def main("]
QUESTION = user("Name a fruit.")
BRIEF = {"max_tokens": 5, "seed": 1}


@pytest.fixture
def client(transformers_gateway):
    with Client(f"{transformers_gateway.url}/v1/", "smol", enable_history=True) as client:
        yield client


def assert_true(experience, temperature=1.0):
    expected = reference(SMOL).scores(experience.tokens.tolist(), temperature)
    assert_close(experience.logprobs, expected[experience.prompt_length - 1 :])
    assert len(experience.action_mask) == len(experience.logprobs) > 0


def test_importing_it_brings_in_neither_torch_nor_the_server():
    code = "import sys, tokenport.client; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "starlette", "aiohttp", "tokenport_adapters", "openai"} & set(names)
    assert all(each.startswith("tokenport.client") for each in names if "tokenport." in each)


def test_generate_gives_the_true_logprobs_of_each_prompts_choices(client):
    results = client.generate(PROMPTS, n=2, temperature=0.7, logprobs_mode="temperature", **BRIEF)
    assert [each.prompt_text for each in results] == [each for each in PROMPTS for _ in range(2)]
    for each in results:
        assert_true(each, 0.7)
        prompt, response = np.split(each.tokens, [each.prompt_length])
        assert prompt.tolist() == tokenizer(SMOL).encode(each.prompt_text)
        assert each.response_text == tokenizer(SMOL).decode(response)
        assert (each.finish_reason, each.weight_version) == ("length", "0")
    (again,) = client.generate(prompt, **BRIEF)
    assert again.prompt_text == PROMPTS[1]
    assert client.extract_experience_from_history(clear_history=False) == [*results, again]
    assert len(client.extract_experience_from_history()) == 5
    assert client.extract_experience_from_history() == client.generate([]) == []


def test_chat_logprobs_and_scored_messages_agree_with_transformers(client):
    (reply,) = client.chat(QUESTION, **BRIEF)
    assert_true(reply)
    written = tokenizer(SMOL).apply_chat_template(
        QUESTION, tokenize=False, add_generation_prompt=True
    )
    assert reply.prompt_text == written
    tensors = pickle.loads(pickle.dumps(reply)).to_torch()
    assert [each.dtype for each in (tensors.tokens, tensors.logprobs, tensors.action_mask)] == [
        torch.int64,
        torch.float32,
        torch.bool,
    ]
    expected = reference(SMOL).scores(reply.tokens.tolist(), 0.5)
    assert_close(client.logprobs(tensors.tokens, temperature=0.5), expected)
    assert client.logprobs([5]).shape == (0,)

    talk = [*QUESTION, {"role": "assistant", "content": "Pear."}, *user("More?")]
    scored = client.convert_messages_to_experience([*talk, {"role": "assistant", "content": "No."}])
    assert_true(scored)
    actions = scored.tokens[scored.prompt_length :][scored.action_mask]
    assert tokenizer(SMOL).decode(actions) == "Pear.<|im_end|>No.<|im_end|>"
    assert (scored.prompt_text, scored.response_text, client.model_version) == (written, "No.", 0)
    with pytest.raises(ValueError, match="nothing that the assistant said"):
        client.convert_messages_to_experience(QUESTION)


def test_every_way_of_chatting_through_the_sdk_is_recorded_alike(client):
    sdk = client.get_openai_client()
    assert isinstance(sdk, openai.OpenAI)
    fields = {"model": sdk.model_path, "messages": QUESTION, "n": 2, **BRIEF}
    reply = sdk.chat.completions.create(**fields)
    list(sdk.with_options(timeout=100).chat.completions.create(stream=True, **fields))
    with sdk.chat.completions.stream(**fields) as stream:
        list(stream)
    sdk.chat.completions.with_raw_response.create(**fields).parse()
    history, expected = (
        client.extract_experience_from_history(),
        client.chat(QUESTION, n=2, **BRIEF),
    )
    by_tokens = {tuple(each.tokens): each for each in expected}
    assert len(history) == 8
    for each in history + convert_api_output_to_experience(reply):
        same = by_tokens[tuple(each.tokens)]
        assert_close(each.logprobs, same.logprobs)
        for name in ("prompt_text", "response_text", "finish_reason", "weight_version", "message"):
            assert getattr(each, name) == getattr(same, name)
    assert_close(extract_logprobs(reply.choices[1]), expected[1].logprobs)


async def test_the_asyncio_client_does_the_same(client):
    expected = client.chat(QUESTION, **BRIEF)[0].tokens.tolist()
    async with AsyncClient(client.url, "smol", enable_history=True) as other:
        talk, sdk = AsyncConversation(other, **BRIEF), other.get_openai_client()
        reply = await talk.send(QUESTION[0]["content"])
        fields = {"model": sdk.model_path, "messages": QUESTION, "stream": True, **BRIEF}
        async for _ in await sdk.chat.completions.create(**fields):
            pass
        history = other.extract_experience_from_history()
        assert [each.tokens.tolist() for each in history] == [expected] * 2
        assert_true((await other.generate(PROMPTS[0], **BRIEF))[0])
        assert_true(await other.convert_messages_to_experience(talk.messages))
        assert_close((await other.logprobs(reply.tokens))[-5:], reply.logprobs)
        assert await other.model_version == 0


def test_an_asyncio_client_goes_from_one_event_loop_to_the_next(scripted):
    client = AsyncClient(scripted.url, "org/smol")
    # In a thread, since asyncio.run would take this one's loop away from the other tests.
    with ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            (only,) = thread.submit(asyncio.run, client.generate("a", max_tokens=1)).result()
            assert only.model == "org/smol"


def test_mistakes_are_named_and_half_an_answer_is_no_experience(scripted):
    client = Client(scripted.url, "org/smol", enable_history=True)
    with pytest.raises(GatewayError, match="temperature") as caught:
        client.generate("a", temprature=1)
    assert (caught.value.status, caught.value.param) == (400, "temprature")
    with pytest.raises(ValueError, match="stream"):
        client.chat(QUESTION, stream=True)
    plain = Client(scripted.url, "org/smol")
    with pytest.raises(ValueError, match="enable_history"):
        plain.extract_experience_from_history()
    fields = {"model": "org/smol", "messages": QUESTION, "max_tokens": 2}
    reply = plain.get_openai_client().chat.completions.create(**fields)
    assert len(extract_logprobs(reply.choices[0])) == 0
    with pytest.raises(ValueError, match="return_token_ids"):
        convert_api_output_to_experience(reply)
    scripted.engine.script = playing(EngineError("it broke"))
    with pytest.raises(openai.APIError):
        list(client.get_openai_client().chat.completions.create(stream=True, **fields))
    assert client.extract_experience_from_history() == []


def test_a_conversation_keeps_its_roles_and_tool_calls_and_survives_a_failure():
    replicas = [{"options": {"context_length": 4096}}]
    with scripted_gateway(replicas, {"chat_template": "chatml-tools"}) as gateway:
        roles = {"user_role": "human", "assistant_role": "agent"}
        talk = Conversation(Client(gateway.url, "org/smol"), "Be kind.", tools=TOOLS, **roles)
        gateway.engine.script = saying('<tool_call>{"name":"time","arguments":{}}</tool_call>')
        (call,) = talk.send("Time?").message["tool_calls"]
        gateway.engine.script = playing(EngineError("it broke"))
        with pytest.raises(GatewayError):
            talk.send("Hello?")
        gateway.engine.script = saying("Noon.")
        talk.send({"role": "tool", "tool_call_id": call["id"], "content": "12"})
        assert [each["role"] for each in talk.history] == ["human", "agent", "tool", "agent"]
        whole = talk.to_experience()
        actions = tokenizer(SMOL).decode(whole.tokens[whole.prompt_length :][whole.action_mask])
        assert actions.endswith('"arguments":{}}</tool_call><|im_end|>Noon.<|im_end|>')
        assert "Be kind." in whole.prompt_text and "human" not in whole.prompt_text
        talk.system = "Be rude."
        talk.send("And now?")
        with pytest.raises(ValueError, match="do not begin with those of turn 1"):
            talk.to_experience()


def test_a_conversations_system_role_is_the_templates_system(scripted):
    history = [{"role": "narrator", "content": "Be brief."}]
    client = Client(scripted.url, "org/smol")
    talk = Conversation(client, history=history, system_role="narrator", max_tokens=2)
    talk.send("Hi")
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    wanted = tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert scripted.engine.jobs[0].prompt == wanted
    assert [each["role"] for each in talk.history] == ["narrator", "user", "assistant"]
    with pytest.raises(ValueError, match="system_role"):
        Conversation(client, system_role="user")


def test_the_examples_trainer_gets_its_own_logprobs_before_and_after_each_update(tmp_path):
    with attached({}, model=small(), admin_key=ADMIN_KEY) as gateway:
        command = [sys.executable, ROOT / "docs" / "examples" / "policy_gradient.py"]
        command += ["--url", gateway.url, "--source", checkpoint(0), "--steps=1", "--group=2"]
        environment = {**os.environ, "ADMIN_KEY": ADMIN_KEY}
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        (scored,) = gateway.score(messages=[*QUESTION, {"role": "assistant", "content": "7 figs"}])
    steps = list(map(json.loads, output.splitlines()))
    assert [step["weight_version"] for step in steps] == [0, 1]
    assert max(step["largest_logprob_difference"] for step in steps) < 1e-3
    untrained = checkpoint_reference(0).scores(scored["token_ids"])
    assert abs(np.array(scored["logprobs"][1:]) - untrained).max() > 0.01
