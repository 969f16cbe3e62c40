"""The replies of vLLM's token-level and control routes."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.model_changes import ChangeReply
from tokenport.api.common.replies import PromptLogprobs, Usage, WithTensors
from tokenport.api.common.version_spans import VersionSpan


class IdLogprob(Struct, gc=False):
    token_id: int
    logprob: float
    rank: int | None


class SampledId(IdLogprob, gc=False):
    top_logprobs: list[IdLogprob]
    """The sampled token, and then the likeliest others or those of logprob_token_ids."""


class IdLogprobs(Struct):
    content: list[SampledId]


class TokensChoice(WithTensors):
    index: int
    token_ids: list[int]
    logprobs: IdLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None
    weight_versions: list[VersionSpan] | None = None
    weight_version: str | None = None
    replica: str | None = None
    schema_error: str | UnsetType = UNSET


class TokensReply(Struct):
    """A whole reply, or one chunk of a stream."""

    request_id: str
    model: str
    created: int
    choices: list[TokensChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_id_logprobs: bytes | None = None
    """A .npy file of float32, shaped as prompt_logprob_token_ids."""
    output_mode: Literal["tokens"] = "tokens"


class PauseChanged(ChangeReply):
    status: Literal["paused", "resumed"]


class PauseStatus(Struct):
    is_paused: bool


class LoraChanged(ChangeReply):
    message: str


class WorldSize(Struct):
    world_size: int
