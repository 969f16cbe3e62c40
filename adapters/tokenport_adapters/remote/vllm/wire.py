"""The replies of vLLM's OpenAI routes, and how they become steps."""

from functools import lru_cache

from msgspec import Struct

from tokenport_adapters.errors import EngineError, EngineUnavailable
from tokenport_adapters.protocol import Alternatives, Logprob, Step
from tokenport_adapters.remote.vllm import sampling

Rows = list[dict[int, sampling.Ranked] | None]


class _Logprobs(Struct, gc=False):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class Choice(Struct, gc=False):
    token_ids: tuple[int, ...]
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    prompt_logprobs: Rows | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens_details: _PromptDetails | None = None


class Completion(Struct, gc=False):
    choices: list[Choice]
    usage: _Usage | None = None

    @property
    def only_choice(self) -> Choice:
        if len(self.choices) != 1:
            raise EngineError(f"it sent {len(self.choices)} choices in place of one")
        return self.choices[0]

    @property
    def cached(self) -> int | None:
        """Told only by a server that was started with --enable-prompt-tokens-details."""
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None


class _Vector(Struct):
    embedding: bytes


class Vectors(Struct):
    data: list[_Vector]


class Card(Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None
    parent: str | None = None


class Cards(Struct):
    data: list[Card]


def to_step(choices: list[Choice], count: int | None, cached: int | None = None) -> Step:
    ids: list[int] = []
    entries: list[Logprob] = []
    for choice in choices:
        if choice.finish_reason not in (None, "stop", "length"):
            raise EngineUnavailable("it aborted the request")
        ids += choice.token_ids
        if count is not None and choice.logprobs:
            rows = zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=False)
            entries += [Logprob(value, 0, _likeliest(top, count)) for value, top in rows]
    return Step(tuple(ids), tuple(entries), cached=cached)


def first_alternatives(choice: Choice, count: int) -> Alternatives:
    if not (entries := to_step([choice], count).logprobs):
        raise EngineError("it left out the logprobs")
    return entries[0].top


def _likeliest(top: dict[str, float], count: int) -> Alternatives:
    return sampling.likeliest(zip(map(_id_of, top), top.values(), strict=True), count)


@lru_cache(maxsize=2**14)
def _id_of(name: str) -> int:
    try:
        return int(name.split("token_id:")[1])
    except (IndexError, ValueError):
        raise EngineError("it names alternatives by their text, and not by their ids") from None
