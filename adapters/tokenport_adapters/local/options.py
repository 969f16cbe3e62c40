"""The options that every local engine has."""

from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tokenport_adapters.errors import LoadError

SNAPSHOTS_PER_SLOT = 4
"""The most snapshots of a recurrent state that one slot keeps."""
_CPU_CACHE_TOKENS = 16_384
# The rest is for activations and adapters, and for another model on the same GPU.
SHARE_OF_FREE_MEMORY = 0.5


class LocalOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_sequences: PositiveInt = 16
    cache_tokens: PositiveInt | None = None
    max_snapshots: NonNegativeInt | None = None
    step_timeout: PositiveFloat = 600.0
    draft: Literal["ngram"] | None = None
    draft_model: str | None = Field(None, min_length=1)
    draft_options: dict[str, Any] = Field(default={})
    draft_tokens: int = Field(15, ge=1, le=16)

    @model_validator(mode="after")
    def _has_one_kind_of_draft(self) -> Self:
        if self.draft and self.draft_model:
            raise ValueError("set draft or draft_model, not both")
        if self.draft_options and not self.draft_model:
            raise ValueError("draft_options needs draft_model")
        return self

    def snapshot_limit(self, gpu_room: int | None = None) -> int:
        """Return how many snapshots may be held. `gpu_room` is how many a GPU can spare."""
        wanted = gpu_room if self.max_snapshots is None else self.max_snapshots
        most = SNAPSHOTS_PER_SLOT * self.max_sequences
        return most if wanted is None else min(most, wanted)

    def cache_size(self, context_length: int, gpu_room: int | None = None) -> int:
        """Return the KV cache's size in tokens, for all sequences. One full context always fits.

        `gpu_room` is the number of tokens that would fill the free memory, if it is on a GPU.
        """
        if self.cache_tokens is None:
            most = _CPU_CACHE_TOKENS if gpu_room is None else int(gpu_room * SHARE_OF_FREE_MEMORY)
            return max(context_length, min(self.max_sequences * context_length, most))
        if self.cache_tokens < context_length:
            raise LoadError(
                f"cache_tokens ({self.cache_tokens}) is less than one context ({context_length}). "
                "Raise it, or lower the model's context_length."
            )
        return self.cache_tokens


def usable_cores() -> int:
    """Return the physical cores within the container's CPU limit. More threads only contend."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))
