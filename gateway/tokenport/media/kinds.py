"""What differs between images, sounds and videos on their one way to the engine."""

from typing import NamedTuple

from msgspec import Struct

from tokenport.errors import ApiError, ErrorCode
from tokenport_adapters._common.media_questions import Expansion
from tokenport_adapters.protocol import MediaKind, VideoFrames


class KindRules(NamedTuple):
    """One kind's words, and the names of its limits in the config."""

    plural: str
    code: ErrorCode
    max_count: str
    max_bytes: str
    timeout: str


KINDS: dict[MediaKind, KindRules] = {
    "image": KindRules("images", "invalid_image", "max_images", "max_image_bytes", "image_timeout"),
    "audio": KindRules("sounds", "invalid_audio", "max_audios", "max_audio_bytes", "audio_timeout"),
    "video": KindRules("videos", "invalid_video", "max_videos", "max_video_bytes", "video_timeout"),
}


class MediaSource(Struct, frozen=True):
    """An image, a sound or a video as a request names it."""

    kind: MediaKind
    url: str
    param: str
    """The input's place in the request."""
    is_low_detail: bool = False

    @property
    def identity(self) -> str:
        return f"low {self.url}" if self.is_low_detail else self.url


class InputMedia(Struct, frozen=True):
    """A decoded input, with the tokens that stand for it."""

    kind: MediaKind
    content_type: str
    data: bytes
    digest: str
    expansion: Expansion
    video: VideoFrames | None = None


def bad_media(kind: MediaKind, param: str, why: str) -> ApiError:
    return ApiError(f"{param} {why}.", param, code=KINDS[kind].code)
