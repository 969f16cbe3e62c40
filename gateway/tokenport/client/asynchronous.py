"""The client for asyncio. Its methods are those of `Client`, awaited."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx
import numpy as np
from numpy.typing import NDArray

from tokenport.client.base import HTTP_SETTINGS, BaseClient
from tokenport.client.calls import Call, Prompts, Request, Source, pause_before_retry, read
from tokenport.client.experience import Experience, Json

if TYPE_CHECKING:
    from openai import AsyncOpenAI

T = TypeVar("T")


class AsyncClient(BaseClient):
    _loop: asyncio.AbstractEventLoop | None = None

    async def generate(self, prompts: Prompts, **sampling: Any) -> list[Experience]:
        return self._recorded(await self._run(self._calls.generate(prompts, sampling)))

    async def chat(self, messages: Sequence[Any], **sampling: Any) -> list[Experience]:
        return self._recorded(await self._run(self._calls.chat(messages, sampling)))

    async def logprobs(self, tokens: Any, temperature: float = 1.0) -> NDArray[np.float32]:
        return await self._run(self._calls.logprobs(tokens, temperature))

    async def convert_messages_to_experience(
        self, messages: Sequence[Any], tools: Sequence[Json] | None = None, temperature: float = 1.0
    ) -> Experience:
        return await self._run(self._calls.score(messages, tools, temperature))

    @property
    def model_version(self) -> Awaitable[int | str]:
        """Write `await client.model_version`."""
        return self._run(self._calls.model_version())

    async def update_weights(
        self,
        source: Source | None = None,
        version: int | str | None = None,
        sources: Mapping[str, Source] | None = None,
    ) -> Json:
        return await self._run(self._calls.update_weights(source, version, sources))

    def get_openai_client(self) -> "AsyncOpenAI":
        return self._openai

    async def close(self) -> None:
        self._follow_loop()
        if http := vars(self).pop("_http", None):
            await http.aclose()
        if openai := vars(self).pop("_openai", None):
            await openai.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(**HTTP_SETTINGS)

    @cached_property
    def _openai(self) -> "AsyncOpenAI":
        from tokenport.client.recording import asyncio_class

        return asyncio_class(self.model, self._history)(**self._openai_settings())

    def _follow_loop(self) -> None:
        """Connections belong to one event loop, and a trainer may start another at every step."""
        if self._loop not in (None, loop := asyncio.get_running_loop()):
            vars(self).pop("_http", None)
        self._loop = loop

    async def _run(self, call: Call[T]) -> T:
        self._follow_loop()
        try:
            request = next(call)
            while True:
                request = call.send(await self._send(request))
        except StopIteration as end:
            result: T = end.value
            return result

    async def _send(self, request: Request) -> Json:
        for attempt in count():
            response = await self._http.request(**self._arguments(request))
            if (pause := pause_before_retry(response, attempt)) is None:
                break
            await asyncio.sleep(pause)
        return read(response)
