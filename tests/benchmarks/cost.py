"""What a gateway costs, in its own CPU time, under three loads. Prints one line of JSON.

    cost.py BASE_URL PID [dialects | requests]

With `dialects`, it gives only what a streamed token costs in each dialect, round by round.
With `requests`, it gives only what a request costs.

The gateway (process PID and its children) serves the model "smol" from standin.py. CPU time is
steadier than wall time on a small shared machine; compare figures only within one run.
Sends OPENAI_API_KEY if it is set. Needs aiohttp and psutil.
"""

import asyncio
import itertools
import json
import os
import sys
import time

import aiohttp
import psutil

URL = sys.argv[1] + "/v1/chat/completions"
ROOT = psutil.Process(int(sys.argv[2]))
SERIAL = itertools.count()


def family():
    return [ROOT, *ROOT.children(recursive=True)]


def cpu_seconds():
    """By Linux's clock for each process, since /proc counts only in hundredths of a second."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in family())


def body(**fields):
    question = (
        f"Question {next(SERIAL)}: how do rivers build deltas? " + "Answer in plain words. " * 16
    )
    return {"model": "smol", "messages": [{"role": "user", "content": question}], **fields}


async def plain(session):
    async with session.post(URL, json=body(max_tokens=16)) as response:
        reply = await response.json()
    assert reply["choices"][0]["message"]["content"].strip().startswith("Rivers"), reply
    return 1


async def streamed(session, **fields):
    async with session.post(URL, json=body(max_tokens=200, stream=True, **fields)) as response:
        raw = await response.read()
    frames = [json.loads(line[5:]) for line in raw.splitlines() if line.startswith(b"data: {")]
    choices = [choice for frame in frames for choice in frame["choices"]]
    assert "".join(c["delta"].get("content") or "" for c in choices).count("Rivers") >= 9, raw[:300]
    assert len(choices) > 50, "tokens were held back rather than streamed"
    if fields:
        assert sum(len((c.get("logprobs") or {}).get("content") or []) for c in choices) == 200
    return 200


async def typed_stream(session, path, key):
    fields = body(max_tokens=200, stream=True)
    fields[key] = fields.pop("messages")
    async with session.post(sys.argv[1] + path, json=fields) as response:
        raw = await response.read()
    frames = [json.loads(line[5:]) for line in raw.splitlines() if line.startswith(b"data: {")]
    assert frames[-1]["type"] in ("response.incomplete", "message_stop"), raw[-300:]
    assert b'"output_tokens":200' in raw and len(frames) > 50, raw[-300:]
    return 200


async def by_dialect(session):
    calls = {
        "chat": lambda: streamed(session),
        "Responses": lambda: typed_stream(session, "/v1/responses", "input"),
        "Messages": lambda: typed_stream(session, "/v1/messages", "messages"),
    }
    rounds = [
        {name: await micros_each(call, 64, 1) for name, call in calls.items()} for _ in range(6)
    ]
    # The first round warms up.
    return {name: [each[name] for each in rounds[1:]] for name in calls}


async def micros_each(call, clients, rounds):
    async def client():
        return sum([await call() for _ in range(rounds)])

    before = cpu_seconds()
    units = sum(await asyncio.gather(*[client() for _ in range(clients)]))
    return round((cpu_seconds() - before) / units * 1e6, 1)


async def main():
    headers = {"authorization": "Bearer " + os.environ.get("OPENAI_API_KEY", "none")}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers
    ) as session:
        if sys.argv[3:] == ["dialects"]:
            print(json.dumps(await by_dialect(session)))
            return
        await micros_each(lambda: plain(session), 8, 10)
        if sys.argv[3:] == ["requests"]:
            print(json.dumps({"us_per_request": await micros_each(lambda: plain(session), 32, 50)}))
            return
        await streamed(session)
        waits = []
        for _ in range(200):
            start = time.perf_counter()
            await plain(session)
            waits.append(time.perf_counter() - start)
        print(
            json.dumps(
                {
                    "median_ms": round(sorted(waits)[100] * 1e3, 2),
                    "us_per_request": await micros_each(lambda: plain(session), 32, 50),
                    "us_per_token": await micros_each(lambda: streamed(session), 64, 1),
                    "us_per_token_top5": await micros_each(
                        lambda: streamed(session, logprobs=True, top_logprobs=5), 64, 1
                    ),
                    "rss_mb": round(sum(p.memory_info().rss for p in family()) / 2**20),
                }
            )
        )


asyncio.run(main())
