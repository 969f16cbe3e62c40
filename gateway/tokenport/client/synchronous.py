"""The blocking client."""

import time
from collections.abc import Mapping, Sequence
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
from tokenport.client.recorded_session import Session
from tokenport.client.rolling_scores import OnProgress, Perplexity, RollingScorer

if TYPE_CHECKING:
    from openai import OpenAI

T = TypeVar("T")


class Client(BaseClient):
    """A blocking gateway client that returns experiences for training. Threads may share one."""

    def generate(self, prompts: Prompts, **sampling: Any) -> list[Experience]:
        """Complete each text or list of ids `n` times, with any field of /v1/completions."""
        return self._record(self._run(self._calls.generate(prompts, sampling)))

    def chat(self, messages: Sequence[Any], **sampling: Any) -> list[Experience]:
        """Return `n` replies to the messages, with any field of /v1/chat/completions."""
        return self._record(self._run(self._calls.chat(messages, sampling)))

    def logprobs(
        self, tokens: Any, temperature: float = 1.0, top_logprobs: int | None = None, **outputs: Any
    ) -> Any:
        """Return the logprob of each token but the first, given the tokens before it.

        The result is an array, or a `SequenceLogprobs` with `top_logprobs` or with an output such
        as `output_hidden_states=[-1]`. A batch of sequences gives a list of those.
        """
        return self._run(self._calls.logprobs(tokens, temperature, top_logprobs, outputs))

    def perplexity(
        self,
        text: str | Sequence[str],
        *,
        window: int | None = None,
        stride: int | None = None,
        batch_size: int = 8,
        add_special_tokens: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Perplexity:
        """Score a text of any length, or several as one corpus, by sliding windows.

        The model reads `window` tokens at once, and each window scores `stride` new ones.
        `on_progress` is called with the number of tokens scored so far, and their total.
        """
        settings = window, stride, batch_size, add_special_tokens, on_progress
        return self._run(RollingScorer(self._calls, *settings).perplexity(text))

    def convert_messages_to_experience(
        self,
        messages: Sequence[Any],
        tools: Sequence[Json] | None = None,
        temperature: float = 1.0,
        top_logprobs: int = 0,
    ) -> Experience:
        """Score a conversation under the current weights. The assistant's turns are the actions."""
        return self._run(self._calls.score(messages, tools, temperature, top_logprobs))

    @property
    def model_version(self) -> int | str:
        """The version of the weights in service, fetched from the gateway each time."""
        return self._run(self._calls.model_version())

    def update_weights(
        self,
        source: Source | None = None,
        version: int | str | None = None,
        sources: Mapping[str, Source] | None = None,
    ) -> Json:
        """Load new weights, and return each replica's result once all are done.

        Warn if a replica was left out.
        """
        return self._run(self._calls.update_weights(source, version, sources))

    def session(
        self,
        *,
        id: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        metadata: Json | None = None,
        ttl: float | None = None,
    ) -> Session:
        """Return a session for a `with` block, under whose `base_url` an agent is recorded.

        `sampling` overrides what the agent sends.
        """
        arguments = self._session_arguments(id=id, sampling=sampling, metadata=metadata, ttl=ttl)
        return Session(self._run, *arguments)

    def get_openai_client(self) -> "OpenAI":
        """Return an openai SDK client for this gateway, with the model's name as `model_path`."""
        return self._openai

    def close(self) -> None:
        for name in ("_http", "_openai"):
            if opened := vars(self).pop(name, None):
                opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(**HTTP_SETTINGS)

    @cached_property
    def _openai(self) -> "OpenAI":
        from tokenport.client.openai_hooks import sync_openai_class

        return sync_openai_class(self.model, self._recorder())(**self._openai_settings())

    def _run(self, call: Call[T]) -> T:
        try:
            request = next(call)
            while True:
                try:
                    reply = self._send(request)
                except GatewayError as error:
                    request = call.throw(error)
                else:
                    request = call.send(reply)
        except StopIteration as end:
            result: T = end.value
            return result

    def _send(self, request: ClientRequest) -> Json:
        for attempt in count():
            response = self._http.request(**self._arguments(request))
            if (delay := retry_delay(response, attempt)) is None:
                break
            time.sleep(delay)
        return read_reply(response)
