"""Light clients, since they share the machine with what they measure."""

import itertools
import json
import random
from contextlib import asynccontextmanager
from time import perf_counter

import aiohttp

from tests.benchmarks.peers import KEY

_WORDS = (
    *("river", "hill", "stone", "cloud", "field", "ship", "market", "winter", "bridge", "garden"),
    *("old", "green", "quiet", "wide", "small", "runs", "falls", "holds", "turns", "grows"),
    *("the", "a", "of", "and", "under", "near", "with", "from", "every", "some"),
)
# Seed 0 is left for the benchmarks' fixed texts.
_seeds = itertools.count(1)


def words(count, seed):
    """A text in which each word is one of SmolLM2's tokens."""
    return "".join(f" {word}" for word in random.Random(seed).choices(_WORDS, k=count))


def unseen_words(count):
    """Another such text at each call, so that no cache has it."""
    return words(count, next(_seeds))


@asynccontextmanager
async def session_at(url):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(
        url, connector=connector, headers=headers, timeout=timeout
    ) as session:
        yield session


async def arrivals(session, path, body, times=None):
    """When each part of a reply came. The reply is dropped unread, but must end well."""
    times, tail = [] if times is None else times, b""
    async with session.post(path, data=json.dumps(body)) as response:
        assert response.status == 200, await response.text()
        async for part in response.content.iter_any():
            times.append(perf_counter())
            tail = (tail + part[-16:])[-16:]
    assert not body.get("stream") or tail.endswith(b"[DONE]\n\n"), tail
    return times
