"""Fetches and checks the images, sounds and videos of a request."""

from collections import Counter
from collections.abc import Sequence

from tokenport.config.schema import Config
from tokenport.errors import ApiError, over_limit
from tokenport.media.kinds import KINDS, InputMedia, MediaSource
from tokenport.media.loader import MediaLoader, takes_none
from tokenport.models.model import Model
from tokenport.params.sampling_fields import GenerationFields


async def read_media(
    model: Model,
    prompts: Sequence[tuple[Sequence[MediaSource], int]],
    config: Config,
    field: str | None = None,
) -> list[list[InputMedia]]:
    """Return each prompt's media, given its sources and how many sequences it makes.

    An error about several inputs names `field`, or else the field that they are in.
    """
    for sources, _ in prompts:
        _check_prompt(model, sources, field)
    media: list[list[InputMedia]] = [[] for _ in prompts]
    loader = MediaLoader(model.name, model.processor, config)
    total, limit = 0, config.limits.max_image_bytes * config.limits.max_images
    for own, (sources, sequences) in zip(media, prompts, strict=True):
        # One at a time, so that a request decodes one file at most.
        for source in sources:
            own.append(await loader.load(source))
            _check_mix(model, own, source)
            # Every sequence carries its own copy to a remote engine, and those take only images.
            total += sequences * len(own[-1].data) * (source.kind == "image")
            if total > limit:
                what = f"Over all its choices, this request has {total} bytes of images"
                param = field or _field_of(source)
                raise over_limit(what, "max_images times max_image_bytes", limit, param)
    return media


def check_fields(fields: GenerationFields, sources: Sequence[MediaSource]) -> None:
    if sources and fields.truncate_prompt_tokens is not None:
        message = f"truncate_prompt_tokens cannot go with {KINDS[sources[0].kind].plural}."
        raise ApiError(message, "truncate_prompt_tokens", code="unsupported_parameter")


def _check_prompt(model: Model, sources: Sequence[MediaSource], field: str | None) -> None:
    for kind, count in Counter(each.kind for each in sources).items():
        first, rules = next(each for each in sources if each.kind == kind), KINDS[kind]
        can_take = model.text.has_audio if kind == "audio" else model.text.has_vision
        if not can_take or model.decoder_start is not None:
            raise takes_none(model.name, first)
        if count > (limit := getattr(model.limits, rules.max_count)):
            param = field or _field_of(first)
            raise over_limit(f"{param} has {count} {rules.plural}", rules.max_count, limit, param)


def _check_mix(model: Model, media: list[InputMedia], source: MediaSource) -> None:
    """Refuse two kinds that share one input of the model, where one would replace the other."""
    last = media[-1]
    for each in media:
        if each.kind != last.kind and each.expansion.soft_token == last.expansion.soft_token:
            kinds = f"{KINDS[each.kind].plural} or {KINDS[last.kind].plural}"
            message = f"Model '{model.name}' takes {kinds} in one prompt, but not both."
            raise ApiError(message, source.param, code="unsupported_parameter")


def _field_of(source: MediaSource) -> str:
    return source.param.partition("[")[0]
