"""The one way in which a model's processor is called, for the gateway and for a local engine.

It imports transformers as it is used, so only child processes may use it.
"""

import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from tokenport_adapters.protocol import Media, MediaKind, VideoFrames

_SAMPLING_OPTIONS = ("fps", "num_frames")
# Their chat method samples frames, although their video processor's default is not to.
_ALWAYS_SAMPLE = {"SmolVLMProcessor"}
# They cut even a small image into tiles, and list all of a prompt's tiles along one axis.
_LOW_DETAIL = {
    name: {"do_image_splitting": False} for name in ("Idefics3Processor", "SmolVLMProcessor")
}
TILE_AXIS = 1


class MediaProcessor:
    """A model's processor, with the `processor_options` of its config."""

    def __init__(self, source: str, options: Mapping[str, Any], **origin: Any) -> None:
        from transformers import AutoProcessor

        self._processor = AutoProcessor.from_pretrained(source, **origin)
        self._name, self._options = type(self._processor).__name__, options
        self.tokenizer = self._processor.tokenizer
        self.features = getattr(self._processor, "feature_extractor", None)

    def token(self, kind: MediaKind) -> str | None:
        """Return the text that the processor replaces for such an input, if it takes any."""
        reader = "feature_extractor" if kind == "audio" else f"{kind}_processor"
        token = getattr(self._processor, f"{kind}_token", None)
        return str(token) if token and getattr(self._processor, reader, None) else None

    def placeholder(self, kind: MediaKind) -> str:
        token, start = self.token(kind), getattr(self._processor, "vision_start_token", None)
        assert token
        # Qwen3-VL also replaces the tokens around a video, since it writes them around each frame.
        is_wrapped = kind == "video" and start
        return f"{start}{token}{self._processor.vision_end_token}" if is_wrapped else token

    def low_detail_options(self) -> dict[str, Any]:
        """Return what must change in the processor's settings for `detail: low`."""
        given = self._options_for("images_kwargs")
        return {
            name: value
            for name, value in _LOW_DETAIL.get(self._name, {}).items()
            if given.get(name, getattr(self._processor.image_processor, name)) != value
        }

    def choose_frames(self, video: VideoFrames) -> list[int]:
        """Return the indices of the frames that `apply_chat_template` would take of a video."""
        reader, given = self._processor.video_processor, self._options_for("videos_kwargs")
        is_asked = any(given.get(name) is not None for name in _SAMPLING_OPTIONS)
        has_own = self._name in _ALWAYS_SAMPLE and (reader.fps or reader.num_frames)
        if not given.get("do_sample_frames", is_asked or has_own or reader.do_sample_frames):
            return list(range(video.total))
        settings = {name: getattr(reader, name) for name in _SAMPLING_OPTIONS} | given
        chosen = reader.sample_frames(metadata=_metadata(video), **settings)
        return [min(int(index), video.total - 1) for index in chosen]

    def __call__(self, media: Sequence[Media], **more: Any) -> Any:
        """Return the processor's output for these inputs, whose `options` must be equal."""
        own, options = json.loads(media[0].options or "{}"), dict(self._options)
        of_kind = {kind: [x for x in media if x.kind == kind] for kind in {x.kind for x in media}}
        if images := of_kind.get("image"):
            options["images"] = [[Image.open(BytesIO(each.data)) for each in images]]
            options = _overridden(options, "images_kwargs", own)
        if sounds := of_kind.get("audio"):
            options["audio"] = [np.frombuffer(each.data, "<f4").copy() for each in sounds]
            rate = {"sampling_rate": self.features.sampling_rate}  # type: ignore[union-attr]
            options = _overridden(options, "audio_kwargs", rate)
        if videos := [(each.data, each.video) for each in media if each.video]:
            options["videos"] = [[_frames(*each) for each in videos]]
            metadata = [[_metadata(video) for _, video in videos]]
            chosen = {"do_sample_frames": False, "video_metadata": metadata}
            options = _overridden(options, "videos_kwargs", chosen) | {"return_tensors": "pt"}
        text = "".join(self.placeholder(each.kind) for each in media)
        return self._processor(text=[text], **options | {"add_special_tokens": False} | more)

    def _options_for(self, group: str) -> dict[str, Any]:
        flat = {name: x for name, x in self._options.items() if not name.endswith("_kwargs")}
        return {**flat, **self._options.get(group, {})}


def _overridden(options: dict[str, Any], group: str, values: dict[str, Any]) -> dict[str, Any]:
    """Set the values for one kind of input. A processor refuses a name that it is given twice."""
    flat = {name: value for name, value in options.items() if name not in values}
    return {**flat, group: {**options.get(group, {}), **values}} if values else options


def _frames(data: bytes, video: VideoFrames) -> Any:
    # A tensor with the channels first leaves no doubt about a frame that is 3 pixels high.
    import torch

    frames = np.frombuffer(data, np.uint8).reshape(-1, video.height, video.width, 3)
    return torch.from_numpy(frames.transpose(0, 3, 1, 2).copy())


def _metadata(video: VideoFrames) -> Any:
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        total_num_frames=video.total,
        fps=video.fps,
        width=video.width,
        height=video.height,
        duration=video.seconds,
        frames_indices=list(video.indices) or None,
    )
