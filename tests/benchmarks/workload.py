"""Prompts that no cache has seen, and a client that leaves the cores to the engine."""

import asyncio
import json
import random
import re
from time import perf_counter

import aiohttp
from tokenizers import Tokenizer

from tests.support.parts import SMOL, hub_model

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
STORY = (
    " were the words on the note that the old keeper of the lighthouse found under his door one"
    " cold morning, and so he put on his coat, walked down to the harbour and asked the first"
)


class Prompts:
    """Each begins with a word of its own, so no two share even one token of prefix."""

    def __init__(self, length):
        self._length = length
        self._tokenizer = Tokenizer.from_file(str(hub_model(SMOL) / "tokenizer.json"))
        pieces = sorted(self._tokenizer.get_vocab())
        self._words = [f" {each[1:]}" for each in pieces if re.fullmatch("Ġ[a-z]{4,}", each)]
        random.Random(0).shuffle(self._words)

    def ids(self, count):
        texts = [f"{self._words.pop()} and{self._words.pop()}{STORY}" for _ in range(count)]
        prompts = [self._tokenizer.encode(text).ids[: self._length] for text in texts]
        assert {len(ids) for ids in prompts} == {self._length}
        return prompts

    def texts(self, count):
        return self._tokenizer.decode_batch(self.ids(count))


def tokens_per_second(url, bodies, at_once):
    """Sends them to /v1/completions, so many at a time. Each must get all its `max_tokens`."""
    seconds, replies = asyncio.run(_send(f"{url}/v1/completions", bodies, at_once))
    counts = [_count(body, reply) for body, reply in zip(bodies, replies, strict=True)]
    assert counts == [body["max_tokens"] for body in bodies], counts
    return sum(counts) / seconds


async def _send(url, bodies, at_once):
    seats = asyncio.Semaphore(at_once)

    async def post(body):
        async with seats, session.post(url, json=body) as response:
            reply = await response.read()
            assert response.status == 200, reply
            return reply

    async with aiohttp.ClientSession() as session:
        started = perf_counter()
        replies = await asyncio.gather(*map(post, bodies))
        return perf_counter() - started, replies


def _count(body, reply):
    if body.get("stream"):
        reply = reply.split(b"\n\n")[-3].removeprefix(b"data: ")
    return json.loads(reply)["usage"]["completion_tokens"]
