"""Which decoding strategy a request asks for, and which fields cannot be combined."""

from dataclasses import dataclass
from typing import Literal

from tokenport.errors import ApiError, over_limit
from tokenport.generation.beam.forced_phrases import PendingPhrases, Phrase
from tokenport.models.model import Model
from tokenport.params.sampling_fields import GenerationFields
from tokenport.params.transformers_fields import Strategy

_NEUTRAL = GenerationFields()
_FILTERS = ("temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_k")
_BEAMS_ONLY = (
    *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
    *("force_words", "force_words_ids", "constraints"),
)
_REQUIRED_FIELDS: dict[Strategy, str] = {
    "greedy_search": "num_beams of 1, no penalty_alpha, and no sampling",
    "sample": "num_beams of 1, no penalty_alpha, and a temperature above 0",
    "contrastive_search": "penalty_alpha above 0, and top_k above 1",
    "beam_search": "num_beams above 1, with no sampling, groups or forced words",
    "beam_sample": "num_beams above 1, and a temperature above 0",
    "group_beam_search": "num_beam_groups above 1, and a diversity_penalty",
    "constrained_beam_search": "num_beams above 1, and force_words, force_words_ids or constraints",
}


@dataclass(frozen=True, slots=True)
class BeamSearchParams:
    beams: int
    groups: int
    diversity: float
    length_penalty: float
    early_stopping: bool | Literal["never"]
    renormalize: bool
    pending: PendingPhrases


def resolve_strategy(request: GenerationFields, fields: GenerationFields) -> GenerationFields:
    """Check a request's decoding strategy, and return `fields` at temperature 0 unless it samples.

    `fields` is the request with the model's defaults filled in.
    """
    named = fields.decoding_strategy
    wants_sampling = named in ("sample", "beam_sample") or (
        named == "generate" and fields.do_sample
    )
    if request.do_sample and not wants_sampling:
        raise _refusal("do_sample", f"cannot be true for {named}")
    is_special = fields.num_beams > 1 or fields.penalty_alpha > 0 or named != "generate"
    if is_special and not wants_sampling:
        _refuse_filters(request, fields)
        fields = fields.model_copy(update={"temperature": 0.0})
    elif wants_sampling and "temperature" not in request.model_fields_set:
        fields = fields.model_copy(update={"temperature": fields.temperature or 1.0})
    _check_combination(request, fields)
    if named not in ("generate", _strategy(fields)):
        raise _refusal("decoding_strategy", f"{named} needs {_REQUIRED_FIELDS[named]}")
    return fields


def beam_search_params(model: Model, fields: GenerationFields) -> BeamSearchParams | None:
    if fields.num_beams == 1:
        return None
    if fields.num_beams > (limit := model.limits.max_beams):
        raise over_limit(f"num_beams is {fields.num_beams}", "max_beams", limit, "num_beams")
    return BeamSearchParams(
        fields.num_beams,
        fields.num_beam_groups,
        fields.diversity_penalty,
        fields.length_penalty,
        fields.early_stopping,
        fields.renormalize_logits,
        PendingPhrases(
            (*_words(model, fields), *_words_of_ids(model, fields), *_constraints(model, fields))
        ),
    )


def _strategy(fields: GenerationFields) -> Strategy:
    if fields.num_beams == 1:
        plain: Strategy = "sample" if fields.temperature else "greedy_search"
        return "contrastive_search" if fields.penalty_alpha else plain
    if _is_forced(fields):
        return "constrained_beam_search"
    if fields.num_beam_groups > 1:
        return "group_beam_search"
    return "beam_sample" if fields.temperature else "beam_search"


def _refuse_filters(request: GenerationFields, fields: GenerationFields) -> None:
    """Refuse filters that a greedy strategy would ignore, unless the request says it is greedy."""
    for name in _FILTERS[: -1 if fields.penalty_alpha else None] if request.temperature else ():
        if is_set(request, name) and getattr(request, name) != -1:
            remedy = "Remove it" + ("" if fields.penalty_alpha else ", or send do_sample: true")
            raise _refusal(name, f"has no effect, since this strategy does not sample. {remedy}")


