"""What recording costs: the memory of many long sessions, and the time of a turn."""

import asyncio
import json
from functools import partial

import psutil

from tests.benchmarks import peers
from tests.benchmarks.load import session_at, words
from tests.benchmarks.report import in_turns
from tests.support.engines.servers import stand_in, valkey
from tests.support.gateway import free_port

SESSIONS, TURNS, TOKENS_A_TURN = 1000, 30, 1000


async def episode(http, seed, is_recorded, size):
    """Run one agent, which sends only text. Return the length of its conversation."""
    base, messages = "", []
    if is_recorded:
        async with http.post("/sessions") as response:
            base = f"/sessions/{(await response.json())['id']}"
    for turn in range(TURNS):
        messages.append({"role": "user", "content": words(size - size // 5, f"{seed}:{turn}")})
        body = {"messages": messages, "max_tokens": size // 5, "logprobs": not is_recorded}
        async with http.post(f"{base}/v1/chat/completions", data=json.dumps(body)) as response:
            assert response.status == 200, await response.text()
            reply = await response.json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    if is_recorded and seed == 0:
        async with http.get(f"{base}/trajectories") as response:
            assert len((await response.json())["data"]) == 1
    return reply["usage"]["total_tokens"]


async def episodes(url, count, is_recorded, size, at_once=8):
    permits = asyncio.Semaphore(at_once)

    async def one(seed):
        async with permits:
            return await episode(http, seed, is_recorded, size)

    async with session_at(url) as http:
        return await asyncio.gather(*map(one, range(count)))


def turn_cost(gateway, is_recorded, size):
    """The gateway's CPU time for a turn, in milliseconds."""
    process, count = psutil.Process(gateway.pid), 8 * TOKENS_A_TURN // size
    before = sum(process.cpu_times()[:2])
    asyncio.run(episodes(gateway.url, count, is_recorded, size))
    return 1000 * (sum(process.cpu_times()[:2]) - before) / (count * TURNS)


def run(report):
    with stand_in(seconds_per_step=0, context_length=32_768) as url, valkey(port := free_port()):
        in_valkey = {"shared_limits": {"url": f"redis://127.0.0.1:{port}"}}
        for where, settings in (("this process", {}), ("Valkey", in_valkey)):
            report.heading(f"A recorded turn beside a plain one with logprobs, kept in {where}")
            with peers.tokenport(url, **settings) as gateway:
                for size in (100, TOKENS_A_TURN):
                    kinds = {
                        each: partial(turn_cost, gateway, each, size) for each in (False, True)
                    }
                    costs = in_turns(kinds, 3)
                    report.figure(f"plain, {size} tokens a turn", costs[False], "ms")
                    report.at_most(
                        f"recorded, {size} tokens a turn, in {where}",
                        costs[True] / costs[False],
                        1.3,
                    )
        report.heading(f"{SESSIONS} sessions of {TURNS} turns")
        with peers.tokenport(url) as gateway:
            lengths = asyncio.run(episodes(gateway.url, SESSIONS, True, TOKENS_A_TURN))
            report.at_least("tokens in the shortest", min(lengths), 30_000, "")
            memory = psutil.Process(gateway.pid).memory_info().rss / 1e6
            report.at_most("the gateway's memory", memory, 1000, "MB")
