"""TRL's own client and rollout loop, on the trainer's port, with peft as the trainer."""

import multiprocessing
from threading import Event

import aiohttp
import peft
import pytest
import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, select_adapter_sync

from tests.support.gateway import free_port, serving, smol_config
from tests.support.http import Client
from tests.support.references.forward_pass import assert_close
from tests.support.references.weights import IDS, checkpoint, small

pytestmark = pytest.mark.slow

PROMPT, TEMPERATURE = IDS[:12], 0.7


@pytest.fixture(scope="module")
def gateway():
    model = small(defaults={"logprobs_mode": "processed"})
    config = smol_config({"name": "a"}, {"name": "b"}, model=model)
    with serving("--trainer-port", port := free_port(), config=config):
        yield Client(f"http://127.0.0.1:{port}")


def rollout_loop(config, version, name):
    unused = ("rollout_buffer", "token_allowance", "heartbeat_value", "exception_info_queue")
    return AsyncRolloutLoop(
        config=config,
        model_name="smol",
        dataset=[],
        reward_funcs=[len],
        processing_class=AutoTokenizer.from_pretrained(checkpoint(0)),
        eos_token_ids=[2],
        model_version_value=version,
        failed_event=Event(),
        lora_name=name,
        **dict.fromkeys((*unused, "metrics_queue")),
    )


def own_logprobs(policy, turn):
    """Return the trainer's logprobs of a rollout, over its sampling masks if it has any."""
    ids = turn.output_ids
    logits = policy(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1] / TEMPERATURE
    if turn.output_sampling_mask:
        bias = torch.full_like(logits, -torch.inf)
        for row, mask in zip(bias, turn.output_sampling_mask, strict=True):
            row[mask] = 0
        logits = logits + bias
    return logits.log_softmax(-1)[range(len(ids)), ids]


@pytest.mark.parametrize("top_k", [0, 20], ids=["completions", "with masks"])
async def test_two_adapter_steps_over_two_replicas_have_pefts_logprobs(gateway, tmp_path, top_k):
    PartialState()
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(checkpoint(0), dtype="float32")
    policy = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    settings = {"temperature": TEMPERATURE, "top_k": top_k, "max_completion_length": 8}
    config = AsyncGRPOConfig(
        output_dir=tmp_path, use_cpu=True, vllm_server_base_url=gateway.url, **settings
    )
    client, version = AsyncVLLMClient(gateway.url), multiprocessing.Value("i", 0)
    client.wait_for_server_ready()
    assert (client.get_dtype(), client.get_world_size()) == ("torch.float32", 1)
    assert client.get_max_model_len() == base.config.max_position_embeddings
    assert select_adapter_sync(client.get_server_info(), policy, config)
    loop = rollout_loop(config, version, name := f"trl-policy-{top_k}")
    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        for step in (1, 2, 3):
            policy.save_pretrained(folder := tmp_path / str(step))
            client.pause()
            client.load_lora_adapter(f"{name}-v{step}", str(folder))
            client.resume()
            client.unload_lora_adapter(f"{name}-v{step - 1}")
            version.value, turns = step, []
            for serving_now, drained in ("ab", "ba"):
                gateway.admin(f"models/smol/replicas/{serving_now}/resume").raise_for_status()
                gateway.admin(f"models/smol/replicas/{drained}/drain").raise_for_status()
                turns.append(await loop.generate_one_turn(PROMPT))
            for turn in turns:
                assert bool(turn.output_sampling_mask) == bool(top_k)
                assert_close(turn.output_log_probs, own_logprobs(policy, turn).detach())
                with policy.disable_adapter():
                    moved = own_logprobs(policy, turn) - torch.tensor(turn.output_log_probs)
                assert (moved.abs().max() > 0.01) == (step > 1)
            (own_logprobs(policy, turns[0]).sum() - own_logprobs(policy, turns[1]).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert gateway.replicas("smol")["a"]["loras"][-1] == f"{name}-v3"