def _check_combination(request: GenerationFields, fields: GenerationFields) -> None:
    if fields.penalty_alpha:
        if fields.num_beams > 1 or fields.temperature or fields.guidance_scale != 1:
            raise _refusal("penalty_alpha", "cannot go with num_beams, sampling or guidance_scale")
        if fields.top_k < 2:
            raise _refusal("penalty_alpha", "needs top_k above 1: the candidates that it weighs")
    if fields.num_beams > 1:
        _check_beams(fields)
    elif name := next((name for name in _BEAMS_ONLY if is_set(request, name)), None):
        raise _refusal(name, "is only for beam search; send num_beams above 1 with it")
    for name in ("negative_prompt", "negative_prompt_ids"):
        if getattr(request, name) is not None and fields.guidance_scale == 1:
            raise _refusal(name, "needs a guidance_scale other than 1")


def _check_beams(fields: GenerationFields) -> None:
    groups, is_forced = fields.num_beam_groups, _is_forced(fields)
    if fields.n > fields.num_beams:
        raise _refusal("n", f"is {fields.n}, but {fields.num_beams} beams give no more results")
    if fields.keeps_the_best:
        raise _refusal("best_of", "cannot go with num_beams, which already keeps the best")
    if fields.num_beams % groups:
        raise _refusal("num_beam_groups", f"should divide num_beams ({fields.num_beams})")
    if (groups > 1) != (fields.diversity_penalty > 0):
        raise _refusal("diversity_penalty", "above 0 and num_beam_groups above 1 need each other")
    if fields.temperature and (groups > 1 or is_forced):
        raise _refusal("do_sample", "cannot go with beam groups or forced words")
    if groups > 1 and is_forced:
        raise _refusal("num_beam_groups", "cannot go with forced words")
    for name in ("guidance_scale", "logits_processors"):
        if is_set(fields, name):
            raise _refusal(name, "is applied inside an engine, and so cannot go with num_beams")


def _words(model: Model, fields: GenerationFields) -> list[tuple[Phrase, ...]]:
    """Return the token ids of each forced word, with and without a leading space."""
    choices = []
    for entry in fields.force_words:
        words = [entry] if isinstance(entry, str) else entry
        if any(word in stop or stop in word for word in words for stop in fields.stops):
            raise _refusal("force_words", "holds a word that a stop string would cut away")
        spellings = {each for word in words for each in (word, " " + word.removeprefix(" "))}
        phrases = {tuple(model.tokenizer.encode_continuation(each)) for each in spellings}
        unknown = model.vocabulary.named_ids.get("unk")
        if any(
            not phrase or (unknown in phrase and unknown not in model.text.eos_ids)
            for phrase in phrases
        ):
            raise _refusal("force_words", "holds a word that this model's tokens cannot spell")
        choices.append(tuple(sorted(phrases)))
    return choices


def _words_of_ids(model: Model, fields: GenerationFields) -> list[tuple[Phrase, ...]]:
    choices = []
    for entry in fields.force_words_ids:
        flat = tuple(token for token in entry if isinstance(token, int))
        phrases = [flat] if flat else [tuple(each) for each in entry if isinstance(each, list)]
        _check_phrases(model, fields, phrases, "force_words_ids")
        choices.append(tuple(phrases))
    return choices


def _constraints(model: Model, fields: GenerationFields) -> list[tuple[Phrase, ...]]:
    choices = [tuple(map(tuple, constraint.phrases)) for constraint in fields.constraints]
    _check_phrases(model, fields, [each for any_of in choices for each in any_of], "constraints")
    return choices


def _check_phrases(
    model: Model, fields: GenerationFields, phrases: list[Phrase], param: str
) -> None:
    model.check_ids((token for phrase in phrases for token in phrase), param)
    for phrase in phrases if fields.stops else ():
        text = b"".join(map(model.vocabulary.piece, phrase))
        if any(stop.encode(errors="replace") in text for stop in fields.stops):
            raise _refusal(param, "holds a phrase that a stop string would cut away")


def _is_forced(fields: GenerationFields) -> bool:
    return bool(fields.force_words or fields.force_words_ids or fields.constraints)


def is_set(fields: GenerationFields, name: str) -> bool:
    return bool(getattr(fields, name) != getattr(_NEUTRAL, name))


def _refusal(name: str, why: str) -> ApiError:
    return ApiError(f"{name} {why}.", name)
