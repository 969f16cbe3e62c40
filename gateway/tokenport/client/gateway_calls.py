"""The client's calls to the gateway, written without I/O so that both clients share them.

Each call is a generator: it yields requests, is sent their replies, and returns its result.
"""

import os
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import NDArray

from tokenport.client.alternatives import SequenceLogprobs, of_scores
from tokenport.client.experience import (
    Experience,
    Json,
    convert_api_output_to_experience,
    from_scores,
    from_trajectory,
    plain_messages,
)
from tokenport.client.sampled_turns import SampledTurns
from tokenport.client.tensor_arrays import TENSOR_NAMES, arrays_of

T = TypeVar("T")
Source = str | os.PathLike[str]
Prompts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | NDArray[np.integer]

EXPERIENCE_FIELDS = {"return_token_ids": True, "return_prompt_text": True}
_TRAJECTORIES_AT_ONCE = 16
_RETRIES = 5
_MAX_RETRY_DELAY = 60.0


class GatewayError(Exception):
    """An error reply from the gateway. `code` and `param` come from its body."""

    def __init__(
        self, message: str, status: int, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message, status, code, param)
        self.message, self.status, self.code, self.param = message, status, code, param

    def __str__(self) -> str:
        return f"{self.message} (status {self.status})"


@dataclass(frozen=True, slots=True)
class ClientRequest:
    """An HTTP request that a call yields for the client to send."""

    method: str
    path: str
    body: Json | None = None
    key: str | None = None


Call = Generator[ClientRequest, Json, T]


