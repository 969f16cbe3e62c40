import subprocess
import sys

import numpy as np
import pytest

from tests.support.sounds import encoded, tone
from tokenport.config.schema import Limits
from tokenport.errors import ApiError
from tokenport.media.sound import read_sound

pytestmark = pytest.mark.quick


def refusal(data, **limits):
    with pytest.raises(ApiError) as caught:
        read_sound(data, "audio_data[1]", 16_000, Limits(**limits))
    assert caught.value.status == 400
    assert caught.value.param == "audio_data[1]"
    assert caught.value.message.startswith("audio_data[1] ")
    return caught.value


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000, 44_100, 192_000])
@pytest.mark.parametrize("kind", [("wav", "pcm_s16le"), ("wav", "pcm_f32le"), ("flac", "flac")])
def test_stereo_at_any_rate_becomes_the_mean_of_its_channels(rate, kind):
    data = encoded([tone(1, rate), tone(1, rate, 1000)], rate, *kind)
    sound = read_sound(data, "file", 16_000, Limits())
    expected = (tone(1, 16_000) + tone(1, 16_000, 1000)) / 2
    assert sound.samples.dtype == np.float32
    assert sound.seconds == 1
    np.testing.assert_allclose(sound.samples[100:-100], expected[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("container", "codec", "channels"),
    [
        ("mp3", "libmp3lame", 1),
        ("mp3", "libmp3lame", 2),
        ("ogg", "vorbis", 2),
        ("ogg", "libopus", 1),
        ("webm", "libopus", 2),
        ("mp4", "aac", 1),
    ],
)
def test_a_lossy_file_keeps_its_pitch_level_and_length(container, codec, channels):
    data = encoded([tone(1, 48_000)] * channels, 48_000, container, codec)
    sound = read_sound(data, "file", 16_000, Limits())
    assert sound.seconds == pytest.approx(1, abs=0.03)
    assert np.abs(np.fft.rfft(sound.samples, 16_000)).argmax() == 440
    assert sound.samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"words, not sound" * 100, "is not a whole WAV"),
        (encoded([tone(1, 8000)], 8000)[:30], "is not a whole WAV"),
        (encoded([tone(1, 8000)], 8000, fflags="+bitexact")[:44], "has no samples"),
        (encoded([tone(1, 8000)], 8000)[:8000], "is cut short"),
        (encoded([tone(1, 8000)], 8000, "aiff", "pcm_s16be"), "is not a whole WAV"),
        (encoded([tone(1, 48_000)], 48_000, "matroska", "ac3"), "codec that is not supported"),
        (encoded([tone(1, 8000) * np.nan], 8000, "wav", "pcm_f32le"), "not finite"),
        (encoded([tone(0.01, 10**6)], 10**6), "1000000 Hz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused(data, words):
    error = refusal(data)
    assert error.code == "invalid_audio"
    assert words in error.message


@pytest.mark.parametrize("size", [0, 0x7FFFF024, 0xFFFFFFFF])
def test_a_wav_file_from_a_pipe_is_read_whole(size):
    data = bytearray(encoded([tone(1, 8000)], 8000, fflags="+bitexact"))
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    assert read_sound(bytes(data), "file", 8000, Limits()).seconds == 1


def test_a_file_cannot_name_another(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(encoded([tone(1, 8000)], 8000))
    monkeypatch.chdir(tmp_path)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/other.wav\n#EXT-X-ENDLIST"
    for text in (playlist, "ffconcat version 1.0\nfile other.wav\n"):
        assert refusal(text.encode()).code == "invalid_audio"


def test_limits_are_checked_from_the_header():
    data = encoded([tone(10, 8000)], 8000)
    assert "max_audio_bytes" in refusal(data, max_audio_bytes=1000).message
    assert "lasts 10.00 seconds" in refusal(data, max_audio_seconds=2).message
    assert read_sound(data, "file", 8000, Limits(max_audio_seconds=10)).seconds == 10


def test_decoding_stops_at_the_limit_when_the_header_lies():
    data = bytearray(encoded([tone(10, 8000)], 8000, "flac", "flac"))
    # These bytes of STREAMINFO hold the number of samples.
    data[22:26] = (8000).to_bytes(4)
    error = refusal(bytes(data), max_audio_seconds=2)
    assert error.code == "limit_exceeded"
    assert "lasts 2." in error.message


def test_a_gateway_loads_no_ffmpeg_until_it_gets_sound_or_video():
    code = "import sys, tokenport.app; print(*sys.modules)"
    assert "av" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
