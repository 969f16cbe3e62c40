"""The reply of /v1/logprobs."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.replies import ScoringUsage, WithTensors


class Alternative(Struct, gc=False):
    id: int
    token: str
    bytes: tuple[int, ...]
    logprob: float


class ScoredInput(WithTensors, kw_only=True):
    object: Literal["logprobs"] = "logprobs"
    index: int
    replica: str
    weight_version: str
    token_ids: list[int]
    tokens: list[str]
    logprobs: list[float | None]
    mask: list[int]
    top_logprobs: list[list[Alternative] | None]
    sum_logprob: float
    is_greedy: bool
    next: list[Alternative] | None
    chosen_logprobs: list[list[Alternative] | None] | UnsetType = UNSET
    """At each position, the ids of `logprob_token_ids`, in their order."""


class ScoredInputs(Struct, kw_only=True):
    object: Literal["list"] = "list"
    model: str
    data: list[ScoredInput]
    usage: ScoringUsage
