"""The memory of one gateway process that holds 10,000 streams at once."""

import asyncio
import json
from pathlib import Path

from tests.benchmarks import peers
from tests.benchmarks.load import session_at
from tests.support.engines.servers import stand_in
from tests.support.http import CHAT, user
from tokenport.cli.launch import allow_many_connections

STREAMS, OPENED_AT_ONCE, TOKENS, STEP = 10_000, 500, 45, 1.0


async def hold(gateway):
    """Return the most streams that were open at once, and how many were complete."""
    open_now, opening = [0], asyncio.Semaphore(OPENED_AT_ONCE)

    async def stream(number):
        body = {"messages": user(f"Tell me of river {number}."), "max_tokens": TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with opening:
            response = await session.post(CHAT, data=json.dumps(body))
        async with response:
            assert response.status == 200, await response.text()
            await response.content.readline()
            open_now.append(open_now[-1] + 1)
            *_, usage, done, _ = (await response.read()).split(b"\n\n")
            open_now.append(open_now[-1] - 1)
        return done == b"data: [DONE]" and f'"completion_tokens":{TOKENS},'.encode() in usage

    async with session_at(gateway.url) as session:
        complete = sum(await asyncio.gather(*map(stream, range(STREAMS))))
    return max(open_now), complete


def peak_megabytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(each.split()[1]) for each in lines if each.startswith("VmHWM")) / 1024


def run(report):
    allow_many_connections()
    report.heading(f"{STREAMS:,} streams of a token a second, in one process")
    with stand_in(seconds_per_step=STEP) as url, peers.tokenport(url) as gateway:
        most_open, complete = asyncio.run(hold(gateway))
        report.at_least("streams open at once", most_open, STREAMS, "")
        report.at_least("streams complete", complete, STREAMS, "")
        report.at_most("peak memory with those streams", peak_megabytes(gateway.pid), 600, "MB")
