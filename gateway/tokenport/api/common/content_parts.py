"""The parts of a chat message's content: text, images, sounds and videos."""

from typing import Any, Literal, get_args

from pydantic import Field, model_validator

from tokenport.errors import shorten
from tokenport.media.kinds import MediaSource
from tokenport.params.field_types import Ignored
from tokenport.params.validation import Fields, refusal
from tokenport_adapters.protocol import MediaKind

ImageDetail = Literal["auto", "low", "high", "original"]
_PartType = Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url"]
_TYPES = get_args(_PartType)
_KINDS: dict[str, MediaKind] = {
    "image_url": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
}


class MediaUrl(Fields):
    url: str
    """A `data:` URL, or one on a host that the config lists."""


class ImageUrl(MediaUrl):
    detail: ImageDetail = "auto"
    """`low` shrinks the image to fit 512 x 512. With any other, the model's processor gets all."""


class InputAudio(Fields):
    data: str
    """A sound file as base64."""
    format: str | None = Field(None, max_length=32)
    """The file's own header decides how it is read."""

    @property
    def url(self) -> str:
        return self.data if self.data.startswith("data:") else f"data:;base64,{self.data}"


class ContentPart(Fields):
    type: _PartType
    image_url: ImageUrl | None = None
    input_audio: InputAudio | None = None
    audio_url: MediaUrl | None = None
    video_url: MediaUrl | None = None
    text: str = ""
    refusal: str = ""
    cache_control: Any = None
    prompt_cache_breakpoint: Ignored = None

    @model_validator(mode="before")
    @classmethod
    def _known_kind(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(kind := data.get("type"), str):
            if kind not in _TYPES:
                known = ", ".join(_KINDS)
                message = f"only text, {known} parts are available, not '{shorten(kind)}'"
                raise refusal("type", message, "unsupported_parameter")
            if data.get(kind) is None:
                raise refusal(kind, "is required")
        return data

    def media_source(self, place: str) -> MediaSource | None:
        if not (kind := _KINDS.get(self.type)):
            return None
        given = getattr(self, self.type)
        is_low = kind == "image" and given.detail == "low"
        return MediaSource(kind, given.url, f"{place}.{self.type}", is_low)

    def for_template(self) -> dict[str, str]:
        if not (kind := _KINDS.get(self.type)):
            return {"type": "text", "text": self.text or self.refusal}
        # Qwen2-Audio's template knows a sound only by this key.
        return {"type": kind, "audio": ""} if kind == "audio" else {"type": kind}
