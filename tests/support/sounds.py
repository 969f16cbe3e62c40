"""Sound files for tests."""

from io import BytesIO

import av
import numpy as np


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def encoded(channels, rate, container="wav", codec="pcm_s16le", **options):
    """Return a file of these float32 samples, given as one array for each channel."""
    layout, buffer = ("mono", "stereo")[len(channels) - 1], BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