def retry_delay(response: httpx.Response, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or None if the request is not to be retried.

    The gateway sends Retry-After only if it has done no work and may succeed later.
    """
    seconds = response.headers.get("retry-after", "")
    if response.status_code in (429, 503) and seconds.isdigit() and attempt < _RETRIES:
        return min(float(seconds), _MAX_RETRY_DELAY)
    return None


def read_reply(response: httpx.Response) -> Json:
    """Return the JSON body of a successful response, or raise `GatewayError`."""
    try:
        body: Json = response.json()
        if response.status_code == 200:
            return body
        error = body["error"]
        details = error["message"], response.status_code, error["code"], error["param"]
    except (ValueError, LookupError, TypeError):
        message = f"This is not Tokenport's reply: {response.text[:200]!r}"
        raise GatewayError(message, response.status_code) from None
    raise GatewayError(*details)


class GatewayCalls:
    """Builds the requests and reads the replies of each client method."""

    def __init__(
        self, model: str, api_key: str | None, admin_key: str | None, turns: SampledTurns | None
    ) -> None:
        self._turns = turns
        self._model, self._api_key, self._admin_key = model, api_key, admin_key or api_key

    def generate(self, prompts: Prompts, sampling: Json) -> Call[list[Experience]]:
        if not isinstance(prompts, str) and len(prompts) == 0:
            return []
        count, sampling = _split_off_alternatives(sampling)
        fields = {"prompt": _jsonable(prompts), "logprobs": count}
        reply = yield self.post("/v1/completions", _experience_body(fields, sampling))
        # Chosen ids take the place of the likeliest, and the sampled token comes with them.
        chosen = _jsonable(sampling.get("logprob_token_ids"))
        return convert_api_output_to_experience(reply, len(chosen) + 1 if chosen else count)

    def chat(self, messages: Sequence[Any], sampling: Json) -> Call[list[Experience]]:
        given, turns, model = (
            plain_messages(messages),
            self._turns,
            sampling.get("model", self._model),
        )
        count, sampling = _split_off_alternatives(sampling)
        fields = {"messages": turns.with_ids(model, given) if turns else given, "logprobs": True}
        fields["top_logprobs"] = count
        reply = yield self.post("/v1/chat/completions", _experience_body(fields, sampling))
        experiences = convert_api_output_to_experience(reply)
        if turns:
            turns.remember(model, given, experiences)
        return experiences

    def create_session(self, settings: Json) -> Call[str]:
        sampling = {name: _jsonable(value) for name, value in settings["sampling"].items()}
        body = {**settings, "sampling": sampling}
        return str((yield ClientRequest("POST", "/sessions", body, self._api_key))["id"])

    def trajectories(self, session: str) -> Call[list[Experience]]:
        found: list[Json] = []
        while True:
            query = f"offset={len(found)}&limit={_TRAJECTORIES_AT_ONCE}"
            path = f"/sessions/{session}/trajectories?{query}"
            found += (page := (yield ClientRequest("GET", path, None, self._api_key))["data"])
            if len(page) < _TRAJECTORIES_AT_ONCE:
                return [from_trajectory(each) for each in found if each["spans"]]

    def delete_session(self, session: str) -> Call[None]:
        yield ClientRequest("DELETE", f"/sessions/{session}", None, self._api_key)

    def logprobs(
        self, tokens: Any, temperature: float, top_logprobs: int | None, outputs: Json
    ) -> Call[Any]:
        if unknown := outputs.keys() - {f"output_{name}" for name in TENSOR_NAMES}:
            raise TypeError(f"logprobs() got an unexpected keyword argument '{min(unknown)}'")
        given = _jsonable(tokens)
        is_batch = not _is_ids(given)
        if is_batch and not (given and isinstance(given, list) and all(map(_is_ids, given))):
            raise ValueError(
                "tokens should be one or more token ids, or a list of such. To score a text, "
                "tokenise it first, or send it to /v1/logprobs."
            )
        count = _jsonable(top_logprobs)
        fields = {"prompt": given, "temperature": temperature, "top_logprobs": count}
        fields |= {name: _jsonable(value) for name, value in outputs.items()}
        reply = yield self.post("/v1/logprobs", fields)
        results = [_scored_tokens(each, count) for each in reply["data"]]
        return results if is_batch else results[0]

    def score(
        self, messages: Sequence[Any], tools: Sequence[Json] | None, temperature: float, top: int
    ) -> Call[Experience]:
        given = plain_messages(messages)
        fields = {
            "messages": given,
            "tools": tools,
            "temperature": temperature,
            "top_logprobs": top,
        }
        scored = from_scores((yield self.post("/v1/logprobs", fields))["data"][0], top)
        prompt = scored.tokens[: scored.prompt_length].tolist()
        text = (yield self.post("/detokenize", {"tokens": prompt}))["prompt"]
        said = next(each for each in reversed(given) if each["role"] == "assistant").get("content")
        if isinstance(said, list):
            said = "\n".join(part.get("text", "") for part in said)
        return replace(scored, prompt_text=text, response_text=said or "", model=self._model)

    def model_version(self) -> Call[int | str]:
        path = f"/v1/models/{quote(self._model)}"
        version: str = (yield ClientRequest("GET", path, None, self._api_key))["weight_version"]
        is_number = version.isascii() and version.isdigit() and str(int(version)) == version
        return int(version) if is_number else version

    def update_weights(
        self, source: Source | None, version: int | str | None, sources: Mapping[str, Source] | None
    ) -> Call[Json]:
        body = {
            "source": source and os.fspath(source),
            "sources": {label: os.fspath(each) for label, each in (sources or {}).items()},
            "version": _jsonable(version),
        }
        path = f"/admin/models/{quote(self._model)}/weights"
        reply = yield ClientRequest("POST", path, body, self._admin_key)
        for replica in reply["replicas"]:
            if replica["reason"]:
                state = "was updated, but" if replica["result"] == "updated" else "is left out:"
                problem = f"Replica '{replica['name']}' {state} {replica['reason']}"
                warnings.warn(problem, RuntimeWarning, stacklevel=4)
        return reply

    def post(self, path: str, fields: Json) -> ClientRequest:
        return ClientRequest("POST", path, {"model": self._model, **fields}, self._api_key)


def _split_off_alternatives(sampling: Json) -> tuple[int, Json]:
    """Return the number of alternatives, under either route's name for it, and the other fields."""
    rest = dict(sampling)
    given = [_jsonable(rest.pop(name, None)) for name in ("logprobs", "top_logprobs")]
    counts = [each for each in given if each is not None and not isinstance(each, bool)]
    if any(counts) and counts[0] != counts[-1]:
        raise ValueError("logprobs and top_logprobs both count alternatives; give only one.")
    count = counts[0] if counts else 0
    if count or rest.get("logprob_token_ids") is not None:
        # Only then does a reply give the ids of its alternatives.
        rest["return_tokens_as_token_ids"] = True
    return count, rest


def _scored_tokens(scored: Json, count: int | None) -> NDArray[np.float32] | SequenceLogprobs:
    logprobs = np.array(scored["logprobs"][1:], dtype=np.float32)
    if not (tensors := arrays_of(scored)) and count is None:
        return logprobs
    top = of_scores(scored, 1, count or 0)
    return SequenceLogprobs(logprobs, weight_version=scored["weight_version"], **top, **tensors)


def _is_ids(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(type(each) is int for each in value)


def _experience_body(fields: Json, sampling: Json) -> Json:
    """Return a request body whose reply has all that an `Experience` needs."""
    for name in ("stream", "echo"):
        if sampling.get(name):
            raise ValueError(f"{name} cannot go with experiences; use get_openai_client().")
    return {
        **{name: _jsonable(value) for name, value in sampling.items()},
        **fields,
        **EXPERIENCE_FIELDS,
    }


def _jsonable(value: Any) -> Any:
    """Convert arrays and tensors to lists, and their scalars to numbers."""
    if isinstance(value, list | tuple):
        return [_jsonable(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
