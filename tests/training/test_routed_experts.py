"""The experts of each token, against the routers' own logits in one plain pass."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from aiohttp import web

from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import stand_in
from tests.support.gateway import attached, serving
from tests.support.http import COMPLETIONS, joined
from tests.support.parts import SMOL, copy_tokenizer
from tests.support.references.weights import IDS, random_model

pytestmark = pytest.mark.slow

ARCHITECTURES = {"gpt_oss": {}, "qwen3_next": {"mlp_only_layers": [0]}}


@pytest.fixture(scope="module")
def models():
    return {name: random_model(name, **changes) for name, changes in ARCHITECTURES.items()}


@pytest.fixture(scope="module")
def gateway(models, tmp_path_factory):
    entries = {}
    for name, model in models.items():
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        copy_tokenizer(SMOL, folder)
        # Prompts are then read in chunks, and sequences preempt each other.
        options = {"batch_tokens": 16, "cache_tokens": 256}
        entries[name] = {"source": str(folder), "replicas": [{"options": options}]}
    with serving(config={"models": entries}) as gateway:
        yield gateway


def expected_experts(model, ids):
    with torch.no_grad():
        routers = model(
            torch.tensor([ids]), use_cache=False, output_router_logits=True
        ).router_logits
    chosen = [each.topk(2).indices.numpy() for each in routers]
    dense = [np.zeros_like(chosen[0])] * (model.config.num_hidden_layers - len(chosen))
    return np.sort(np.stack(dense + chosen, axis=1))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_experts_are_the_routers_choices_in_a_batch_and_after_a_cached_prefix(
    gateway, models, name
):
    def check(length, start):
        fields = {"max_tokens": 50, "ignore_eos": True, "routed_experts_prompt_start": start}
        asked = {"return_token_ids": True, "return_routed_experts": True}
        choice = gateway.complete(IDS[:length], model=name, **fields, **asked)
        return IDS[:length] + choice["token_ids"][:-1], choice["routed_experts"]

    gateway.complete(IDS, model=name, max_tokens=1)
    lengths, starts = [20, 45, 70, 33, 60], [0, 0, 50, 32, 0]
    with ThreadPoolExecutor(5) as threads:
        for start, (ids, data) in zip(
            starts, list(threads.map(check, lengths, starts)), strict=True
        ):
            found = np.sort(np.load(io.BytesIO(base64.b64decode(data))))
            assert np.array_equal(found, expected_experts(models[name], ids)[start:])


def test_sglang_gets_bare_numbers_for_the_tokens_up_to_a_stop_string(gateway, models):
    fields = {"model": "gpt_oss", "input_ids": IDS[:9], "return_routed_experts": True}
    reply = gateway.post("/generate", **fields, sampling_params={"stop": ["e", "a"], "seed": 1})
    ids = IDS[:9] + reply["output_ids"][:-1]
    data = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
    assert np.array_equal(np.sort(data.reshape(-1, 2, 2)), expected_experts(models["gpt_oss"], ids))


def test_a_vllms_experts_are_passed_on_from_the_position_that_was_asked_for():
    """As in vLLM's source: a .npy file of small integers, only in a reply that is not streamed."""
    table = np.arange(600).astype(np.uint8).reshape(100, 3, 2)

    async def with_experts(request):
        body, reply = await request.json(), await proxy.forward(request)
        if body.get("stream"):
            return reply
        (choice,) = (whole := json.loads(reply.body))["choices"]
        end = len(body["prompt"]) + len(choice["token_ids"]) - 1
        np.save(file := io.BytesIO(), table[body.get("routed_experts_prompt_start", 0) : end])
        choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return web.json_response(whole)

    with stand_in(seconds_per_step=0) as url, Proxy(url) as proxy:
        proxy.fault = with_experts
        replicas = {"plain": url, "routing": proxy.start().url}
        with attached(
            *({"name": x, "engine": "vllm", "url": y} for x, y in replicas.items())
        ) as gateway:
            fields = {"return_routed_experts": True, "routed_experts_prompt_start": 4}
            for choice in (
                gateway.complete(IDS[:9], max_tokens=40, **fields),
                joined(gateway.stream(COMPLETIONS, prompt=IDS[:9], max_tokens=40, **fields)),
            ):
                found = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
                assert np.array_equal(found, table[4:48]) and choice["replica"] == "routing"
