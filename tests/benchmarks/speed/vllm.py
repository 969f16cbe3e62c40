"""Streams from a real vLLM through the gateway, against the same server called directly."""

import asyncio
from functools import partial
from time import perf_counter

from tests.benchmarks import peers
from tests.benchmarks.load import arrivals, session_at, unseen_words
from tests.benchmarks.report import in_turns
from tests.support.engines.servers import vllm_server
from tests.support.http import COMPLETIONS
from tests.support.parts import SMOL

# One round can differ from the next by a tenth, which is more than the gateway costs.
STREAMS, PROMPT_TOKENS, TOKENS, ROUNDS = 16, 32, 48, 21


async def _tokens_a_second(url):
    body = {"model": "smol", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    bodies = [
        {**body, "stream": True, "prompt": unseen_words(PROMPT_TOKENS)} for _ in range(STREAMS)
    ]
    async with session_at(url) as session:
        began = perf_counter()
        await asyncio.gather(*(arrivals(session, COMPLETIONS, each) for each in bodies))
        return STREAMS * TOKENS / (perf_counter() - began)


def speed(url):
    return asyncio.run(_tokens_a_second(url))


def run(report):
    report.heading(f"vLLM, {STREAMS} streams")
    with (
        vllm_server(SMOL, "--max-model-len=1024", "--served-model-name=smol") as url,
        peers.tokenport(url) as gateway,
    ):
        speed(url)
        ways = {"called directly": partial(speed, url), "Tokenport": partial(speed, gateway.url)}
        speeds = in_turns(ways, ROUNDS)
    for name, value in speeds.items():
        report.figure(name, value, "tokens/s")
    report.at_least(
        "Tokenport, by vLLM alone", speeds["Tokenport"] / speeds["called directly"], 0.97
    )
