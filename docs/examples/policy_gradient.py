"""A few steps of policy gradient, with rollouts from a running gateway.

The model is rewarded for answering in digits. See docs/reinforcement-learning.md for how to run it.
"""

import argparse
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenport.client import Client, Experience

QUESTIONS = ["How many legs has a spider?", "How many days are in a week?"]
TEMPERATURE = 0.7


def reward(rollout: Experience) -> float:
    text = rollout.response_text or " "
    return sum(map(str.isdigit, text)) - len(text) / 100


def recompute(policy: Any, rollout: Experience) -> torch.Tensor:
    """The trainer's own logprobs of the tokens after the prompt."""
    tokens, start = rollout.to_torch().tokens, rollout.prompt_length
    logits = policy(tokens[None]).logits[0, start - 1 : -1] / TEMPERATURE
    return logits.log_softmax(-1).gather(-1, tokens[start:, None])[:, 0]


def roll_out(client: Client, step: int, group: int) -> list[list[Experience]]:
    """The version makes the gateway refuse, rather than answer with other weights."""
    sampling = {"temperature": TEMPERATURE, "logprobs_mode": "temperature", "max_tokens": 12}
    sampling |= {"n": group, "seed": step, "weight_version": step}
    return [client.chat([{"role": "user", "content": each}], **sampling) for each in QUESTIONS]


def accumulate_gradient(policy: Any, groups: list[list[Experience]]) -> dict[str, float]:
    gap, rewards = 0.0, torch.tensor([list(map(reward, group)) for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    rollouts = [rollout for group in groups for rollout in group]
    for rollout, advantage in zip(rollouts, advantages.flatten(), strict=True):
        logprobs, sampled = recompute(policy, rollout), rollout.to_torch()
        gap = max(gap, (logprobs - sampled.logprobs).abs().max().item())
        (-advantage * logprobs[sampled.action_mask].mean() / len(rollouts)).backward()
    return {"reward": rewards.mean().item(), "largest_logprob_difference": gap}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--group", type=int, default=8)
    options = parser.parse_args()

    client = Client(options.url, options.model, admin_key=os.environ["ADMIN_KEY"])
    if client.model_version != 0:
        raise SystemExit("The gateway no longer has the first weights; restart it.")
    policy = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5)
    for step in range(options.steps + 1):
        figures = accumulate_gradient(policy, roll_out(client, step, options.group))
        print(json.dumps({"weight_version": client.model_version, **figures}), flush=True)
        if step < options.steps:
            optimizer.step()
            optimizer.zero_grad()
            policy.save_pretrained(folder := options.folder.absolute() / f"step-{step + 1}")
            client.update_weights(folder, version=step + 1)
            # Only now: until the update has returned, a replica may restart from the last one.
            shutil.rmtree(options.folder / f"step-{step}", ignore_errors=True)


if __name__ == "__main__":
    main()
