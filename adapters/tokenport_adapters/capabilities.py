"""The features that a job needs of an engine, each named after the request field that needs it."""

from msgspec.structs import replace

from tokenport_adapters.protocol import Job, Sampling

__all__ = ["CAPABILITIES", "needs"]

_NEUTRAL = Sampling()
# Every engine takes a temperature, so it is no capability.
_SAMPLING = tuple(name for name in Sampling.__struct_fields__ if name != "temperature")
_MEDIA = {"image": "image_url", "audio": "input_audio", "video": "video_url"}

RESUMING = frozenset({"resume", "resume+penalty", "resume+grammar"})
"""The capabilities to continue after `Job.output`, also under rules that tell it from the prompt.
"""

_FOR_TRAINERS = (
    *("logprob_token_ids", "prompt_logprob_token_ids"),
    *("return_sampling_mask", "return_routed_experts"),
)

_TENSORS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")

NEVER_APPROXIMATE = RESUMING | {
    *_TENSORS,
    *_FOR_TRAINERS,
    *("image_url", "input_audio", "video_url"),
    "embeddings",
    "transcriptions",
    "include_prompt",
    "lora",
    "encoder_decoder",
    "penalty_alpha",
}
"""The capabilities that are never waived: without one, the engine would answer another question."""

CAPABILITIES = frozenset(
    {
        *_SAMPLING,
        *_TENSORS,
        *RESUMING,
        *_FOR_TRAINERS,
        "structured_outputs",
        *("image_url", "input_audio", "video_url"),
        "embeddings",
        "pooling",
        "transcriptions",
        "dense",
        "include_prompt",
        "lora",
        "encoder_decoder",
        "eos_token_id",
        "seed",
        "ignore_eos",
        "stop_token_ids",
        "cache_salt",
        "return_token_ids",
        "logprobs",
        "top_logprobs",
        "logprobs_mode=temperature",
        "logprobs_mode=processed",
        "prompt_logprobs",
        "prompt_logprobs+temperature",
        "next",
    }
)


def needs(job: Job) -> set[str]:
    """Return the capabilities that the job needs to be answered right. Neutral values need none."""
    scoring, sampling = job.scoring, job.sampling
    wanted = {
        "embeddings": job.pooling,
        "pooling": job.pooling and not job.pooling.is_own,
        "transcriptions": job.speech,
        "dense": job.pooling and job.pooling.before_dense,
        "include_prompt": job.pooling and job.pooling.skip,
        "lora": job.lora,
        "encoder_decoder": job.encoder,
        "eos_token_id": not job.has_own_eos,
        "structured_outputs": job.grammar,
        "seed": job.seeded,
        "ignore_eos": job.ignore_eos,
        "stop_token_ids": job.stop_token_ids,
        "cache_salt": job.cache_salt,
        "return_token_ids": job.needs_ids,
        "logprobs": job.logprobs is not None,
        "top_logprobs": job.logprobs or (scoring and scoring.top),
        f"logprobs_mode={job.logprobs_mode}": job.logprobs_mode != "raw",
        "prompt_logprobs": scoring and scoring.start < len(job.prompt),
        "prompt_logprobs+temperature": scoring and scoring.temperature != 1,
        "next": scoring and scoring.next,
        "logprob_token_ids": job.chosen_ids,
        "prompt_logprob_token_ids": scoring and scoring.chosen,
        "return_sampling_mask": job.with_masks,
        "return_routed_experts": job.experts_from is not None,
        "resume": job.output,
        "resume+grammar": job.output and job.grammar,
        "resume+penalty": job.output and (sampling.frequency_penalty or sampling.presence_penalty),
    }
    if asked := job.tensors:
        parts = asked.scores, asked.logits, asked.hidden_layers, asked.attention_layers
        wanted |= zip(_TENSORS, parts, strict=True)
    wanted |= {_MEDIA[each.kind]: True for each in job.media}
    return changed_fields(sampling) | {name for name, needed in wanted.items() if needed}


def changed_fields(sampling: Sampling) -> set[str]:
    """Return the names of the sampling fields, other than temperature, that are not neutral."""
    if replace(sampling, temperature=1.0) == _NEUTRAL:
        return set()
    return {name for name in _SAMPLING if getattr(sampling, name) != getattr(_NEUTRAL, name)}
