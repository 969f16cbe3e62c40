"""The asyncio client."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx

from tokenport.client.base_client import HTTP_SETTINGS, BaseClient
from tokenport.client.experience import Experience, Json
from tokenport.client.gateway_calls import (
    Call,
    ClientRequest,
    GatewayError,
    Prompts,
    Source,
    read_reply,
    retry_delay,
)
from tokenport.client.recorded_session import AsyncSession
from tokenport.client.rolling_scores import OnProgress, Perplexity, RollingScorer

if TYPE_CHECKING:
    from openai import AsyncOpenAI

T = TypeVar("T")


class AsyncClient(BaseClient):
    """A gateway client for asyncio. Its methods are those of `Client`, awaited."""

    _loop: asyncio.AbstractEventLoop | None = None

    async def generate(self, prompts: Prompts, **sampling: Any) -> list[Experience]:
        return self._record(await self._run(self._calls.generate(prompts, sampling)))

    async def chat(self, messages: Sequence[Any], **sampling: Any) -> list[Experience]:
        return self._record(await self._run(self._calls.chat(messages, sampling)))

    async def logprobs(
        self, tokens: Any, temperature: float = 1.0, top_logprobs: int | None = None, **outputs: Any
    ) -> Any:
        return await self._run(self._calls.logprobs(tokens, temperature, top_logprobs, outputs))

    async def perplexity(
        self,
        text: str | Sequence[str],
        *,
        window: int | None = None,
        stride: int | None = None,
        batch_size: int = 8,
        add_special_tokens: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Perplexity:
        settings = window, stride, batch_size, add_special_tokens, on_progress
        return await self._run(RollingScorer(self._calls, *settings).perplexity(text))

    async def convert_messages_to_experience(
        self,
        messages: Sequence[Any],
        tools: Sequence[Json] | None = None,
        temperature: float = 1.0,
        top_logprobs: int = 0,
    ) -> Experience:
        return await self._run(self._calls.score(messages, tools, temperature, top_logprobs))

    @property
    def model_version(self) -> Awaitable[int | str]:
        """The version of the weights in service. Write `await client.model_version`."""
        return self._run(self._calls.model_version())

    async def update_weights(
        self,
        source: Source | None = None,
        version: int | str | None = None,
        sources: Mapping[str, Source] | None = None,
    ) -> Json:
        return await self._run(self._calls.update_weights(source, version, sources))

    def session(
        self,
        *,
        id: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        metadata: Json | None = None,
        ttl: float | None = None,
    ) -> AsyncSession:
        arguments = self._session_arguments(id=id, sampling=sampling, metadata=metadata, ttl=ttl)
        return AsyncSession(self._run, *arguments)

    def get_openai_client(self) -> "AsyncOpenAI":
        return self._openai

    async def close(self) -> None:
        self._reset_on_new_loop()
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
        from tokenport.client.openai_hooks import async_openai_class

        return async_openai_class(self.model, self._recorder())(**self._openai_settings())

    def _reset_on_new_loop(self) -> None:
        """Drop the HTTP client if the event loop has changed.

        Connections belong to one loop, and a trainer may start a new one at every step.
        """
        if self._loop not in (None, loop := asyncio.get_running_loop()):
            vars(self).pop("_http", None)
        self._loop = loop

    async def _run(self, call: Call[T]) -> T:
        self._reset_on_new_loop()
        try:
            request = next(call)
            while True:
                try:
                    reply = await self._send(request)
                except GatewayError as error:
                    request = call.throw(error)
                else:
                    request = call.send(reply)
        except StopIteration as end:
            result: T = end.value
            return result

    async def _send(self, request: ClientRequest) -> Json:
        for attempt in count():
            response = await self._http.request(**self._arguments(request))
            if (delay := retry_delay(response, attempt)) is None:
                break
            await asyncio.sleep(delay)
        return read_reply(response)
