"""Whisper's log-mel spectrogram.

It is made here and not by the engine, since each window's values depend on the whole recording.
"""

from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenport.text.speech_settings import SpectrogramSettings
from tokenport_adapters.protocol import Speech, TimestampRules

if TYPE_CHECKING:
    from tokenport.media.sound import InputSound

FRAMES_PER_TOKEN = 2
"""The frames for each position of the encoder, and so between two timestamp tokens."""
_FRAMES_AT_ONCE = 1024
_HIGHEST_HERTZ = 8000
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class Spectrogram:
    """A recording's log-mel frames. One shorter than a window is filled up with silence."""

    def __init__(self, sound: "InputSound", settings: SpectrogramSettings) -> None:
        """Compute the frames. This blocks, so call it off the event loop."""
        self.seconds, self.window_frames = sound.seconds, settings.window_frames
        self.frame_seconds = settings.hop_length / settings.rate
        self.tokens = -(-len(sound.samples) // (FRAMES_PER_TOKEN * settings.hop_length))
        self._digest = sha256(sound.samples.data).hexdigest()
        self._values = _log_mel(sound.samples, settings)
        self.frames = self._values.shape[1]

    def window(self, start: int, timestamps: TimestampRules | None = None) -> Speech:
        """Return the encoder's input from frame `start` on, with zeros past the end."""
        part = self._values[:, start : start + self.window_frames]
        whole = np.pad(part, ((0, 0), (0, self.window_frames - part.shape[1])))
        return Speech(whole.astype("<f4").tobytes(), self._digest, start, self.tokens, timestamps)


def _log_mel(samples: NDArray[np.float32], settings: SpectrogramSettings) -> NDArray[np.float32]:
    length, hop = settings.fft_length, settings.hop_length
    if (missing := settings.window_frames * hop - len(samples)) > 0:
        samples = np.pad(samples, (0, missing))
    centred = np.pad(samples, length // 2, mode="reflect")
    frames = sliding_window_view(centred, length)[::hop][:-1]
    taper, filters = np.hanning(length + 1)[:-1], _mel_filters(settings)
    values = np.empty((settings.bins, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        part = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[part] * taper)) ** 2
        values[:, part] = np.log10(np.maximum(filters @ power.T, 1e-10))
    # Whisper hears 80 dB below the loudest value, scaled to about -1 to 1.
    np.maximum(values, values.max() - 8, out=values)
    values += 4
    values /= 4
    return values


@cache
def _mel_filters(settings: SpectrogramSettings) -> NDArray[np.float64]:
    """Return triangular filters of equal area, evenly spaced in mels: bins by frequencies."""
    highest = _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, highest, settings.bins + 2)
    above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    hertz = np.linspace(0, settings.rate // 2, settings.fft_length // 2 + 1)
    corners = sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])
