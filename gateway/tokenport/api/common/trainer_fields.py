"""What a trainer asks for beside a token's logprob, in vLLM's names and shapes."""

import io
from typing import Annotated, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from pydantic import Field

from tokenport.api.http.json_writer import lazy_list
from tokenport.config.schema import ModelDefaults
from tokenport.errors import ApiError
from tokenport.generation.delta import Delta
from tokenport.generation.plan import OutputOptions
from tokenport.params.field_types import Count
from tokenport.params.validation import Fields
from tokenport_adapters.protocol import RoutedExperts

ChosenIds = Annotated[list[Count], Field(max_length=1024, fail_fast=True)]


class TrainerFields(Fields):
    logprob_token_ids: ChosenIds | None = None
    """The ids to list at each sampled position, in place of the likeliest ones."""
    return_sampling_mask: bool | None = None
    """Adds `sampling_mask`: for each token, all the ids that could have been sampled."""
    return_routed_experts: bool | None = None
    """Adds `routed_experts`: a .npy file in base64, shaped (tokens - 1, layers, experts)."""
    routed_experts_prompt_start: Count = 0
    """The first prompt position in `routed_experts`."""

    def added_to(self, output: OutputOptions, defaults: ModelDefaults) -> OutputOptions:
        masks, experts = self.return_sampling_mask, self.return_routed_experts
        masks = defaults.return_sampling_mask if masks is None else masks
        experts = defaults.return_routed_experts if experts is None else experts
        if self.logprob_token_ids:
            if output.logprobs is None:
                raise ApiError("logprob_token_ids needs logprobs.", "logprob_token_ids")
            output = replace(output, logprobs=0, chosen_ids=tuple(self.logprob_token_ids))
        if not (masks or experts):
            return output
        start = self.routed_experts_prompt_start if experts else None
        return replace(output, masks=bool(masks), experts_from=start)


def trainer_outputs(output: OutputOptions, delta: Delta) -> dict[str, Any]:
    """Return a choice's `sampling_mask` and `routed_experts`, where it has them."""
    fields: dict[str, Any] = {}
    if output.masks:
        fields["sampling_mask"] = lazy_list(mask_ids, delta.masks)
    if delta.experts:
        fields["routed_experts"] = as_npy(_expert_array(delta.experts))
    return fields


def mask_ids(mask: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(mask, "<i4").tolist()
    return ids


def as_npy(array: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _expert_array(experts: RoutedExperts) -> NDArray[np.int32]:
    return np.frombuffer(experts.data, "<i4").reshape(-1, experts.layers, experts.per_token)
