"""The body of /generate, in which most fields have one value, or one for each prompt."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, StringConstraints, ValidationInfo, model_validator

from tokenport.api.common.prompt_inputs import each_prompt
from tokenport.api.common.request_fields import EngineRequest, NonEmpty
from tokenport.api.common.structured_outputs import StructuredOutputs, StructureFields
from tokenport.api.common.trainer_fields import ChosenIds
from tokenport.config.schema import Limits
from tokenport.errors import ApiError, over_limit
from tokenport.media.kinds import KINDS, MediaSource
from tokenport.params.field_types import Count, Ignored, Off, SomeTokenIds, TokenIds
from tokenport.params.sampling_fields import GenerationFields
from tokenport.params.tensor_fields import Layers
from tokenport.params.validation import BodyRules, Fields, refusal
from tokenport_adapters.protocol import LogprobsMode, MediaKind

_Id = Annotated[str, StringConstraints(min_length=1, max_length=256)]
_Start = Annotated[int, Field(ge=-1, le=2**31 - 1)]
_Files = Annotated[list[str], Field(fail_fast=True)]
_FilesOfEach = Annotated[list[str | _Files | None], Field(fail_fast=True)]
_GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}


class SamplingParams(GenerationFields, StructureFields):
    """The sampling fields of completions, and SGLang's names for some of them."""

    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    no_stop_trim: bool | None = None
    """Another name for include_stop_str_in_output."""
    custom_params: Off = None
    stop_regex: Off = None
    structural_tag: Off = None
    sampling_seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    """Another name for seed."""
    spaces_between_special_tokens: bool = False
    """No such space is ever added, so true is refused unless special tokens are skipped."""

    @model_validator(mode="after")
    def _translate(self) -> Self:
        self._alias("no_stop_trim", "include_stop_str_in_output")
        self._alias("sampling_seed", "seed")
        if self.spaces_between_special_tokens and not self.skip_special_tokens:
            raise refusal("spaces_between_special_tokens", "can only be false")
        for name, own in _GRAMMARS.items():
            if (value := getattr(self, name)) is not None:
                if self.structure:
                    raise refusal(name, "cannot go with another constraint on the output")
                self.structured_outputs = StructuredOutputs.model_validate({own: value})
        return self


class SessionParams(Fields):
    id: _Id | None = None
    """Requests with the same id go to the same replica. Nothing is kept of them."""


@dataclass(frozen=True, slots=True)
class PromptItem:
    """One prompt, with its share of the other fields."""

    param: str
    prompt: str | list[int]
    sampling: SamplingParams
    rid: str
    logprobs: int | None
    score_from: int
    lora: str | None
    media: list[MediaSource]
    chosen_ids: tuple[int, ...]
    experts_from: int | None


