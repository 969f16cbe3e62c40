"""Validation of video files, and decoding of the frames that a model takes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from io import BytesIO
from threading import Event

import av
import numpy as np
from av.container import InputContainer
from msgspec.structs import replace

from tokenport.config.schema import Limits
from tokenport.errors import ApiError, over_limit
from tokenport.media.kinds import bad_media
from tokenport_adapters.protocol import VideoFrames

_MAX_FPS = 240
_CODECS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg")
# Playlists and other formats that name further files are left out, and no protocol is allowed.
_FFMPEG_OPTIONS = {
    "format_whitelist": "mov,matroska,avi",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
}
# A decoder's own size for a frame is rounded up to whole blocks.
_DECODER_ROOM = 2


def probe_video(data: bytes, param: str, limits: Limits) -> VideoFrames:
    """Count a video's frames and check it against the limits, before it is decoded.

    It blocks, as `decode_frames` does, so call it off the event loop.
    """
    with _opened(data, param, limits) as (file, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        if width * height > limits.max_image_pixels:
            what = f"{param} has frames of {width} x {height} pixels"
            raise over_limit(what, "max_image_pixels", limits.max_image_pixels, param)
        if stream.duration and stream.time_base:
            _check_length(float(stream.duration * stream.time_base), param, limits)
        total, seconds = _measure(file, stream, param, limits)
        fps = stream.average_rate or stream.guessed_rate
    if not (total and (fps or seconds)):
        raise _bad(param, "has no frames")
    if not (width and height):
        raise _bad(param, "has frames that are damaged, or far past limits.max_image_pixels")
    # Where frames come at uneven times, a header may give only the fastest rate.
    if not fps or (seconds and abs(total / fps - seconds) > max(seconds / 50, 2 / fps)):
        fps = total / seconds
    _check_length(float(total / fps), param, limits)
    return VideoFrames(total, float(fps), float(total / fps), width, height)


def decode_frames(
    data: bytes, video: VideoFrames, param: str, limits: Limits, cancelled: Event
) -> tuple[bytes, VideoFrames]:
    """Return the frames of `video.indices`, upright and in RGB, and `video` with their size."""
    wanted, last = Counter(video.indices), max(video.indices)
    deadline, frames = time.monotonic() + limits.video_timeout, dict[int, bytes]()
    with _opened(data, param, limits) as (file, stream):
        # With more threads, FFmpeg does not report damage in the last frames.
        stream.codec_context.thread_count = 1
        for index, frame in enumerate(file.decode(stream)):
            if cancelled.is_set() or time.monotonic() > deadline:
                what = f"{param} takes more seconds to decode"
                raise over_limit(what, "video_timeout", limits.video_timeout, param)
            if frame.is_corrupt:
                raise _bad(param, f"is damaged at frame {index}")
            if (frame.width, frame.height) != (video.width, video.height):
                raise _bad(param, "changes its size part-way")
            if not index:
                turns = round(frame.rotation / 90)
            if index in wanted:
                frames[index] = np.rot90(frame.to_ndarray(format="rgb24"), turns).tobytes()
            if index == last:
                break
        else:
            raise _bad(param, f"is damaged: fewer than its {video.total} frames can be decoded")
    upright = replace(video, width=video.height, height=video.width) if turns % 2 else video
    return b"".join(frames[index] for index in video.indices), upright


@contextmanager
def _opened(
    data: bytes, param: str, limits: Limits
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # FFmpeg looks at the first frames as it opens a file, and they may be larger than it claims.
    bound = {"max_pixels": str(_DECODER_ROOM * limits.max_image_pixels)}
    try:
        file = av.open(
            BytesIO(data),
            "r",
            options=bound,
            container_options=_FFMPEG_OPTIONS,
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError, ValueError):
        raise _bad(param, "is not a whole MP4, MOV, WebM, Matroska or AVI file") from None
    try:
        with file:
            is_cover = av.stream.Disposition.attached_pic
            streams = [each for each in file.streams.video if not each.disposition & is_cover]
            if not streams:
                raise _bad(param, "has no video stream")
            codec = streams[0].codec_context
            if codec is None or codec.name not in _CODECS:
                raise _bad(param, "is not in H.264, H.265, VP8, VP9, AV1, MPEG-4 or Motion JPEG")
            codec.options = bound
            yield file, streams[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _bad(param, f"is damaged: {getattr(error, 'strerror', error)}") from None


def _measure(
    file: InputContainer, stream: av.VideoStream, param: str, limits: Limits
) -> tuple[int, Fraction]:
    """Return the stream's frames and seconds by its packets, since a header may lack or lie."""
    total, most = 0, _MAX_FPS * limits.max_video_seconds
    times, file_end = list[Fraction](), Fraction()
    for packet in file.demux():
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise _bad(param, "is cut short or damaged")
        start = (packet.pts if packet.pts is not None else packet.dts) or 0
        end = (start + (packet.duration or 0)) * packet.time_base
        file_end = max(file_end, end)
        if packet.stream is stream and not packet.is_discard:
            total, span = total + 1, [*times, start * packet.time_base, end]
            times = [min(span), max(span)]
            _check_length(float(times[1] - times[0]), param, limits)
            if total > most:
                what = f"{param} has frames for {total / _MAX_FPS:.2f} seconds at {_MAX_FPS} fps"
                raise over_limit(what, "max_video_seconds", limits.max_video_seconds, param)
    seconds = times[1] - times[0] if times else Fraction()
    allowed = max(Fraction(1, 2), 2 * seconds / max(total, 1))
    if file.duration and file.duration / av.time_base - file_end > allowed:
        raise _bad(param, "is cut short")
    return total, seconds


def _check_length(seconds: float, param: str, limits: Limits) -> None:
    if seconds > limits.max_video_seconds:
        what = f"{param} lasts {seconds:.2f} seconds or more"
        raise over_limit(what, "max_video_seconds", limits.max_video_seconds, param)


def _bad(param: str, why: str) -> ApiError:
    return bad_media("video", param, why)
