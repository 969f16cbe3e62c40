"""Resolves a request's fields into jobs, so that no engine's own default can matter."""

import secrets
import struct
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from tokenport.errors import ApiError, over_limit
from tokenport.generation.beam.search import first_beam_job
from tokenport.generation.beam.strategy import (
    BeamSearchParams,
    beam_search_params,
    is_set,
    resolve_strategy,
)
from tokenport.generation.inputs.lengths import truncate, with_lengths
from tokenport.generation.inputs.prompts import Prompt, text_prompt, too_long, with_bos
from tokenport.generation.limits import check_entries, check_sequences
from tokenport.generation.plan import OutputOptions, Plan, PlanFields
from tokenport.generation.sampling_params import id_set, resolve_sampling
from tokenport.generation.tensors import check_tensor_size, tensor_request
from tokenport.models.model import Model
from tokenport.params.sampling_fields import GenerationFields
from tokenport.text.budget import charge_budget
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.capabilities import changed_fields
from tokenport_adapters.protocol import Grammar, Job, LogprobsMode, Sampling

# A longer output is streamed from the engine in any case, so that the deadlines see it advance.
_SHORT_OUTPUT = 32
# Every job carries the hints to its engine, so long stop strings are left out of them.
_MAX_STOP_HINT = 64


class ResolvedFields(Struct, frozen=True):
    """What follows from a request's sampling fields alone, whatever its prompts and outputs."""

    fields: GenerationFields
    eos_ids: tuple[int, ...]
    sampling: Sampling
    beam_search: BeamSearchParams | None


def resolve_fields(model: Model, request: GenerationFields) -> ResolvedFields:
    charge_budget()
    fields = resolve_strategy(request, request.with_defaults(model.defaults))
    model.check_ids(fields.stop_token_ids, "stop_token_ids")
    model.check_ids([fields.bos_token_id or 0], "bos_token_id")
    given = fields.eos_token_id
    eos_ids = model.text.eos_ids if given is None else id_set(model, given, "eos_token_id")
    sampling = resolve_sampling(model, fields, eos_ids)
    return ResolvedFields(fields, eos_ids, sampling, beam_search_params(model, fields))


def prepare(
    model: Model,
    prompts: Iterable[Prompt],
    request: GenerationFields,
    output: OutputOptions,
    default_max_tokens: int,
    resolved: ResolvedFields | None = None,
) -> Plan:
    """Validate a request against its model, and make a job for each choice of each prompt.

    Calls for one `request` can share its `resolved` fields, which may be large.
    """
    resolved = resolved or resolve_fields(model, request)
    fields, beam_search = resolved.fields, resolved.beam_search
    template = _job_template(model, resolved, output)
    _check_output_options(model, fields, output, template)
    needs_stream = output.stream or output.abortable or fields.stop or fields.max_time is not None
    fitted, jobs, beam_jobs = [], [], []
    for whole in prompts:
        prompt = truncate(model, with_bos(whole, fields.bos_token_id), request)
        fitted.append(_with_text(model, prompt) if output.prompt_text else prompt)
        job = _with_prompt(model, template, prompt, fields.bos_token_id)
        job = with_lengths(model, job, prompt.param, request, fields, default_max_tokens)
        job = replace(job, at_once=job.max_tokens <= _SHORT_OUTPUT and not needs_stream)
        if job.experts_from is not None:
            _check_experts_fit(job, job.experts_from)
        if fields.guidance_scale != 1:
            job = _with_negative(model, job, fields)
        jobs += [
            replace(job, seed=seed) for seed in _seeds(fields.seed, prompt.ids, fields.candidates)
        ]
        if beam_search:
            _check_forced_words_fit(beam_search, job)
            beam_jobs += [first_beam_job(job, beam_search, model.vocab_size)] * beam_search.beams
            check_sequences(len(beam_jobs), model.limits, "num_beams")
    check_entries(jobs, model.limits)
    if template.tensors:
        check_tensor_size(model, jobs)
    kept = PlanFields.of(fields)
    return Plan(fitted, jobs, kept, output, beam_search=beam_search, beam_jobs=beam_jobs)


