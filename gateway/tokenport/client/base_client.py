"""The base class of `Client` and `AsyncClient`."""

from typing import Any

import httpx

from tokenport.client.experience import Experience
from tokenport.client.gateway_calls import ClientRequest, GatewayCalls
from tokenport.client.recording import ChatRecorder
from tokenport.client.sampled_turns import SampledTurns

# There is no read timeout, because the gateway has its own deadlines for engines.
HTTP_SETTINGS: dict[str, Any] = {
    "timeout": httpx.Timeout(None, connect=10),
    "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),
}


class BaseClient:
    """Holds a client's settings and its history of experiences."""

    def __init__(
        self,
        url: str,
        model: str,
        api_key: str | None = None,
        enable_history: bool = False,
        *,
        admin_key: str | None = None,
    ) -> None:
        """Store the settings. `update_weights` sends `admin_key`, or else `api_key`."""
        self.url, self.model = url.rstrip("/").removesuffix("/v1"), model
        self._turns = SampledTurns() if enable_history else None
        self._api_key, self._calls = api_key, GatewayCalls(model, api_key, admin_key, self._turns)
        self._history: list[Experience] | None = [] if enable_history else None

    def extract_experience_from_history(self, clear_history: bool = True) -> list[Experience]:
        """Return the recorded experiences, in the order in which they finished.

        They come from `generate`, `chat`, and chats through `get_openai_client()`.
        """
        if self._history is None:
            raise ValueError("There is no history. Make the client with enable_history=True.")
        experiences = self._history[:]
        if clear_history:
            # Delete only those that were copied, since another thread may just have added one.
            del self._history[: len(experiences)]
        return experiences

    def _record(self, experiences: list[Experience]) -> list[Experience]:
        if self._history is not None:
            self._history += experiences
        return experiences

    def _arguments(self, request: ClientRequest) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {request.key}"} if request.key else {}
        url = self.url + request.path
        return {"method": request.method, "url": url, "json": request.body, "headers": headers}

    def _recorder(self) -> ChatRecorder | None:
        if self._history is None or self._turns is None:
            return None
        return ChatRecorder(self._history, self._turns)

    def _session_arguments(self, **settings: Any) -> tuple[Any, ...]:
        settings["sampling"] = dict(settings["sampling"] or {})
        return self.url, self._openai_settings()["api_key"], self._calls, settings

    def _openai_settings(self) -> dict[str, Any]:
        # Always pass a key, or the SDK would send the one for OpenAI itself from the environment.
        return {"base_url": f"{self.url}/v1", "api_key": self._api_key or "unused"}
