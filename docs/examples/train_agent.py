"""Trains a tool-using agent of the stock Agents SDK, through recorded sessions and a LoRA adapter.

The agent is rewarded for a right and short answer. See docs/sessions.md for how to run it.
"""

import argparse
import asyncio
import json
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import agents
import httpx
import peft
import torch
from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM

from tokenport.client import AsyncClient, Experience

STOCK = {"apples": 412, "pears": 87, "plums": 250, "figs": 63}
Episode = tuple[float, list[Experience]]


@agents.function_tool
def count_stock(item: str) -> str:
    """Get how many of an item are in stock."""
    return str(STOCK.get(item.lower(), "unknown item"))


async def run_agent(base_url: str, api_key: str, model: str, item: str) -> str:
    """The agent itself, which knows nothing of tokens or of training."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as openai:
        llm = agents.OpenAIResponsesModel(model, openai)
        agent = agents.Agent(name="Clerk", model=llm, tools=[count_stock])
        with suppress(agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            result = await agents.Runner.run(agent, f"How many {item} are in stock?", max_turns=3)
            return str(result.final_output)
    return ""


async def play(client: AsyncClient, model: str, item: str) -> Episode:
    sampling = {"temperature": 1, "top_p": 1, "max_tokens": 40}
    async with client.session(sampling=sampling) as session:
        answer = await run_agent(session.base_url, session.api_key, model, item)
        return (str(STOCK[item]) in answer) - len(answer) / 100, await session.experiences()


def accumulate_gradient(policy: Any, episodes: list[Episode]) -> dict[str, float]:
    gap, rewards = 0.0, torch.tensor([reward for reward, _ in episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    for (_, trajectories), advantage in zip(episodes, advantages, strict=True):
        for each in map(Experience.to_torch, trajectories):
            targets = each.tokens[each.prompt_length :]
            logits = policy(each.tokens[None, :-1], logits_to_keep=len(targets)).logits[0]
            own = logits.log_softmax(-1).gather(-1, targets[:, None])[each.action_mask, 0]
            gap = max(gap, (own - each.logprobs[each.action_mask]).abs().max().item())
            (-advantage * own.mean() / len(episodes)).backward()
    return {"reward": rewards.mean().item(), "largest_logprob_difference": gap}


async def main(options: argparse.Namespace) -> None:
    agents.set_tracing_disabled(True)
    base = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
    policy = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-4)
    async with AsyncClient(options.url, options.source) as client:
        for step in range(options.steps + 1):
            policy.save_pretrained(folder := options.folder.absolute() / f"step-{step}")
            adapter = {"lora_name": "clerk", "lora_path": str(folder), "load_inplace": True}
            load = f"{options.url}/v1/load_lora_adapter"
            httpx.post(load, json=adapter, timeout=None).raise_for_status()
            item = random.choice(list(STOCK))
            group = [play(client, "clerk", item) for _ in range(options.group)]
            figures = accumulate_gradient(policy, await asyncio.gather(*group))
            print(json.dumps({"step": step, **figures}), flush=True)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8001", help="the trainer's port")
    parser.add_argument("--source", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--group", type=int, default=8)
    asyncio.run(main(parser.parse_args()))
