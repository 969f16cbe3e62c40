"""The bodies and queries of vLLM's token-level and control routes."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from tokenport.api.common.model_changes import Source
from tokenport.api.common.request_fields import EngineRequest, ModelRequest, NonEmpty, StreamOptions
from tokenport.api.common.structured_outputs import StructureFields
from tokenport.api.common.trainer_fields import TrainerFields
from tokenport.params.field_types import Count, Ignored, Off, SomeTokenIds
from tokenport.params.sampling_fields import GenerationFields, SchedulingFields
from tokenport.params.validation import refusal
from tokenport.routing.pool import PauseMode

_PaddedIds = Annotated[
    list[Annotated[int, Field(ge=-1, le=2**31 - 1)]], Field(max_length=1024, fail_fast=True)
]


class VllmSamplingParams(GenerationFields, StructureFields, TrainerFields):
    """The sampling fields of completions, with what vLLM's SamplingParams has besides."""

    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    prompt_logprob_token_ids: Annotated[list[_PaddedIds], NonEmpty] | None = None
    """The ids to score in place of each prompt token after prompt_logprob_start. -1 is padding."""
    prompt_logprob_start: Count = 0
    detokenize: Ignored = None
    spaces_between_special_tokens: Ignored = None
    output_kind: Ignored = None
    flat_logprobs: Ignored = None
    skip_clone: Ignored = None
    skip_reading_prefix_cache: Off = None
    extra_args: Off = None


class TokensRequest(EngineRequest, SchedulingFields):
    token_ids: SomeTokenIds
    sampling_params: VllmSamplingParams = Field(default_factory=VllmSamplingParams)
    request_id: Annotated[str, StringConstraints(max_length=256)] | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    """Adds `prompt_token_ids`."""
    return_sampling_mask: bool | None = None
    """Default: true if a filter such as top_p is set, and every replica can give masks."""
    return_routed_experts: bool | None = None
    output_mode: Literal["tokens"] = "tokens"
    token_offsets: Ignored = None
    reasoning_ended: Ignored = None
    features: Off = None
    content_parts: Off = None
    kv_transfer_params: Off = None
    ec_transfer_params: Off = None

    @model_validator(mode="after")
    def _move_into_sampling_params(self) -> Self:
        sampling, movable = self.sampling_params, VllmSamplingParams.model_fields.keys()
        for name in self.model_fields_set & movable:
            setattr(sampling, name, getattr(self, name))
        if self.stream and sampling.keeps_the_best:
            raise refusal("stream", "cannot go with best_of")
        if self.stream and (
            sampling.prompt_logprobs is not None or sampling.prompt_logprob_token_ids
        ):
            raise refusal("stream", "cannot go with the prompt's logprobs")
        return self


class PauseQuery(ModelRequest):
    mode: PauseMode = "abort"
    """Whether running requests end at once, finish first, or go on after the pause."""
    wait_for_inflight_requests: bool = False
    """An older way to say mode=wait."""
    clear_cache: bool = True


class ResetQuery(ModelRequest):
    reset_running_requests: Literal["false", "False", "0"] | None = None
    reset_external: Ignored = None


class InfoQuery(ModelRequest):
    config_format: Literal["json"] = "json"


class WorldSizeQuery(ModelRequest):
    include_dp: Ignored = None


class LoraRemoval(ModelRequest):
    lora_name: str
    lora_int_id: Ignored = None


class NewLora(ModelRequest):
    lora_name: str
    lora_path: Source
    load_inplace: bool = False
    """Whether it may replace an adapter of its name."""
    is_3d_lora_weight: Off = None