class GenerateRequest(EngineRequest):
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        SamplingParams.model_fields, "It goes in sampling_params."
    )

    text: str | Annotated[list[str], NonEmpty] | None = None
    input_ids: SomeTokenIds | Annotated[list[TokenIds], NonEmpty] | None = None
    sampling_params: SamplingParams | Annotated[list[SamplingParams], NonEmpty] = Field(
        default_factory=SamplingParams
    )
    rid: _Id | Annotated[list[_Id], NonEmpty] | None = None
    """A name for /abort_request. With several sequences, one rid gains `_0`, `_1` and so on."""
    return_logprob: bool | Annotated[list[bool], NonEmpty] = False
    logprob_start_len: _Start | Annotated[list[_Start], NonEmpty] = -1
    """The prompt position at which input_token_logprobs begins; -1 for none."""
    top_logprobs_num: Count | Annotated[list[Count], NonEmpty] = 0
    return_text_in_logprobs: bool = True
    logprobs_mode: LogprobsMode | None = None
    """The mode for every prompt whose sampling_params have none."""
    lora_path: str | Annotated[list[str | None], NonEmpty] | None = None
    """The name of one of the model's adapters; never a path."""
    image_data: str | _FilesOfEach | None = None
    """Base64, or a URL as in chat; never a path. The prompt has a placeholder for each."""
    session_params: SessionParams | Annotated[list[SessionParams | None], NonEmpty] = Field(
        default_factory=SessionParams
    )
    audio_data: str | _FilesOfEach | None = None
    """Sounds, given as image_data is."""
    video_data: str | _FilesOfEach | None = None
    """Videos, given as image_data is."""
    stream: bool = False
    extra_options: dict[str, Any] | None = None
    """Fields that override the request's. A sampling field goes into sampling_params."""
    token_ids_logprob: ChosenIds | Annotated[list[ChosenIds | None], NonEmpty] | None = None
    """Ids to score at each position that has a logprob."""
    return_routed_experts: bool | Annotated[list[bool], NonEmpty] = False
    routed_experts_start_len: Count = 0
    return_sampling_mask: bool = False
    log_metrics: Ignored = None
    return_hidden_states: Layers = False
    """Another name for output_hidden_states, for every prompt whose sampling_params have none."""
    return_entropy: Off = None
    return_bytes: Off = None
    return_indexer_topk: Off = None
    custom_logit_processor: Off = None
    require_reasoning: Off = None
    background: Off = None
    no_logs: Off = None

    @model_validator(mode="before")
    @classmethod
    def _merge_extra_options(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        if not isinstance(extra := data.get("extra_options"), dict):
            _check_count("session_params", data.get("session_params"), info.context)
            _check_copies(data.get("sampling_params"), {}, info.context)
            return data
        given = {name: value for name, value in extra.items() if value is not None}
        inner = {name: given.pop(name) for name in given.keys() & SamplingParams.model_fields}
        if isinstance(given.get("sampling_params"), dict):
            inner = given.pop("sampling_params") | inner
        merged = {**data, "extra_options": None, **given}
        if merged["extra_options"] is not None:
            raise refusal("extra_options", "cannot hold extra_options")
        _check_count("session_params", merged.get("session_params"), info.context)
        _check_copies(merged.get("sampling_params"), inner, info.context)
        return {**merged, "sampling_params": _overlaid(merged.get("sampling_params"), inner)}

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise refusal("text", "send either text or input_ids")
        return self

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or isinstance((self.input_ids or [0])[0], list)

    def items(self, limits: Limits) -> list[PromptItem]:
        field = "input_ids" if self.text is None else "text"
        prompts = each_prompt(getattr(self, field), limits, field)
        names = "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"
        columns = [self._each(name, len(prompts)) for name in (*names, "lora_path")]
        columns += [
            self._chosen_ids(len(prompts)),
            self._each("return_routed_experts", len(prompts)),
        ]
        kinds = [self._media(kind, len(prompts), limits) for kind in KINDS]
        rids, all_media = self._rids(len(prompts)), [[*chain(*x)] for x in zip(*kinds, strict=True)]
        rows = zip(prompts.items(), rids, all_media, *columns, strict=True)
        for name, column in (("top_logprobs_num", columns[3]), ("token_ids_logprob", columns[5])):
            if any(column) and not any(columns[1]):
                raise ApiError(f"{name} needs return_logprob.", name)
        items = []
        for (param, prompt), rid, media, sampling, wants_logprobs, start, top, lora, *more in rows:
            if self.logprobs_mode and "logprobs_mode" not in sampling.model_fields_set:
                sampling.logprobs_mode = self.logprobs_mode
            if self.return_hidden_states and not sampling.output_hidden_states:
                sampling.output_hidden_states = self.return_hidden_states
            logprobs, start = (top, start) if wants_logprobs else (None, -1)
            chosen = tuple(more[0] or ()) if wants_logprobs else ()
            experts = self.routed_experts_start_len if more[1] else None
            items.append(
                PromptItem(
                    param, prompt, sampling, rid, logprobs, start, lora, media, chosen, experts
                )
            )
        return items

    def sessions(self, count: int) -> list[str | None]:
        """Return the session id of each prompt, or None for one that has none."""
        return [each.id if each else None for each in self._each("session_params", count)]

    def _chosen_ids(self, count: int) -> list[Any]:
        if not (given := self.token_ids_logprob) or isinstance(given[0], int):
            return [given] * count
        return self._each("token_ids_logprob", count)

    def _each(self, name: str, count: int) -> list[Any]:
        if not isinstance(value := getattr(self, name), list):
            return [value] * count
        if len(value) != count:
            raise ApiError(f"{name} has {len(value)} values for {count} prompts.", name)
        return value

    def _rids(self, count: int) -> list[str]:
        if self.rid is None:
            return [secrets.token_hex(16) for _ in range(count)]
        if isinstance(self.rid, str) and self.is_batch:
            return [f"{self.rid}_{index}" for index in range(count)]
        return self._each("rid", count)

    def _media(self, kind: MediaKind, count: int, limits: Limits) -> list[list[MediaSource]]:
        """Return each prompt's inputs of one kind."""
        field, rules = f"{kind}_data", KINDS[kind]
        if not (data := getattr(self, field)):
            return [[]] * count
        is_flat = isinstance(data, list) and all(isinstance(each, str) for each in data)
        shares = [data] * count if is_flat and not self.is_batch else self._each(field, count)
        # One file may be given to thousands of prompts, and must not be copied for each.
        sources, most, as_url = [], getattr(limits, rules.max_count), cache(_as_url)
        for index, share in enumerate(shares):
            param = f"{field}[{index}]" if self.is_batch else field
            if isinstance(share, str):
                named = {param: share}
            elif len(share or ()) > most:
                what = f"{param} has {len(share)} {rules.plural}"
                raise over_limit(what, rules.max_count, most, field)
            else:
                named = {f"{param}[{at}]": each for at, each in enumerate(share or ())}
            sources.append([MediaSource(kind, as_url(x), place) for place, x in named.items()])
        return sources


class AbortRequest(Fields):
    rid: _Id | None = None
    """The rid as it was sent, or the `meta_info.id` of one sequence."""
    abort_all: bool = False
    """Aborts all the /generate requests of this API key, or with the admin key of all keys."""
    finished_reason: Ignored = None
    abort_message: Ignored = None

    @model_validator(mode="before")
    @classmethod
    def _empty_rid_is_none(cls, data: Any) -> Any:
        return {**data, "rid": data.get("rid") or None} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.rid or self.abort_all):
            raise refusal("rid", "is required, unless abort_all is true", "missing_parameter")
        return self


