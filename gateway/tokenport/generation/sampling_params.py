"""Resolves a request's sampling fields into the `Sampling` parameters that an engine gets."""

import json

from msgspec.structs import replace

from tokenport.errors import ApiError, shorten
from tokenport.models.model import Model
from tokenport.params.sampling_fields import GenerationFields
from tokenport_adapters.protocol import Sampling

_WIDEST_BIAS = 100
_AS_THEY_ARE = (
    *("min_tokens", "no_repeat_ngram_size", "guidance_scale", "penalty_alpha", "temperature"),
    *("repetition_penalty", "encoder_repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("exponential_decay_length_penalty", "forced_bos_token_id", "encoder_no_repeat_ngram_size"),
    "remove_invalid_values",
)
_ID_SETS = ("allowed_token_ids", "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")
_FILTERS = ("min_p", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def resolve_sampling(model: Model, fields: GenerationFields, eos_ids: tuple[int, ...]) -> Sampling:
    """Return each parameter in its simplest form, so that as many engines as possible qualify."""
    values = {name: getattr(fields, name) for name in _AS_THEY_ARE}
    for name in _ID_SETS:
        if (given := getattr(fields, name)) not in (None, []):
            values[name] = id_set(model, given, name)
    # Greedy decoding comes before the filters, so they then need nothing of the engine.
    if fields.temperature:
        values |= {name: getattr(fields, name) for name in _FILTERS}
    if fields.temperature or fields.penalty_alpha:
        values["top_k"] = max(fields.top_k, 0)
    if fields.bad_words:
        values["bad_words"] = _bad_words(model, fields.bad_words)
    if fields.bad_words_ids:
        model.check_ids((each for word in fields.bad_words_ids for each in word), "bad_words_ids")
        # transformers, too, never bans an end token this way.
        words = set(map(tuple, fields.bad_words_ids)) - {(token,) for token in eos_ids}
        values["bad_words_ids"] = tuple(sorted(words))
    if fields.forced_bos_token_id is not None:
        model.check_ids([fields.forced_bos_token_id], "forced_bos_token_id")
    if fields.forced_decoder_ids:
        model.check_ids((token for _, token in fields.forced_decoder_ids), "forced_decoder_ids")
        values["forced_decoder_ids"] = tuple(dict(fields.forced_decoder_ids).items())
    if fields.logits_processors:
        values["logits_processors"] = _processors(model, fields)
    sampling = Sampling(**values)
    return (
        _with_biases(model, fields, sampling)
        if fields.logit_bias or fields.sequence_bias
        else sampling
    )


def id_set(model: Model, ids: int | list[int], param: str) -> tuple[int, ...]:
    model.check_ids(listed := [ids] if isinstance(ids, int) else ids, param)
    return tuple(sorted(set(listed)))


def _with_biases(model: Model, fields: GenerationFields, sampling: Sampling) -> Sampling:
    words = {tuple(word): bias for word, bias in fields.sequence_bias}
    model.check_ids((token for word in words for token in word), "sequence_bias")
    model.check_ids(tokens := list(map(int, fields.logit_bias)), "logit_bias")
    # There can be a whole vocabulary of these, so their keys are plain ids.
    singles = {word[0]: bias for word, bias in words.items() if len(word) == 1}
    for token, bias in zip(tokens, fields.logit_bias.values(), strict=True):
        singles[token] = singles.get(token, 0.0) + bias
    wide = [((token,), bias) for token, bias in singles.items() if abs(bias) > _WIDEST_BIAS]
    return replace(
        sampling,
        logit_bias=tuple(pair for pair in singles.items() if 0 < abs(pair[1]) <= _WIDEST_BIAS),
        sequence_bias=(*(pair for pair in words.items() if len(pair[0]) > 1 and pair[1]), *wide),
    )


def _bad_words(model: Model, words: list[str]) -> tuple[tuple[int, ...], ...]:
    bare = [word.lstrip(" ") or word for word in words]
    spellings = {spelling for word in bare for spelling in (word, f" {word}")}
    encoded = {tuple(model.tokenizer.encode_continuation(each)) for each in spellings} - {()}
    model.check_ids((token for word in encoded for token in word), "bad_words")
    return tuple(sorted(encoded))


def _processors(model: Model, fields: GenerationFields) -> tuple[tuple[str, str], ...]:
    chosen = [(e, {}) if isinstance(e, str) else (e.name, e.args) for e in fields.logits_processors]
    for name, _ in chosen:
        if name not in (known := model.config.logits_processors):
            problem = f"Model '{model.name}' has no logits processor '{shorten(name)}'"
            raise ApiError(f"{problem}. It has: {', '.join(known) or 'none'}.", "logits_processors")
    return tuple((name, json.dumps(arguments)) for name, arguments in chosen)