def _job_template(model: Model, resolved: ResolvedFields, output: OutputOptions) -> Job:
    fields, eos_ids, sampling = resolved.fields, resolved.eos_ids, resolved.sampling
    hidden = model.vocabulary.controls_outside(output.reply.spellings if output.reply else ())
    reads_controls = len(hidden) < len(model.vocabulary.control_ids)
    needs_logprobs = fields.keeps_the_best or output.is_recorded
    logprobs = 0 if needs_logprobs and output.logprobs is None else output.logprobs
    model.check_ids(output.chosen_ids, "logprob_token_ids")
    for row in output.prompt_chosen_ids:
        model.check_ids(row, "prompt_logprob_token_ids")
    hints = [] if output.stops_answer_only(fields) else fields.stops
    mode: LogprobsMode = "raw"
    if logprobs is not None:
        mode = _simplest_mode(fields.logprobs_mode, sampling, output.grammar)
    return Job(
        prompt=[],
        max_tokens=0,
        sampling=sampling,
        grammar=output.grammar,
        lora=output.lora,
        seeded=fields.seed is not None and sampling.temperature > 0,
        eos_ids=eos_ids,
        has_own_eos=eos_ids == model.text.eos_ids,
        stop_token_ids=tuple(fields.stop_token_ids),
        ignore_eos=fields.ignore_eos,
        logprobs=logprobs,
        logprobs_mode=mode,
        scoring=output.scoring,
        chosen_ids=output.chosen_ids,
        with_masks=output.masks,
        experts_from=output.experts_from,
        tensors=tensor_request(model, fields),
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        # A stream that is left unread must not pass for a silent one.
        max_delay=min(model.limits.max_stream_delay, model.limits.next_token_timeout / 4),
        stop_hints=tuple(stop for stop in hints if len(stop) <= _MAX_STOP_HINT),
        # A server that gives only text has already left the control tokens out of it.
        needs_ids=output.ids
        or output.is_recorded
        or reads_controls
        or not fields.skip_special_tokens,
    )


def _with_prompt(model: Model, template: Job, prompt: Prompt, bos: int | None) -> Job:
    if (start := model.decoder_start) is None:
        return replace(template, prompt=prompt.ids, media=prompt.media)
    if bos is not None and model.text.architecture.get("decoder_start_token_id") is None:
        start = bos
    return replace(template, prompt=[start], encoder=tuple(prompt.ids))


def _with_negative(model: Model, job: Job, fields: GenerationFields) -> Job:
    """Add the negative prompt, which as in transformers defaults to the prompt's last token."""
    ids, param = fields.negative_prompt_ids or job.prompt[-1:], "negative_prompt_ids"
    if fields.negative_prompt is not None:
        text, param = Text(fields.negative_prompt), "negative_prompt"
        ids = text_prompt(model, text, param, True, offsets=False, must_fit=True).ids
    model.check_ids(ids, param)
    if len(ids) + job.max_tokens > model.context_length:
        problem = f"has {len(ids)} tokens and max_tokens is {job.max_tokens}"
        raise too_long(model, param, len(ids) + job.max_tokens, problem)
    return replace(job, negative_prompt=tuple(ids))


