"""How inputs are gathered into calls to vLLM. A real one is in tests/api/test_embeddings.py."""

import asyncio

import msgspec
import pytest

from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import trace_headers
from tokenport_adapters.remote.vllm.embedding_batches import EmbeddingBatcher

pytestmark = pytest.mark.quick


class EchoingServer:
    """It answers last input first, with each one's first id as its vector."""

    def __init__(self, lost=0):
        self.calls, self.open, self.lost = [], 0, lost
        self.called, self.may_answer = asyncio.Event(), asyncio.Event()
        self.may_answer.set()

    async def call(self, path, kind, body):
        self.calls.append([ids[0] for ids in body["input"]])
        self.called.set()
        self.open += 1
        try:
            await self.may_answer.wait()
        finally:
            self.open -= 1
        data = [{"index": at, "embedding": vector(ids[0])} for at, ids in enumerate(body["input"])]
        return msgspec.convert({"data": data[self.lost :][::-1]}, kind)


def vector(number):
    return number.to_bytes(4, "little")


def start(server, count, length=1, request=lambda number: "a"):
    batcher = EmbeddingBatcher(server)

    async def embed(number):
        trace_headers.set((("x-request-id", request(number)),))
        return await batcher.embed("model", [number] * length)

    return [asyncio.create_task(embed(number)) for number in range(count)]


@pytest.mark.parametrize(
    ("count", "length", "sizes"), [(130, 1, [64, 64, 2]), (5, 8000, [2, 2, 1])]
)
async def test_calls_are_bounded_and_each_input_gets_its_own_vector(count, length, sizes):
    server = EchoingServer()
    assert await asyncio.gather(*start(server, count, length)) == list(map(vector, range(count)))
    assert list(map(len, server.calls)) == sizes


async def test_two_requests_share_no_call():
    server = EchoingServer()
    await asyncio.gather(*start(server, 4, request=lambda number: "ab"[number % 2]))
    assert server.calls == [[0, 2], [1, 3]]


async def test_a_reply_that_lacks_an_input_fails_them_all():
    results = await asyncio.gather(*start(EchoingServer(lost=1), 3), return_exceptions=True)
    assert list(map(type, results)) == [EngineError] * 3


async def test_a_call_is_aborted_only_when_its_last_input_is():
    server = EchoingServer()
    server.may_answer.clear()
    tasks = start(server, 2)
    await server.called.wait()
    for task, still_open in zip(tasks, (1, 0), strict=True):
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0)
        assert server.open == still_open
