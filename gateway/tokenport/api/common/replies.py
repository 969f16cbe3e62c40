"""The parts of a reply that routes of several dialects have."""

from msgspec import UNSET, Struct, UnsetType

from tokenport.generation.tensors import Tensor


class ScoringUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class WithTensors(Struct, kw_only=True):
    """The model's own tensors, where they were asked for."""

    scores: Tensor | UnsetType = UNSET
    logits: Tensor | UnsetType = UNSET
    hidden_states: Tensor | UnsetType = UNSET
    attentions: Tensor | UnsetType = UNSET


class PromptTokensDetails(Struct):
    cached_tokens: int
    """The prompt tokens that were found in a prefix cache, or 0 if the engine does not say."""


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET
    completion_tokens_details: CompletionTokensDetails | UnsetType = UNSET


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]
