"""Validation and decoding of sound, so that every engine hears the same samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from tokenport.config.schema import Limits
from tokenport.errors import over_limit
from tokenport.media.kinds import bad_media

_MAX_RATE = 768_000
_MAX_CHANNELS = 8
# A program that writes to a pipe states a huge size, and some miscount the header's own bytes.
_UNKNOWN_WAV_SIZE, _WAV_SLACK = 0x7FFF0000, 64
_PCM = "u8 s16le s16be s24le s24be s32le s32be f32le f32be f64le f64be alaw mulaw"
_CODECS = "mp3float mp2 flac vorbis opus libopus aac alac adpcm_ms adpcm_ima_wav gsm_ms"
# Playlists and other formats that name further files are left out, and no protocol is allowed.
# Without their codecs, pictures in the file are not decoded while it is probed.
_FFMPEG_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join([*_CODECS.split(), *(f"pcm_{name}" for name in _PCM.split())]),
}


@dataclass(frozen=True, slots=True)
class InputSound:
    """A validated sound from a request, in mono."""

    samples: NDArray[np.float32]
    rate: int
    param: str
    """The request field that the sound came from, for error messages."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


def read_sound(data: bytes, param: str, rate: int, limits: Limits) -> InputSound:
    """Decode a file's first audio stream to the mean of its channels, at `rate` samples a second.

    It blocks, so call it off the event loop.
    """
    if len(data) > limits.max_audio_bytes:
        what = f"{param} has {len(data)} bytes"
        raise over_limit(what, "max_audio_bytes", limits.max_audio_bytes, param)
    if not data:
        raise bad_media("audio", param, "is empty")
    try:
        file = av.open(
            BytesIO(data), "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError):
        why = "is not a whole WAV, MP3, FLAC, Ogg, MP4 or WebM file"
        raise bad_media("audio", param, why) from None
    try:
        with file:
            pieces = list(_to_mono(_frames(file, param, limits), rate))
    except (av.FFmpegError, OSError, ValueError) as error:
        why = f"is damaged: {getattr(error, 'strerror', error)}"
        raise bad_media("audio", param, why) from None
    if not pieces:
        raise bad_media("audio", param, "has no samples")
    if _is_cut_wav(data):
        raise bad_media("audio", param, "is cut short: it has fewer bytes than its header says")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise bad_media("audio", param, "has samples that are not finite")
    return InputSound(samples, rate, param)


def _is_cut_wav(data: bytes) -> bool:
    """FFmpeg reads such a file as far as it goes, and says nothing."""
    stated = int.from_bytes(data[4:8], "little")
    return data[:4] == b"RIFF" and len(data) + _WAV_SLACK < stated < _UNKNOWN_WAV_SIZE


def _frames(file: InputContainer, param: str, limits: Limits) -> Iterator[av.AudioFrame]:
    """Yield the decoded frames, for as long as they stay within the limits."""
    if not file.streams.audio:
        raise bad_media("audio", param, "has no audio stream")
    stream = file.streams.audio[0]
    codec = stream.codec_context
    if codec is None or codec.name not in _FFMPEG_OPTIONS["codec_whitelist"].split(","):
        raise bad_media("audio", param, "is in a codec that is not supported")
    if stream.duration and stream.time_base:
        _check_length(float(stream.duration * stream.time_base), param, limits)
    elif file.duration:
        _check_length(file.duration / av.time_base, param, limits)
    count, first = 0, None
    for frame in file.decode(stream):
        shape = frame.sample_rate, frame.layout.nb_channels, frame.format.name
        first = first or shape
        if shape != first:
            raise bad_media("audio", param, "changes its sample rate or its channels part-way")
        if not 0 < frame.sample_rate <= _MAX_RATE or frame.layout.nb_channels > _MAX_CHANNELS:
            most = f"{_MAX_CHANNELS} channels and {_MAX_RATE} Hz"
            why = f"has {shape[1]} channels at {shape[0]} Hz; the most is {most}"
            raise bad_media("audio", param, why)
        # The header's length may be wrong or missing.
        count += frame.samples
        _check_length(count / frame.sample_rate, param, limits)
        yield frame


def _to_mono(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    # FFmpeg's own downmix would be 3 dB louder than the mean, which models' loaders take.
    resampler = av.AudioResampler("flt", rate=rate)
    for frame in frames:
        frame.pts = None
        yield from map(_mean_of_channels, resampler.resample(frame))
    yield from map(_mean_of_channels, resampler.resample(None))


def _mean_of_channels(frame: av.AudioFrame) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        return np.asarray(frame.to_ndarray().reshape(frame.samples, -1).mean(1), np.float32)


def _check_length(seconds: float, param: str, limits: Limits) -> None:
    if seconds > limits.max_audio_seconds:
        what = f"{param} lasts {seconds:.2f} seconds or more"
        raise over_limit(what, "max_audio_seconds", limits.max_audio_seconds, param)
