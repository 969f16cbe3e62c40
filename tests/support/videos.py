"""Video files for tests, and the libraries that transformers needs to read any."""

import os
import sys
from base64 import b64encode
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import av
import numpy as np

from tests.support.parts import ROOT, cached, fetch


def moving(count, colour=(255, 0, 0), size=(96, 64)):
    """Return frames of a colour, with a white square that is further right in each."""
    frames = np.full((count, size[1], size[0], 3), colour, np.uint8)
    for index, frame in enumerate(frames):
        left = index * (size[0] - 16) // count
        frame[8:24, left : left + 16] = 255
    return frames


def encoded(frames, fps=10, container="mp4", codec="libx264", rotation=0, times=None, **options):
    """Return a file of these frames. `times` are theirs in units of 1 / `fps`."""
    buffer = BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, fps, width=frames.shape[2], height=frames.shape[1])
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = time
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def part(kind, data):
    """Return a message's part of one of the types image_url, audio_url and video_url."""
    return {"type": kind, kind: {"url": f"data:;base64,{b64encode(data).decode()}"}}


def with_video_extra():
    """Return the environment of a process that has the libraries of the `video` extra.

    PyPI's torchvision is compiled for CUDA, and cannot be imported beside a torch that is not.
    Its transforms are plain Python, so this copy goes without its compiled operators.
    """

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
        pip += ["--constraint", ROOT / "constraints.txt", "--target", folder]
        fetch("torchvision", *pip, "torchvision", "num2words")
        for name in ("_meta_registrations.py", "_autograd_registrations.py"):
            Path(folder, "torchvision", name).write_text("")

    if find_spec("torchvision") and find_spec("num2words"):
        return dict(os.environ)
    paths = [str(cached("video-extra-0.28", install)), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
