"""One episode of an agent that knows nothing of token ids, recorded by the gateway."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

from tokenport.client.experience import Experience, Json
from tokenport.client.gateway_calls import Call, GatewayCalls, GatewayError


class _BaseSession:
    id: str
    base_url: str
    """The base URL for an OpenAI or Anthropic client, once the block has begun."""

    def __init__(self, url: str, api_key: str, calls: GatewayCalls, settings: Json) -> None:
        self.api_key = api_key
        """The key that the agent must send, since a session belongs to its key."""
        self._url, self._calls, self._settings = url, calls, settings
        self._result: list[Experience] | GatewayError | None = None

    def _begin(self) -> Call[None]:
        self.id, self._result = (yield from self._calls.create_session(self._settings)), None
        self.base_url = f"{self._url}/sessions/{self.id}/v1"

    def _experiences(self) -> Call[list[Experience]]:
        if isinstance(self._result, GatewayError):
            raise self._result
        if self._result is not None:
            return list(self._result)
        return (yield from self._calls.trajectories(self.id))

    def _end(self) -> Call[None]:
        try:
            self._result = yield from self._experiences()
            yield from self._calls.delete_session(self.id)
        except GatewayError as error:
            # The session then ends by its ttl, and the block's own error is not hidden.
            self._result = error if self._result is None else self._result


class Session(_BaseSession):
    """A session that lasts for a `with` block. `Client.session` makes one."""

    def __init__(self, run: Callable[[Call[Any]], Any], *settings: Any) -> None:
        super().__init__(*settings)
        self._run = run

    def experiences(self) -> list[Experience]:
        """Return an experience for each trajectory so far. It works after the block too."""
        return list(self._run(self._experiences()))

    def __enter__(self) -> Self:
        self._run(self._begin())
        return self

    def __exit__(self, *_: object) -> None:
        self._run(self._end())


class AsyncSession(_BaseSession):
    """A `Session` for `async with`, whose `experiences` is awaited."""

    def __init__(self, run: Callable[[Call[Any]], Awaitable[Any]], *settings: Any) -> None:
        super().__init__(*settings)
        self._run = run

    async def experiences(self) -> list[Experience]:
        return list(await self._run(self._experiences()))

    async def __aenter__(self) -> Self:
        await self._run(self._begin())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._run(self._end())