def _check_count(name: str, values: Any, rules: BodyRules | None) -> None:
    """Refuse a list with more items than there can be prompts, before they are validated."""
    if rules and isinstance(values, list) and len(values) > rules.max_sequences:
        limit = f"{rules.max_sequences} (limits.max_sequences in the server's config)"
        raise refusal(name, f"has {len(values)} items, but the limit is {limit}", "limit_exceeded")


def _check_copies(params: Any, over: dict[str, Any], rules: BodyRules | None) -> None:
    """Refuse a list of `sampling_params` that is too much to validate, with `over` put in each."""
    if not (rules and isinstance(params, list)):
        return
    _check_count("sampling_params", params, rules)
    if len(params) > 1 and len(params) * _count_values(over) > rules.max_json_objects:
        limit = f"{rules.max_json_objects} (limits.max_json_objects in the server's config)"
        message = (
            f"is copied into {len(params)} sampling_params, which makes more values than {limit}"
        )
        raise refusal("extra_options", message, "limit_exceeded")


def _count_values(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 1
    return 1 + sum(map(_count_values, value.values() if isinstance(value, dict) else value))


def _overlaid(params: Any, over: dict[str, Any]) -> Any:
    if isinstance(params, list):
        return [each | over if isinstance(each, dict) else each for each in params]
    return (params or {}) | over if isinstance(params, dict | None) else params


def _as_url(file: str) -> str:
    """Return the file as a URL. Bare base64 is told from one by having no colon."""
    return file if ":" in file[:16] else f"data:;base64,{file}"
