"""Resolves a request's fields into jobs, so that no engine's own default can matter."""

import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.generation.abort import Abort
from tokenport.generation.limits import check_entries
from tokenport.generation.model import Model
from tokenport.generation.prompts import Prompt, check_fits, too_long
from tokenport.sampling import GenerationFields
from tokenport.text.reply.shape import ReplyShape
from tokenport_adapters.capabilities import changed_fields
from tokenport_adapters.protocol import Grammar, Job, LogprobsMode, Sampling, Scoring

# A longer output is streamed from the engine in any case, so that the deadlines see it advance.
_SHORT_OUTPUT = 32


@dataclass(frozen=True, slots=True)
class Wanted:
    """What a route needs beside the text. A number counts alternatives; None means no logprobs."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    score_from: int = 1
    prompt_text: bool = False
    echo: bool = False
    ranks: bool = False
    ids: bool = False
    stream: bool = False
    abortable: bool = False
    grammar: Grammar | None = None
    lora: str = ""
    shape: ReplyShape | None = None
    """For a chat reply that may hold reasoning or tool calls."""


@dataclass(frozen=True, slots=True)
class Plan:
    prompts: list[Prompt]
    jobs: list[Job]
    """For each prompt in turn, `fields.candidates` of them."""
    fields: GenerationFields
    wanted: Wanted
    aborts: list[Abort] | None = None
    """One for each job."""

    def prompt_of(self, job_index: int) -> Prompt:
        return self.prompts[job_index // self.fields.candidates]


def prepare(
    model: Model,
    prompts: Iterable[Prompt],
    request: GenerationFields,
    wanted: Wanted,
    usual_max_tokens: int,
) -> Plan:
    fields = request.over(model.defaults)
    template = _job_template(model, fields, wanted, ranked=fields.candidates > fields.n)
    default = usual_max_tokens if fields.max_tokens is None else fields.max_tokens
    fitted, jobs = [], []
    for whole in prompts:
        prompt = _truncate(model, whole, request)
        max_tokens = _max_tokens(model, prompt, request.max_tokens, max(default, fields.min_tokens))
        _check_min_tokens(request, max_tokens)
        fitted.append(_with_text(model, prompt) if wanted.prompt_text else prompt)
        at_once = max_tokens <= _SHORT_OUTPUT and not (
            wanted.stream or wanted.abortable or fields.stop
        )
        job = replace(template, prompt=prompt.ids, media=prompt.media)
        job = replace(job, max_tokens=max_tokens, at_once=at_once)
        jobs += [
            replace(job, seed=seed) for seed in _seeds(fields.seed, prompt.ids, fields.candidates)
        ]
    check_entries(jobs, model.limits)
    return Plan(fitted, jobs, fields, wanted)


def _job_template(model: Model, fields: GenerationFields, wanted: Wanted, ranked: bool) -> Job:
    model.check_ids(fields.stop_token_ids, "stop_token_ids")
    sampling = _sampling(model, fields)
    if wanted.grammar and (fields.ignore_eos or not model.text.eos_ids):
        why = "ignore_eos is true" if fields.ignore_eos else "this model has none"
        message = f"Under {wanted.grammar.field}, the output ends with an end token, but {why}."
        raise ApiError(message, wanted.grammar.field)
    markers = wanted.shape.markers if wanted.shape else ()
    reads_controls = any(each in model.text.tokenizer.vocabulary.control_named for each in markers)
    logprobs = 0 if ranked and wanted.logprobs is None else wanted.logprobs
    return Job(
        prompt=[],
        max_tokens=0,
        sampling=sampling,
        grammar=wanted.grammar,
        lora=wanted.lora,
        seeded=fields.seed is not None and sampling.temperature > 0,
        eos_ids=model.text.eos_ids,
        stop_token_ids=tuple(fields.stop_token_ids),
        ignore_eos=fields.ignore_eos,
        logprobs=logprobs,
        logprobs_mode="raw"
        if logprobs is None
        else _plainest_mode(fields.logprobs_mode, sampling, wanted.grammar),
        scoring=None
        if wanted.prompt_logprobs is None
        else Scoring(wanted.score_from, wanted.prompt_logprobs, ranks=wanted.ranks),
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        # A server that gives only text has already left the control tokens out of it.
        needs_ids=wanted.ids or reads_controls or not fields.skip_special_tokens,
    )


def _sampling(model: Model, fields: GenerationFields) -> Sampling:
    biases = {int(token): bias for token, bias in fields.logit_bias.items()}
    model.check_ids(biases, "logit_bias")
    model.check_ids(fields.allowed_token_ids or (), "allowed_token_ids")
    sampling = Sampling(
        allowed_token_ids=tuple(sorted(set(fields.allowed_token_ids or ()))),
        bad_words=_bad_words(model, fields.bad_words),
        min_tokens=fields.min_tokens,
        logit_bias=tuple((token, bias) for token, bias in biases.items() if bias),
        repetition_penalty=fields.repetition_penalty,
        frequency_penalty=fields.frequency_penalty,
        presence_penalty=fields.presence_penalty,
        temperature=fields.temperature,
    )
    if fields.temperature == 0:
        # Greedy decoding comes before the filters, so they need nothing of the engine.
        return sampling
    return replace(
        sampling,
        min_p=fields.min_p,
        top_k=max(fields.top_k, 0),
        top_p=fields.top_p,
        typical_p=fields.typical_p,
        epsilon_cutoff=fields.epsilon_cutoff,
        eta_cutoff=fields.eta_cutoff,
    )


def _bad_words(model: Model, words: list[str]) -> tuple[tuple[int, ...], ...]:
    bare = [word.lstrip(" ") or word for word in words]
    spellings = {spelling for word in bare for spelling in (word, f" {word}")}
    encoded = {tuple(model.text.tokenizer.encode_continuation(each)) for each in spellings} - {()}
    model.check_ids((token for word in encoded for token in word), "bad_words")
    return tuple(sorted(encoded))


def _plainest_mode(mode: LogprobsMode, sampling: Sampling, grammar: Grammar | None) -> LogprobsMode:
    """The simplest mode that gives the same numbers, so that more engines can give them."""
    if mode == "processed" and not (changed_fields(sampling) or grammar):
        mode = "temperature"
    if sampling.temperature == 0 or (mode == "temperature" and sampling.temperature == 1):
        return "raw"
    return mode


def _truncate(model: Model, prompt: Prompt, request: GenerationFields) -> Prompt:
    keep = request.truncate_prompt_tokens
    if keep == -1:
        keep = model.context_length - (1 if request.max_tokens is None else request.max_tokens)
    if keep and len(prompt.ids) > keep > 0:
        prompt = Prompt(prompt.ids[-keep:], prompt.param)
    check_fits(model, prompt.ids, prompt.param)
    return prompt


def _max_tokens(model: Model, prompt: Prompt, explicit: int | None, default: int) -> int:
    """A number that the caller gave must fit; a default gives way to the prompt."""
    length = len(prompt.ids)
    room = model.context_length - length
    if explicit is not None and explicit > room:
        problem = f"has {length} tokens and max_tokens is {explicit}, together {length + explicit}"
        raise too_long(model, prompt.param, problem)
    if explicit is None and room == 0:
        raise too_long(model, prompt.param, f"has {length} tokens and leaves no room for a reply")
    return min(default, room) if explicit is None else explicit


def _check_min_tokens(request: GenerationFields, max_tokens: int) -> None:
    if request.min_tokens > max_tokens:
        message = f"min_tokens is {request.min_tokens}, but at most {max_tokens} can be sampled."
        raise ApiError(message, "min_tokens")


def _with_text(model: Model, prompt: Prompt) -> Prompt:
    if prompt.text is not None:
        return prompt
    text, offsets = model.text.tokenizer.decode(prompt.ids, final=False)
    return Prompt(prompt.ids, prompt.param, text, offsets, prompt.media)


def _seeds(seed: int | None, prompt: list[int], count: int) -> list[int]:
    """Hashed with the prompt and the choice, so that no two of them share their randomness."""
    if seed is None:
        return [secrets.randbits(64) for _ in range(count)]
    key = blake2b(f"{seed}:".encode() + struct.pack(f"<{len(prompt)}I", *prompt)).digest()
    hashes = (blake2b(str(index).encode(), key=key, digest_size=8) for index in range(count))
    return [int.from_bytes(each.digest(), "little") for each in hashes]
