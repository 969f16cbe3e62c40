"""The fields that come from transformers' `generate`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, Strict, model_validator

from tokenport.params.field_types import (
    Count,
    FewTokenIds,
    Ignored,
    Phrase,
    ShortInAll,
    SomeTokenIds,
    TokenIds,
    empty,
)
from tokenport.params.tensor_fields import TensorFields
from tokenport.params.validation import Fields, refusal

_SomeIds = Annotated[FewTokenIds, Field(min_length=1)]
_Few, _Many = Field(max_length=16, fail_fast=True), Field(max_length=1024, fail_fast=True)
_AnyOf = Field(min_length=1, max_length=16, fail_fast=True)
_Bias = Annotated[float, Field(ge=-1e9, le=1e9)]
# JSON has only lists, which strict validation would not take for pairs.
_FromList = Strict(False)
_UNSUPPORTED = (
    *("decoder_start_token_id", "top_h", "token_healing", "dola_layers"),
    *("cache_implementation", "prompt_lookup_num_tokens"),
    "watermarking_config",
)

Strategy = Literal[
    "generate",
    "greedy_search",
    "sample",
    "contrastive_search",
    "beam_search",
    "beam_sample",
    "group_beam_search",
    "constrained_beam_search",
]


class ChosenProcessor(Fields):
    """A logits processor from the model's config, with the arguments to construct it with."""

    name: str
    args: dict[str, Any] = empty(dict)


class PhraseConstraint(Fields):
    """The argument of transformers' `PhrasalConstraint`, or that of its `DisjunctiveConstraint`."""

    token_ids: _SomeIds | None = None
    """A phrase that must be in the output."""
    nested_token_ids: Annotated[list[_SomeIds], _AnyOf] | None = None
    """Alternative phrases, of which one must be in the output."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.token_ids is None) == (self.nested_token_ids is None):
            raise ValueError("should have either token_ids or nested_token_ids")
        return self

    @property
    def phrases(self) -> list[list[int]]:
        return [self.token_ids] if self.token_ids else self.nested_token_ids or []


class TransformersFields(TensorFields):
    """The decoding parameters that have the names and meanings of transformers' `generate`."""

    hints: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(_UNSUPPORTED, "It is one of transformers' that this server does not have."),
        "generation_config": "Send its fields beside the prompt.",
    }

    decoding_strategy: Strategy = "generate"
    """The decoding strategy. `generate` chooses the one that the other fields imply."""
    num_beams: int = Field(1, ge=1, le=2**31 - 1)
    length_penalty: float = Field(1.0, ge=-20, le=20)
    """A beam's score is its total logprob divided by its length to this power."""
    early_stopping: bool | Literal["never"] = False
    num_beam_groups: int = Field(1, ge=1, le=2**31 - 1)
    diversity_penalty: float = Field(0.0, ge=0, le=1e9)
    force_words: Annotated[list[Phrase | Annotated[list[Phrase], _AnyOf]], _Few, ShortInAll] = (
        empty(list)
    )
    """Words that must all be in the output. An inner list needs only one of its words."""
    force_words_ids: Annotated[list[_SomeIds | Annotated[list[_SomeIds], _AnyOf]], _Few] = empty(
        list
    )
    constraints: Annotated[list[PhraseConstraint], _Few] = empty(list)
    """Phrases of token ids that must all be in the output of a beam search."""
    penalty_alpha: float = Field(0.0, ge=0, le=1)
    """The degeneration penalty. A value above 0, with top_k, selects contrastive search."""
    max_length: Count | None = None
    """The most tokens in the prompt and the output together."""
    min_length: Count = 0
    max_time: float | None = Field(None, ge=0)
    """The most seconds to generate for, counted from when an engine begins."""
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    encoder_repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    """A bias on the prompt's tokens. A value above 1 favours them."""
    bad_words_ids: Annotated[list[_SomeIds], _Many] = empty(list)
    sequence_bias: Annotated[list[Annotated[tuple[_SomeIds, _Bias], _FromList]], _Many] = empty(
        list
    )
    suppress_tokens: TokenIds = empty(list)
    begin_suppress_tokens: TokenIds = empty(list)
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Count | _SomeIds | None = None
    forced_decoder_ids: Annotated[list[Annotated[tuple[Count, Count], _FromList]], _Many] = empty(
        list
    )
    exponential_decay_length_penalty: (
        Annotated[tuple[Count, Annotated[float, Field(gt=0)]], _FromList] | None
    ) = None
    renormalize_logits: bool = False
    remove_invalid_values: bool = False
    """Whether NaN and infinite logits become finite numbers, in place of failing the request."""
    bos_token_id: Count | None = None
    """The token that an empty prompt stands for, in place of the model's own."""
    eos_token_id: Count | _SomeIds | None = None
    """The token id or ids that end the output, in place of the model's own."""
    guidance_scale: float = Field(1.0, ge=-100, le=100)
    negative_prompt: str | None = None
    negative_prompt_ids: SomeTokenIds | None = None
    logits_processors: Annotated[list[str | ChosenProcessor], _Few] = empty(list)
    """The logits processors to apply, by their names in the model's config."""

    use_cache: Ignored = None
    pad_token_id: Ignored = None
    low_memory: Ignored = None
    sequential: Ignored = None
    synced_gpus: Ignored = None
    return_dict_in_generate: Ignored = None

    @model_validator(mode="after")
    def _has_one_negative_prompt(self) -> Self:
        if self.negative_prompt is not None and self.negative_prompt_ids:
            raise refusal("negative_prompt_ids", "cannot go with negative_prompt")
        return self
