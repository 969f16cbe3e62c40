"""Whether the gateway's memory and open files stay flat. Exits 1 if they do not.

python -m tests.benchmarks.soak [REQUESTS]
"""

import asyncio
import sys

import psutil

from tests.support.engines.chain import ChainEngine, many_connections
from tests.support.gateway import attached
from tests.support.http import COMPLETIONS

CLIENTS, ROUNDS = 32, 10
MOST_GROWTH = 1.05


async def request(session, url, number):
    """A new prompt each time. Some stream, some are refused, and some clients leave early."""
    prompt = [100 + number % 40_000, 100 + number // 40_000] * 48
    body = {"prompt": prompt, "max_tokens": 4, "stream": number % 2 == 0}
    refused, leaves = number % 20 == 1, number % 20 == 2
    if refused:
        body["model"] = f"made-up-{number}"
    if leaves:
        body["max_tokens"] = 200
    async with session.post(url, json=body, headers={"authorization": "Bearer sk"}) as response:
        assert response.status == (404 if refused else 200), await response.text()
        await (response.content.readline() if leaves else response.read())


async def soak(gateway, total):
    process, numbers, rows = psutil.Process(gateway.process.pid), iter(range(total)), []

    async def client(count):
        for _ in range(count):
            await request(session, gateway.url + COMPLETIONS, next(numbers))

    async with many_connections() as session:
        for _ in range(ROUNDS):
            share, extra = divmod(total // ROUNDS, CLIENTS)
            await asyncio.gather(*(client(share + (at < extra)) for at in range(CLIENTS)))
            await asyncio.sleep(1)
            rows.append((process.memory_info().rss / 2**20, process.num_fds()))
            done = len(rows) * total // ROUNDS
            print(f"{done:>8,} requests {rows[-1][0]:7.1f} MiB {rows[-1][1]:5} files", flush=True)
    return rows


def main():
    total = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    limits = {"requests_per_minute": 10**9, "tokens_per_minute": 10**9, "max_concurrency": 1000}
    keys = [{"name": "soak", "key": "sk", **limits}]
    with ChainEngine(0.001) as first, ChainEngine(0.001) as second:
        replicas = [first.replica("a", max_concurrency=8), second.replica("b", max_concurrency=8)]
        with attached(*replicas, api_keys=keys) as gateway:
            rows = asyncio.run(soak(gateway, total))
    # From the end of the second round, by when the prefix index is full.
    memory, files = (last / early for early, last in zip(rows[1], rows[-1], strict=True))
    print(f"last round against the second: memory {memory:.3f}, files {files:.3f}")
    # Idle connections come and go, so the files get more room than the memory.
    sys.exit(memory > MOST_GROWTH or rows[-1][1] > rows[1][1] + CLIENTS)


if __name__ == "__main__":
    main()
