"""The replies of vLLM's OpenAI routes, and how they become steps."""

import io
from functools import lru_cache

import numpy as np
from msgspec import Struct

from tokenport_adapters.errors import EngineError, EngineUnavailable
from tokenport_adapters.protocol import Alternatives, Job, Logprob, RoutedExperts, Step
from tokenport_adapters.remote.vllm import sampling

PromptLogprobRows = list[dict[int, sampling.VllmLogprob] | None]
# With a count in every frame, a lost one is noticed before any later token is passed on.
STREAM_OPTIONS = {"include_usage": True, "continuous_usage_stats": True}


class _VllmLogprobs(Struct, gc=False):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class VllmChoice(Struct, gc=False):
    token_ids: tuple[int, ...]
    logprobs: _VllmLogprobs | None = None
    finish_reason: str | None = None
    prompt_logprobs: PromptLogprobRows | None = None
    routed_experts: bytes | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class VllmUsage(Struct, gc=False):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class TokenCounter:
    """Checks the tokens of a reply against vLLM's own running count of them."""

    __slots__ = ("_confirmed", "_received", "_released")

    def __init__(self) -> None:
        self._received = self._confirmed = self._released = 0

    def add(self, tokens: int, usage: VllmUsage | None) -> None:
        """Count a frame's tokens. Raise `EngineError` if its usage tells of another number."""
        self._received += tokens
        if usage is None or (theirs := usage.completion_tokens) is None:
            return
        if theirs != self._received:
            error = EngineError(f"it counts {theirs} tokens, but sent {self._received}")
            error.voids_output = self._released > self._confirmed
            raise error
        self._confirmed = theirs

    def release(self) -> None:
        """Note that the tokens so far are passed on, whether or not a count has confirmed them."""
        self._released = self._received


class VllmCompletion(Struct, gc=False):
    choices: list[VllmChoice]
    usage: VllmUsage | None = None

    @property
    def only_choice(self) -> VllmChoice:
        if len(self.choices) != 1:
            raise EngineError(f"it sent {len(self.choices)} choices in place of one")
        return self.choices[0]

    @property
    def cached(self) -> int | None:
        """The prefix cache's hits in tokens, if vLLM has --enable-prompt-tokens-details."""
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None


class _VllmEmbedding(Struct):
    index: int
    embedding: bytes


class VllmEmbeddings(Struct):
    data: list[_VllmEmbedding]


class VllmModelCard(Struct):
    """An entry of `/v1/models`: a base model, or a LoRA adapter if it has a `parent`."""

    id: str
    max_model_len: int | None = None
    root: str | None = None
    parent: str | None = None


class VllmModelList(Struct):
    data: list[VllmModelCard]


def to_step(choices: list[VllmChoice], job: Job, cached: int | None = None) -> Step:
    """Join choices into one step, with the logprobs that the job asks for."""
    count, chosen = job.logprobs, job.chosen_ids
    ids: list[int] = []
    entries: list[Logprob] = []
    for choice in choices:
        if choice.finish_reason not in (None, "stop", "length"):
            raise EngineUnavailable("it aborted the request")
        ids += choice.token_ids
        if count is not None and choice.logprobs:
            rows = zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=False)
            if chosen:
                entries += [Logprob(value, 0, (), _among(top, chosen)) for value, top in rows]
            else:
                entries += [Logprob(value, 0, _likeliest(top, count)) for value, top in rows]
    return Step(tuple(ids), tuple(entries), cached=cached)


def routed_experts(choice: VllmChoice, start: int) -> RoutedExperts:
    try:
        rows = np.load(io.BytesIO(choice.routed_experts or b""), allow_pickle=False)
        _, layers, per_token = rows.shape
    except (EOFError, ValueError):
        raise EngineError("it left out the routed experts") from None
    return RoutedExperts(start, layers, per_token, rows.astype("<i4").tobytes())


def first_alternatives(choice: VllmChoice, count: int) -> Alternatives:
    if not (entries := to_step([choice], Job([], 1, logprobs=count)).logprobs):
        raise EngineError("it left out the logprobs")
    return entries[0].top


def _likeliest(top: dict[str, float], count: int) -> Alternatives:
    return sampling.likeliest(zip(map(_id_of, top), top.values(), strict=True), count)


def _among(top: dict[str, float], chosen: tuple[int, ...]) -> Alternatives:
    by_id = dict(zip(map(_id_of, top), top.values(), strict=True))
    if not by_id.keys() >= set(chosen):
        raise EngineError("it left out the logprobs of some of logprob_token_ids")
    return [(token, by_id[token]) for token in chosen]


@lru_cache(maxsize=2**14)
def _id_of(name: str) -> int:
    try:
        return int(name.split("token_id:")[1])
    except (IndexError, ValueError):
        raise EngineError("it names alternatives by their text, and not by their ids") from None
