"""The one way of an image, a sound or a video: fetched, checked, decoded and given its tokens."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from threading import Event

import msgspec
from msgspec.structs import replace

from tokenport.config.schema import Config
from tokenport.errors import ApiError, over_limit
from tokenport.media.fetch import fetch
from tokenport.media.images import read_image
from tokenport.media.kinds import KINDS, InputMedia, MediaSource, bad_media
from tokenport.media.processor_client import ProcessorClient
from tokenport_adapters._common.media_questions import ProcessorFacts, TokensQuestion

# Decoding has threads of its own, so that long videos cannot keep bodies from being parsed.
_THREADS = ThreadPoolExecutor(min(max(os.cpu_count() or 1, 4), 16), "media")


class MediaLoader:
    """Loads one request's media, and holds them all together to the limits."""

    def __init__(self, model_name: str, processor: ProcessorClient, config: Config) -> None:
        self._model_name, self._processor, self._config = model_name, processor, config
        self._limits, self._cancelled = config.limits, Event()
        self._loaded: dict[tuple[str, str], InputMedia] = {}
        self._video_pixels, self._audio_seconds = 0, 0.0

    async def load(self, source: MediaSource) -> InputMedia:
        """Return the decoded input. One that the request names several times is read once."""
        if (key := (source.kind, source.identity)) not in self._loaded:
            data = await fetch(source.url, source.param, self._config, source.kind)
            if not data:
                raise bad_media(source.kind, source.param, "is empty")
            read = {"image": self._image, "audio": self._sound, "video": self._video}[source.kind]
            try:
                loop = asyncio.get_running_loop()
                self._loaded[key] = await loop.run_in_executor(_THREADS, read, data, source)
            except asyncio.CancelledError:
                self._cancelled.set()
                raise
        return self._loaded[key]

    def _image(self, data: bytes, source: MediaSource) -> InputMedia:
        image = read_image(data, source.param, self._limits, source.is_low_detail)
        self._facts(source)
        question = TokensQuestion("image", image.size, source.is_low_detail)
        return self._with_tokens(image.content_type, image.data, question, source)

    def _sound(self, data: bytes, source: MediaSource) -> InputMedia:
        # FFmpeg's libraries take 18 MB, which a gateway for text should not pay.
        from tokenport.media.sound import read_sound

        facts, limits, param = self._facts(source), self._limits, source.param
        sound = read_sound(data, param, facts.sampling_rate, limits)
        if facts.max_samples and len(sound.samples) > facts.max_samples:
            most = facts.max_samples / sound.rate
            why = f"lasts {sound.seconds:.2f} seconds, but this model hears at most {most:g}"
            raise bad_media("audio", param, why)
        self._audio_seconds += sound.seconds
        if self._audio_seconds > (limit := limits.max_audios * limits.max_audio_seconds):
            what = f"With {param}, this request has {self._audio_seconds:.2f} seconds of sound"
            raise over_limit(what, "max_audios times max_audio_seconds", limit, param)
        question = TokensQuestion("audio", samples=len(sound.samples))
        samples = sound.samples.astype("<f4", copy=False).tobytes()
        return self._with_tokens(f"audio/x-f32le;rate={sound.rate}", samples, question, source)

    def _video(self, data: bytes, source: MediaSource) -> InputMedia:
        from tokenport.media.video import decode_frames, probe_video

        limits, param = self._limits, source.param
        video = probe_video(data, param, limits)
        self._facts(source)
        video = replace(video, indices=self._processor.choose_frames(video, source))
        if not (count := len(video.indices)):
            raise bad_media("video", param, "has too few frames for the model's processor")
        taken = f"The model's processor takes {count} frames of {param}"
        if count > limits.max_video_frames:
            raise over_limit(taken, "max_video_frames", limits.max_video_frames, param)
        self._video_pixels += count * video.width * video.height
        if self._video_pixels > limits.max_video_pixels:
            what = f"{taken}, with which this request has {self._video_pixels} pixels of video"
            raise over_limit(what, "max_video_pixels", limits.max_video_pixels, param)
        frames, video = decode_frames(data, video, param, limits, self._cancelled)
        question = TokensQuestion("video", video=video)
        return self._with_tokens("video/x-rgb24", frames, question, source)

    def _facts(self, source: MediaSource) -> ProcessorFacts:
        if source.kind not in (facts := self._processor.facts(source)).kinds:
            raise takes_none(self._model_name, source)
        return facts

    def _with_tokens(
        self, content_type: str, data: bytes, question: TokensQuestion, source: MediaSource
    ) -> InputMedia:
        expansion, digest = self._processor.expansion(question, source), sha256(data)
        # The same bytes and ids mean something else at another frame rate, or in another shape.
        if question.video or expansion.options:
            digest.update(msgspec.msgpack.encode([question.video, expansion.options]))
        return InputMedia(
            source.kind, content_type, data, digest.hexdigest(), expansion, question.video
        )


def takes_none(model_name: str, source: MediaSource) -> ApiError:
    message = f"Model '{model_name}' takes no {KINDS[source.kind].plural}."
    return ApiError(message, source.param, code="unsupported_parameter")