def _check_output_options(
    model: Model, fields: GenerationFields, output: OutputOptions, job: Job
) -> None:
    """Refuse the outputs that the decoding strategy or the kind of model cannot give."""

    def refuse(names: Iterable[str], beside: str) -> None:
        for name in names:
            if is_set(fields, name):
                raise ApiError(f"{name} cannot go with {beside}.", name)

    if grammar := output.grammar:
        if fields.ignore_eos or not model.text.eos_ids:
            why = "ignore_eos is true" if fields.ignore_eos else "this model has none"
            message = f"Under {grammar.field}, the output ends with an end token, but {why}."
            raise ApiError(message, grammar.field)
        forcing = ("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")
        refuse(
            ("num_beams", *forcing, *([] if job.has_own_eos else ["eos_token_id"])), grammar.field
        )
    if job.scoring:
        refuse(("num_beams", "penalty_alpha", "guidance_scale"), "the prompt's own logprobs")
    if output.stops_answer_only(fields):
        refuse(["num_beams"], "stop strings under stop_in_reasoning: false")
    if job.chosen_ids:
        refuse(("num_beams", "penalty_alpha"), "logprob_token_ids")
    if job.with_masks:
        refuse(("num_beams", "penalty_alpha", "guidance_scale"), "return_sampling_mask")
    if job.experts_from is not None:
        refuse(("num_beams", "penalty_alpha", "guidance_scale"), "return_routed_experts")
    if job.tensors:
        refuse(("num_beams", "penalty_alpha"), "output_scores, output_logits or a layer's outputs")
    if job.tensors and job.tensors.has_layers:
        refuse(["guidance_scale"], "output_hidden_states or output_attentions")
    if job.logprobs_mode != "raw":
        refuse(["num_beams"], f"logprobs_mode: {fields.logprobs_mode}; a beam's logprobs are raw")
    if model.decoder_start is not None:
        refuse(["guidance_scale"], "an encoder-decoder model")
        if job.scoring or output.echo:
            message = (
                "An encoder-decoder model's output does not continue its prompt, so that cannot "
                "be echoed or scored. To score an output, send continuations to /v1/logprobs."
            )
            param = "echo" if output.echo else "prompt_logprobs"
            raise ApiError(message, param, code="unsupported_parameter")
    if fields.penalty_alpha and fields.top_k > (limit := model.limits.max_beams):
        raise over_limit(
            f"With penalty_alpha, top_k is {fields.top_k}", "max_beams", limit, "top_k"
        )


def _check_experts_fit(job: Job, start: int) -> None:
    if not job.max_tokens:
        raise ApiError("return_routed_experts needs max_tokens of 1 or more.", "max_tokens")
    if start >= len(job.prompt):
        message = f"The experts cannot start at {start}: the prompt has {len(job.prompt)} tokens."
        raise ApiError(message, "routed_experts_prompt_start")


def _check_forced_words_fit(beam_search: BeamSearchParams, job: Job) -> None:
    if (needed := beam_search.pending.tokens_needed(())) > job.max_tokens:
        message = f"The forced words take {needed} tokens, but max_tokens is {job.max_tokens}."
        raise ApiError(message, "max_tokens")


def _simplest_mode(mode: LogprobsMode, sampling: Sampling, grammar: Grammar | None) -> LogprobsMode:
    """Return the simplest mode that gives the same numbers, so that more engines qualify."""
    if mode == "processed" and not (changed_fields(sampling) or grammar):
        mode = "temperature"
    if sampling.temperature == 0 or (mode == "temperature" and sampling.temperature == 1):
        return "raw"
    return mode


def _with_text(model: Model, prompt: Prompt) -> Prompt:
    if prompt.text is not None:
        return prompt
    text, offsets = model.tokenizer.decode(prompt.ids, final=False)
    return Prompt(prompt.ids, prompt.param, text, offsets, prompt.media)


def _seeds(seed: int | None, prompt: list[int], count: int) -> list[int]:
    """Return a seed for each choice, hashed with the prompt so that no two share randomness."""
    if seed is None:
        return [secrets.randbits(64) for _ in range(count)]
    key = blake2b(f"{seed}:".encode() + struct.pack(f"<{len(prompt)}I", *prompt)).digest()
    hashes = (blake2b(str(index).encode(), key=key, digest_size=8) for index in range(count))
    return [int.from_bytes(each.digest(), "little") for each in hashes]
