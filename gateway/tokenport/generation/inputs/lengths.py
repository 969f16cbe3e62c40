"""Fits a prompt, and the fields that count tokens, into the model's context."""

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.generation.inputs.prompts import Prompt, check_fits, too_long
from tokenport.models.model import Model
from tokenport.params.sampling_fields import GenerationFields
from tokenport_adapters.protocol import Job


def truncate(model: Model, prompt: Prompt, request: GenerationFields) -> Prompt:
    keep = request.truncate_prompt_tokens
    if keep == -1:
        reply = 1 if request.max_tokens is None else request.max_tokens
        keep = model.context_length - (reply if model.decoder_start is None else 0)
    if keep and len(prompt.ids) > keep > 0:
        prompt = Prompt(prompt.ids[-keep:], prompt.param)
    check_fits(model, prompt.ids, prompt.param)
    return prompt


def with_lengths(
    model: Model,
    job: Job,
    param: str,
    request: GenerationFields,
    fields: GenerationFields,
    default: int,
) -> Job:
    """Set a job's max_tokens and min_tokens. The request's must fit, while a default shrinks."""
    length = len(job.prompt)
    min_length = (request if "min_tokens" in request.model_fields_set else fields).min_length
    fewest = max(fields.min_tokens, min_length - length)
    if (most := _requested_max_tokens(model, job, param, request)) is None:
        if (room := model.context_length - length) == 0:
            problem = f"has {length} tokens and leaves no room for a reply"
            raise too_long(model, param, length + 1, problem)
        if fields.max_tokens is None and (fields.max_length or 0) > length:
            default = (fields.max_length or 0) - length
        most = min(max(default if fields.max_tokens is None else fields.max_tokens, fewest), room)
    for name, asked in (
        ("min_tokens", request.min_tokens),
        ("min_length", request.min_length - length),
    ):
        if asked > most:
            raise ApiError(
                f"{name} asks for {asked} tokens, but at most {most} can be sampled.", name
            )
    _check_forced_positions(request, length, most)
    if fewest != job.sampling.min_tokens:
        job = replace(job, sampling=replace(job.sampling, min_tokens=fewest))
    return replace(job, max_tokens=most)


def _check_forced_positions(request: GenerationFields, length: int, most: int) -> None:
    taken = {length + most - 1} if request.forced_eos_token_id is not None else set()
    taken |= {length} if request.forced_bos_token_id is not None else set()
    for position, _ in request.forced_decoder_ids:
        if position in taken:
            message = f"forced_decoder_ids names position {position}, which is already forced."
            raise ApiError(message, "forced_decoder_ids")
        taken.add(position)
        if not length <= position < length + most:
            span = f"this output has positions {length} to {length + most - 1}"
            message = f"forced_decoder_ids names position {position}, but {span}."
            raise ApiError(message, "forced_decoder_ids")


def _requested_max_tokens(
    model: Model, job: Job, param: str, request: GenerationFields
) -> int | None:
    length, most, name = len(job.prompt), request.max_tokens, "max_tokens"
    if request.max_length is not None:
        if request.max_length <= length:
            problem = f"max_length is {request.max_length}, and counts the {length} tokens before"
            raise ApiError(f"{problem} the output. Raise it, or use max_tokens.", "max_length")
        if most is None or request.max_length - length < most:
            most, name = request.max_length - length, "the room under max_length"
    if most is not None and length + most > model.context_length:
        if request.fits_max_tokens:
            return (model.context_length - length) or None
        before = "starts the decoder with 1 token" if job.encoder else f"has {length} tokens"
        problem = f"{before} and {name} is {most}, together {length + most}"
        raise too_long(model, param, length + most, problem)
    return most
