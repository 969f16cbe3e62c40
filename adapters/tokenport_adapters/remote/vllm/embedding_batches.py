"""Gathers the inputs of one request into few calls to vLLM's embeddings route."""

import asyncio
from dataclasses import dataclass, field

from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import trace_headers
from tokenport_adapters.remote.http import HttpClient
from tokenport_adapters.remote.vllm import wire

# A call answers only once all its inputs are done, and each input has its own deadline.
_MOST_INPUTS, _MOST_TOKENS = 64, 16_384


@dataclass(eq=False, slots=True)
class _EmbeddingBatch:
    call: asyncio.Task[list[bytes]] = field(init=False)
    inputs: list[list[int]] = field(default_factory=list)
    tokens: int = 0
    waiters: int = 0


class EmbeddingBatcher:
    """Inputs that arrive together share a call, and none waits for a timer.

    Only inputs with the same request id do, so a request keeps its trace and fails no other.
    """

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self._open: dict[object, _EmbeddingBatch] = {}

    async def embed(self, model: str, ids: list[int]) -> bytes:
        """Return one input's vector. A call is aborted once nobody waits for it."""
        key = model, trace_headers.get()
        batch = self._open.get(key)
        if not batch or len(batch.inputs) == _MOST_INPUTS or batch.tokens + len(ids) > _MOST_TOKENS:
            batch = self._open[key] = _EmbeddingBatch()
            batch.call = asyncio.create_task(self._send(model, key, batch))
        index = len(batch.inputs)
        batch.inputs.append(ids)
        batch.tokens += len(ids)
        batch.waiters += 1
        try:
            return (await asyncio.shield(batch.call))[index]
        finally:
            batch.waiters -= 1
            if not batch.waiters:
                self._close(key, batch)
                batch.call.cancel()

    async def _send(self, model: str, key: object, batch: _EmbeddingBatch) -> list[bytes]:
        # The gateway starts a few of a request's inputs in each turn of the event loop.
        count = 0
        while count < len(batch.inputs):
            count = len(batch.inputs)
            await asyncio.sleep(0)
        self._close(key, batch)
        body = {"model": model, "input": batch.inputs, "encoding_format": "base64"}
        reply = await self._http.call(
            "/v1/embeddings", wire.VllmEmbeddings, body | {"use_activation": False}
        )
        results = sorted(reply.data, key=lambda each: each.index)
        is_whole = [each.index for each in results] == list(range(count))
        if not is_whole or any(len(each.embedding) % 4 for each in results):
            raise EngineError("it did not send one embedding for each input")
        return [each.embedding for each in results]

    def _close(self, key: object, batch: _EmbeddingBatch) -> None:
        if self._open.get(key) is batch:
            del self._open[key]
