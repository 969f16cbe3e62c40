"""Checking and decoding video files."""

import random
from threading import Event

import av
import numpy as np
import pytest
from msgspec.structs import replace

from tests.support import sounds
from tests.support.images import encoded as image_file
from tests.support.images import painted
from tests.support.videos import encoded, moving
from tokenport.config.schema import Limits
from tokenport.errors import ApiError
from tokenport.media.video import decode_frames, probe_video

pytestmark = pytest.mark.quick

FRAMES = moving(20)
MP4, WEBM = encoded(FRAMES), encoded(FRAMES, container="webm", codec="libvpx-vp9")


def read(data, indices=None, cancelled=None, **limits):
    video = probe_video(data, "clip", Limits(**limits))
    video = replace(video, indices=indices or (0, video.total - 1))
    pixels, video = decode_frames(data, video, "clip", Limits(**limits), cancelled or Event())
    return np.frombuffer(pixels, np.uint8).reshape(-1, video.height, video.width, 3), video


def nearest(frames, among=FRAMES):
    return [int(np.abs(among.astype(int) - each).mean((1, 2, 3)).argmin()) for each in frames]


def refusal(call, data, **limits):
    with pytest.raises(ApiError) as caught:
        call(data, **limits)
    assert (caught.value.param, caught.value.status) == ("clip", 400)
    return caught.value.message


def probe(data, **limits):
    return probe_video(data, "clip", Limits(**limits))


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("mp4", codec) for codec in ("libx264", "libx265", "libsvtav1", "mpeg4")),
        *(("webm", codec) for codec in ("libvpx", "libvpx-vp9")),
        *(("mov", "libx264"), ("matroska", "libx264"), ("avi", "mjpeg"), ("avi", "libx264")),
    ],
)
def test_the_chosen_frames_come_from_every_format(container, codec):
    frames, video = read(encoded(FRAMES, container=container, codec=codec), (0, 7, 7, 19))
    assert (video.total, video.fps, video.seconds) == (20, 10, 2)
    assert nearest(frames) == [0, 7, 7, 19]


def test_a_recording_with_uneven_frames_has_its_true_length():
    times = [0, *range(500, 2400, 100)]
    video = probe(encoded(FRAMES, 1000, "webm", "libvpx", times=times))
    assert (video.total, round(video.seconds, 1)) == (20, 2.3)


def test_a_phones_video_is_turned_upright():
    # The angle counts anticlockwise, so the top left corner goes to the top right.
    (frame,), video = read(encoded(FRAMES, rotation=-90), (0,))
    assert (video.width, video.height) == (64, 96)
    assert frame[4:12, 44:52].min() > 200


def streamable(folder):
    with av.open(folder / "a.mp4", "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264", 10, width=96, height=64)
        for pixels in moving(50):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode(None))
    return (folder / "a.mp4").read_bytes()


def test_a_file_that_is_no_whole_video_is_refused_before_it_is_decoded(tmp_path):
    for data, cause in [
        (b"not a video", "not a whole"),
        (image_file(painted("red")), "not a whole"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.mp4\n#EXT-X-ENDLIST\n", "not a whole"),
        (MP4[: len(MP4) // 2], "not a whole"),
        (streamable(tmp_path)[:-400], "cut short"),
        (WEBM[: len(WEBM) * 3 // 4], "cut short"),
        (sounds.encoded([sounds.tone(1, 16000)], 16000, "mp4", "aac"), "no video stream"),
        (encoded(FRAMES, container="matroska", codec="ffv1"), "is not in H.264"),
    ]:
        assert cause in refusal(probe, data)


@pytest.mark.parametrize("data", [MP4, WEBM], ids=["mp4", "webm"])
def test_the_limits_are_checked_before_decoding(data):
    assert probe(data, max_video_seconds=2, max_image_pixels=96 * 64).total == 20
    assert "max_video_seconds" in refusal(probe, data, max_video_seconds=1.9)
    assert "max_image_pixels" in refusal(probe, data, max_image_pixels=96 * 64 - 1)
    assert "max_image_pixels" in refusal(probe, data, max_image_pixels=100)


def test_decoding_ends_at_its_timeout_and_when_the_client_leaves():
    assert "video_timeout" in refusal(read, MP4, video_timeout=1e-9)
    (left := Event()).set()
    assert refusal(read, MP4, cancelled=left)


@pytest.mark.parametrize("data", [MP4, WEBM], ids=["mp4", "webm"])
def test_damage_anywhere_gives_frames_or_a_400(data):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        damaged, at = bytearray(data), rng.randrange(len(data) - 4)
        damaged[at : at + 4] = rng.randbytes(4)
        try:
            assert len(read(bytes(damaged))[0]) == 2
        except ApiError as error:
            assert (error.param, error.status) == ("clip", 400)
            refused += 1
    assert refused > 20
