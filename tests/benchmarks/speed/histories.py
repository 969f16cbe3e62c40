"""What a long chat's next turn costs the gateway, beside its first sending."""

import asyncio
import json

import psutil

from tests.benchmarks import peers
from tests.benchmarks.load import session_at, unseen_words
from tests.benchmarks.report import in_turns
from tests.support.engines.servers import stand_in

CHATS, TOKENS_A_MESSAGE, TOKENS = 10, 250, 50_000


def exchange():
    contents = (unseen_words(TOKENS_A_MESSAGE) for _ in range(2))
    return [{"role": x, "content": y} for x, y in zip(("assistant", "user"), contents, strict=True)]


def cost(gateway, chats):
    """Send each chat, and return the gateway's CPU time for one, in milliseconds."""

    async def send():
        async with session_at(gateway.url) as http:
            for messages in chats:
                body = json.dumps({"messages": messages, "max_tokens": 1})
                async with http.post("/v1/chat/completions", data=body) as response:
                    assert response.status == 200, await response.text()

    process = psutil.Process(gateway.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(send())
    return 1000 * (sum(process.cpu_times()[:2]) - before) / len(chats)


def compare(gateway, tokens):
    chats = []

    def first():
        exchanges = range(tokens // TOKENS_A_MESSAGE // 2)
        chats[:] = [[each for _ in exchanges for each in exchange()][1:] for _ in range(CHATS)]
        return cost(gateway, chats)

    def following():
        return cost(gateway, [each + exchange() for each in chats])

    return in_turns({"first": first, "next": following}, 5)


def run(report):
    report.heading(f"CPU time for a chat in messages of {TOKENS_A_MESSAGE} tokens")
    with stand_in(seconds_per_step=0, context_length=131_072) as url, peers.tokenport(url) as each:
        costs = compare(each, TOKENS)
    report.figure(f"{TOKENS:,} tokens, first sending", costs["first"], "ms")
    report.at_most("the next turn, as a share of that", costs["next"] / costs["first"], 0.2)
