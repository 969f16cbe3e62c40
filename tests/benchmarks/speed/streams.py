"""The memory of one gateway process that holds 10,000 streams at once."""

import asyncio
import json
import resource
from pathlib import Path

from tests.benchmarks import peers
from tests.benchmarks.load import session_at
from tests.support.engines.servers import stand_in
from tests.support.http import CHAT, user
from tokenport.cli.file_limit import allow_many_connections

STREAMS, OPENED_AT_ONCE, TOKENS, STEP = 10_000, 500, 12, 4.0
OTHER_FILES = 60


async def hold(gateway, count):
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
        complete = sum(await asyncio.gather(*map(stream, range(count))))
    return max(open_now), complete


def megabytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(each.split()[1]) for each in lines if each.startswith(field)) / 1024


def run(report):
    allow_many_connections()
    # A stream takes two of the gateway's files.
    count = min(STREAMS, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OTHER_FILES) // 2)
    report.heading(f"{count:,} streams of a token every {STEP:g} s, in one process")
    with stand_in(seconds_per_step=STEP) as url, peers.tokenport(url) as gateway:
        before = megabytes(gateway.pid, "VmRSS")
        most_open, complete = asyncio.run(hold(gateway, count))
        peak = megabytes(gateway.pid, "VmHWM")
    report.at_least("streams open at once", most_open, count, "")
    report.at_least("streams complete", complete, count, "")
    report.figure("a stream's memory", each := 1024 * (peak - before) / count, "KiB")
    if count < STREAMS:
        report.figure("peak memory", peak, "MiB", "the limit on open files allows no more streams")
    report.at_most(f"memory for {STREAMS:,} streams", before + STREAMS * each / 1024, 600, "MiB")
