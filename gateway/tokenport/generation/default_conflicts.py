"""Finds a model's defaults that would fail every request which leaves them as they are."""

from collections.abc import Iterator

from tokenport.config.checks import ConfigError
from tokenport.config.schema import Config, Limits, ModelConfig
from tokenport.errors import ApiError
from tokenport.generation.beam.strategy import resolve_strategy
from tokenport.generation.limits import check_alternatives
from tokenport.params.sampling_fields import GenerationFields


def default_conflicts(config: Config) -> Iterator[ConfigError]:
    for name, model in config.models.items():
        try:
            _check(model, config.limits)
        except ApiError as error:
            yield ConfigError(("models", name, "defaults"), error.message)


def _check(model: ModelConfig, limits: Limits) -> None:
    defaults, plain = model.defaults, GenerationFields()
    fields = resolve_strategy(plain, plain.with_defaults(defaults))
    check_alternatives(defaults.alternatives, limits, "logprobs")
    if fields.num_beams > limits.max_beams:
        raise ApiError(f"num_beams is above limits.max_beams ({limits.max_beams}).")
    takes_several_passes = (
        fields.num_beams > 1 or fields.penalty_alpha or fields.guidance_scale != 1
    )
    for name in ("return_sampling_mask", "return_routed_experts"):
        if getattr(defaults, name) and takes_several_passes:
            raise ApiError(f"{name} cannot go with num_beams, penalty_alpha or guidance_scale.")
    if model.context_length and fields.min_tokens >= model.context_length:
        raise ApiError("min_tokens leaves no room for a prompt in context_length.")
    if (allowed := fields.allowed_token_ids) and set(allowed) <= set(fields.suppress_tokens or ()):
        raise ApiError("suppress_tokens bans all of allowed_token_ids.")
