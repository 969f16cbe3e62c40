"""Decodes uploaded recordings, and bounds the memory that they take while they wait."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tokenport.errors import ApiError
from tokenport.generation.transcription.spectrogram import Spectrogram
from tokenport.routing.pool import Pool
from tokenport.text.speech_settings import SpectrogramSettings

# A long file takes seconds and hundreds of megabytes, so it leaves the shared threads alone.
_DECODERS = ThreadPoolExecutor(2, "recordings")


async def read_recording(file: bytes, settings: SpectrogramSettings, pool: Pool) -> Spectrogram:
    """Return a file's spectrogram. A model with no room for even one window refuses it unread."""

    def decode() -> Spectrogram:
        _check_room(settings.window_frames * settings.hop_length // settings.rate, pool)
        # FFmpeg's libraries are loaded only once there is sound.
        from tokenport.media.sound import read_sound

        return Spectrogram(read_sound(file, "file", settings.rate, pool.limits), settings)

    return await asyncio.get_running_loop().run_in_executor(_DECODERS, decode)


@contextmanager
def held_in_memory(sound: Spectrogram, pool: Pool) -> Iterator[None]:
    """Count a spectrogram against its model's limit, since a tiny file can make a large one."""
    _check_room(seconds := round(sound.frames * sound.frame_seconds), pool)
    pool.audio_seconds += seconds
    try:
        yield
    finally:
        pool.audio_seconds -= seconds


def _check_room(seconds: int, pool: Pool) -> None:
    held, limit = pool.audio_seconds, pool.limits.max_queued_audio_seconds
    # One recording always fits, or it would be told to try again for ever.
    if held and held + seconds > limit:
        raise ApiError(
            f"Model '{pool.model}' has {held} seconds of sound to transcribe, and this request "
            f"adds {seconds} or more, but the limit is {limit} "
            "(limits.max_queued_audio_seconds in the server's config).",
            code="queue_full",
            status=429,
            retry_after=1,
        )
