"""The images of a chat request."""

import asyncio

from tokenport.api.messages import image_urls
from tokenport.api.requests import ChatRequest
from tokenport.config import Config
from tokenport.errors import ApiError, over_limit
from tokenport.generation.model import Model
from tokenport.media.fetch import fetch
from tokenport.media.images import Picture, read_picture


async def read_pictures(model: Model, request: ChatRequest, config: Config) -> list[Picture]:
    if not (urls := image_urls(request.messages)):
        return []
    _check_request(model, request, list(urls))
    pictures: list[Picture] = []
    # One at a time, so that a request holds one decoded image at most.
    for param, url in urls.items():
        data = await fetch(url, param, config)
        pictures.append(await asyncio.to_thread(read_picture, data, param, config.limits))
        # Every choice carries its own copy to the engine.
        total = request.candidates * sum(len(each.data) for each in pictures)
        if total > (limit := config.limits.max_image_bytes * config.limits.max_images):
            what = f"Over all its choices, this request has {total} bytes of images"
            raise over_limit(what, "max_images times max_image_bytes", limit, "messages")
    return pictures


def _check_request(model: Model, request: ChatRequest, params: list[str]) -> None:
    if not model.text.has_vision:
        message = f"Model '{model.name}' takes no images."
        raise ApiError(message, params[0], code="unsupported_parameter")
    if len(params) > (limit := model.limits.max_images):
        raise over_limit(f"messages has {len(params)} images", "max_images", limit, "messages")
    for name in ("truncate_prompt_tokens", "prompt_logprobs"):
        if getattr(request, name) is not None:
            raise ApiError(f"{name} cannot go with images.", name, code="unsupported_parameter")
