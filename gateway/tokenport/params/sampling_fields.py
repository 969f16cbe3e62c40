"""The sampling parameters, as a request or a model's `defaults` gives them."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from tokenport.params.field_types import (
    Count,
    FewTokenIds,
    Phrase,
    Priority,
    ShortInAll,
    SomeTokenIds,
    empty,
)
from tokenport.params.transformers_fields import TransformersFields
from tokenport.params.validation import Fields, refusal
from tokenport_adapters.protocol import LogprobsMode

StopStrings = Phrase | Annotated[list[Phrase], Field(max_length=64, fail_fast=True)]
_Words = Annotated[list[Phrase], Field(max_length=1024, fail_fast=True), ShortInAll]
_Biases = Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]
_TOKEN_KEY = re.compile("[0-9]{1,10}")
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}


class SamplingFields(TransformersFields):
    """The sampling parameters that both a request and a model's `defaults` can set."""

    max_tokens: Count | None = None
    """The most tokens to sample. Default: 16 for completions, the rest of the context for chat."""
    min_tokens: Count = 0
    """No end token is sampled, and no stop string counts, until there are this many tokens."""
    allowed_token_ids: SomeTokenIds | None = None
    """The only token ids that may be sampled."""
    bad_words: _Words = empty(list)
    """Words whose tokens may not be sampled in a row, with or without a leading space."""
    logit_bias: _Biases = empty(dict)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    """The penalty on tokens that are already in the prompt or the output. 1 turns it off."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """The penalty on a token for each time that it is in the output. The prompt does not count."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """The penalty on a token that is in the output at all. The prompt does not count."""
    temperature: float = Field(1.0, ge=0)
    """The sampling temperature. 0 means greedy decoding."""
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31 - 1)
    """The number of likeliest tokens to sample from. 0 and -1 turn the filter off."""
    top_p: float = Field(1.0, ge=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    epsilon_cutoff: float = Field(0.0, ge=0, lt=1)
    eta_cutoff: float = Field(0.0, ge=0, lt=1)
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    stop: StopStrings | None = None
    """A stop string, or a list of them. The output ends at the first that appears."""
    stop_in_reasoning: bool = True
    """Whether stop strings end the reasoning too, and not only the answer."""
    stop_token_ids: FewTokenIds = empty(list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs_mode: LogprobsMode = "raw"
    """The distribution that a sampled token's logprob is taken from."""
    max_completion_tokens: Count | None = None
    """Another name for max_tokens."""
    max_new_tokens: Count | None = None
    """Another name for max_tokens."""
    min_new_tokens: Count | None = None
    """Another name for min_tokens."""
    stop_strings: StopStrings | None = None
    """Another name for stop."""
    do_sample: bool | None = None
    """Whether to sample. False is the same as temperature 0."""

    @model_validator(mode="after")
    def _apply_aliases_and_check(self) -> Self:
        for alias in sorted(self.model_fields_set & _ALIASES.keys()):
            self._alias(alias, _ALIASES[alias])
        if self.logit_bias and not all(_TOKEN_KEY.fullmatch(key) for key in self.logit_bias):
            raise refusal("logit_bias", "should have token ids as its keys")
        self._check_token_counts()
        if self.do_sample and self.temperature == 0:
            raise refusal("do_sample", "is true, but temperature 0 means greedy decoding")
        if self.do_sample is False:
            self.temperature = 0.0
        return self

    @property
    def stops(self) -> list[str]:
        """The stop strings, always as a list."""
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _check_token_counts(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"should be at most {self.max_tokens}, as max_tokens is")

    def _alias(self, alias: str, name: str) -> None:
        if (value := getattr(self, alias)) is None:
            return
        if name in self.model_fields_set and getattr(self, name) != value:
            raise refusal(alias, f"is another name for {name}, and they differ; send one of them")
        setattr(self, name, value)

    def with_defaults(self, defaults: "SamplingFields") -> Self:
        """Return these fields, with those that were left out taken from `defaults`."""
        taken = defaults.model_fields_set - self.model_fields_set
        if self.do_sample and defaults.temperature == 0:
            taken -= {"temperature", "do_sample"}
        if not taken:
            return self
        own = taken & SamplingFields.model_fields.keys()
        return self.model_copy(update={name: getattr(defaults, name) for name in own})


class SchedulingFields(Fields):
    """The request fields that affect queueing and the prefix cache."""

    cache_salt: str = Field("", max_length=1024)
    """A salt for the prefix cache. Requests share cached prefixes only if their salts are equal."""
    priority: Priority = 0
    """The request's priority in the queue. A lower value starts sooner."""


class GenerationFields(SamplingFields, SchedulingFields):
    """The sampling parameters, together with the fields that only a request can set."""

    fits_max_tokens: ClassVar[bool] = False
    """Whether a `max_tokens` beyond the context is lowered to fit, and not refused."""

    n: int = Field(1, ge=1, le=2**31 - 1)
    """The number of choices to return for each prompt."""
    num_return_sequences: int | None = Field(None, ge=1, le=2**31 - 1)
    """Another name for n."""
    best_of: int | None = Field(None, ge=1, le=2**31 - 1)
    """The number of sequences to sample. The n with the highest mean logprob are returned."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1, le=2**31 - 1)
    """The number of tokens to keep from the end of a prompt. -1 keeps as many as fit."""

    @property
    def candidates(self) -> int:
        """The number of sequences that are sampled for each prompt."""
        return self.best_of or self.n

    @property
    def keeps_the_best(self) -> bool:
        """Whether `best_of` samples more sequences than are returned."""
        return self.candidates > self.n

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        self._alias("num_return_sequences", "n")
        if self.best_of is not None and self.best_of < self.n:
            raise refusal("best_of", f"should be at least n ({self.n})")
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", "should be -1, or 1 or more")
        return self
