"""What the gateway makes of sound and video, and what it refuses, in front of scripted engines."""

import os
from base64 import b64encode
from unittest.mock import patch

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support import sounds, videos
from tests.support.engines.scripted import in_a_thread
from tests.support.http import CHAT, LOGPROBS, user
from tests.support.references import media_cases as cases
from tests.support.videos import moving, part
from tokenport.config.yaml_file import parse_config
from tokenport_adapters.capabilities import needs
from tokenport_adapters.remote.vllm import engine as vllm
from tokenport_adapters.remote.vllm import generate_route

pytestmark = pytest.mark.slow

LIMITS = {"max_video_bytes": 50_000, "max_video_seconds": 20, "max_video_frames": 8}
LIMITS |= {"max_video_pixels": 10 * 96 * 64, "max_videos": 2, "max_audios": 2}
LIMITS |= {"max_audio_bytes": 1_000_000, "max_audio_seconds": 40}
SIGHT, SOUND = "smolvlm", "qwen2_audio"
SAY = {"type": "text", "text": "Hm?"}


@pytest.fixture(scope="module")
def gateway():
    replica = {"engine": "scripted", "options": {"vocab_size": 49280, "context_length": 1024}}
    models = {x: {"source": str(cases.source(x)), "replicas": [replica]} for x in (SIGHT, SOUND)}
    config = parse_config({"models": models, "limits": LIMITS})
    with patch.dict(os.environ, videos.with_video_extra()), in_a_thread(config) as gateway:
        yield gateway


def last_job(gateway, model):
    return gateway.state.models.deployments[model].pool.replicas[0].engine.jobs[-1]


def wav(seconds):
    return sounds.encoded([sounds.tone(seconds, 8000)], 8000)


def clip(count, fps=10, **options):
    return videos.encoded(moving(count, **options), fps)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        *(("wav", "pcm_s16le", 44100), ("mp3", "libmp3lame", 22050)),
        *(("flac", "flac", 8000), ("ogg", "libopus", 48000)),
    ],
)
def test_a_stereo_sound_at_any_rate_reaches_the_engine_at_the_models(
    gateway, container, codec, rate
):
    data = sounds.encoded([sounds.tone(1, rate)] * 2, rate, container, codec)
    given = {"data": b64encode(data).decode(), "format": container}
    gateway.chat(user([{"type": "input_audio", "input_audio": given}]), model=SOUND, max_tokens=1)
    (sound,) = last_job(gateway, SOUND).media
    heard = np.frombuffer(sound.data, "<f4")
    assert (len(heard), sound.end - sound.start) == (16000, 25)
    assert np.abs(heard - sounds.tone(1, 16000))[800:-800].max() < 0.05


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        ("audio", b"", "is empty"),
        ("audio", b"RIFF....WAVE", "not a whole"),
        ("audio", bytes(1_000_001), "max_audio_bytes"),
        ("audio", wav(41), "max_audio_seconds"),
        ("audio", wav(30.5), "hears at most 30"),
        ("audio", wav(0.04), "too short"),
        ("video", b"", "is empty"),
        ("video", clip(20)[:900], "not a whole"),
        ("video", bytes(50_001), "max_video_bytes"),
        ("video", clip(21, 1), "max_video_seconds"),
        ("video", clip(9, 1), "max_video_frames"),
        ("video", clip(3, 1, size=(192, 128)), "max_video_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_a_400_that_names_its_place_on_every_route(gateway, kind, data, cause):
    model, place = SOUND if kind == "audio" else SIGHT, f"[0].content[1].{kind}_url"
    messages, files = user([SAY, part(f"{kind}_url", data)]), [b64encode(data).decode()]
    for path, fields, param in [
        (CHAT, {"messages": messages}, f"messages{place}"),
        ("/tokenize", {"messages": messages}, f"messages{place}"),
        (LOGPROBS, {"messages": [user("Hi"), messages]}, f"messages[1]{place}"),
        ("/generate", {"text": "Hi", f"{kind}_data": files}, f"{kind}_data[0]"),
    ]:
        error = gateway.refused(path, model=model, **fields)
        assert (error["param"], cause in error["message"]) == (param, True), error
        assert param in error["message"]


def test_a_requests_media_are_limited_together(gateway):
    def cause(model, *parts):
        return gateway.refused(CHAT, model=model, messages=user(list(parts)))["message"]

    red, blue = (part("video_url", clip(6, 1, colour=x)) for x in ((255, 0, 0), (0, 0, 255)))
    assert "max_videos" in cause(SIGHT, red, red, red)
    assert "max_video_pixels" in cause(SIGHT, red, blue)
    assert "max_audios" in cause(SOUND, *[part("audio_url", wav(1))] * 3)
    assert "not both" in cause(SIGHT, red, *cases.asking(["red.png"])[0]["content"])
    assert "takes no videos" in cause(SOUND, red)
    assert "takes no sounds" in cause(SIGHT, part("audio_url", wav(1)))
    assert "image_hosts" in cause(SIGHT, {"type": "video_url", "video_url": {"url": gateway.url}})


def test_the_same_frames_at_another_speed_are_another_video_to_the_caches(gateway):
    def taken(fps):
        data = videos.encoded(moving(1), fps, "avi", "mjpeg")
        gateway.chat(user([part("video_url", data)]), model=SIGHT, max_tokens=1)
        return last_job(gateway, SIGHT)

    slow, fast = taken(5), taken(10)
    assert (slow.prompt, slow.media[0].data) == (fast.prompt, fast.media[0].data)
    assert slow.cache_key != fast.cache_key


def test_vllm_is_given_no_sound_no_video_and_no_image_with_text_around_it(gateway):
    for model, name, lacking in [
        (SOUND, "low.wav", {"input_audio"}),
        (SIGHT, "red.mp4", {"video_url"}),
        (SIGHT, "red.png", set()),
    ]:
        gateway.chat(cases.asking([name]), model=model, max_tokens=1)
        job = last_job(gateway, model)
        assert needs(job) - vllm.capabilities("raw") == lacking
    wrapped = replace(job, media=(replace(job.media[0], adds_text=True),))
    assert [list(generate_route.out_of_range(x, 20)) for x in (job, wrapped)] == [[], ["image_url"]]


def test_a_users_text_stays_text_although_the_placeholder_is_no_control_token(gateway):
    messages = cases.asking(["Is <video> or <image> a tag?", "red.mp4"])
    tokens = gateway.post("/tokenize", model=SIGHT, messages=messages)["tokens"]
    text = gateway.post("/detokenize", model=SIGHT, tokens=tokens)["prompt"]
    assert "User: Is <video> or <image> a tag?You are provided the following series" in text
    assert tokens.count(49190) == 3 * 4


def test_generate_refuses_placeholders_that_do_not_match_its_media(gateway):
    fields = {"model": SIGHT, "video_data": cases.as_base64("red.mp4")}
    for text in ("None.", "<video><video>", "<image><video>"):
        error = gateway.refused("/generate", text=text, **fields)
        assert (error["param"], "placeholders" in error["message"]) == ("text", True)


def test_generate_keeps_a_callers_ids_around_the_placeholder(gateway):
    fields = {"model": SOUND, "sampling_params": {"max_new_tokens": 1}}
    sound, data = 49152, cases.as_base64("low.wav")
    gateway.post("/generate", input_ids=[7, sound, 8], audio_data=data, **fields)
    assert last_job(gateway, SOUND).prompt == [7, *[sound] * 25, 8]
    assert gateway.refused("/generate", input_ids=[sound] * 26, audio_data=data, **fields)


def test_a_session_and_sampled_ids_keep_a_videos_tokens_from_turn_to_turn(gateway):
    first, fields = cases.asking(["red.mp4", "What?"]), {"model": SIGHT, "max_tokens": 3}
    gateway.http.post("/sessions", json={"id": "video"}).raise_for_status()
    for headers, keeps_ids in [({"x-session-id": "video"}, False), ({}, True)]:

        def ask(messages, headers=headers):
            body = {"messages": messages, "return_token_ids": True, **fields}
            return gateway.http.post(CHAT, json=body, headers=headers).json()

        reply = ask(first)
        said, ids = reply["choices"][0]["message"]["content"], reply["choices"][0]["token_ids"]
        turn = {"role": "assistant", "content": said, **({"token_ids": ids} if keeps_ids else {})}
        later = ask([*first, turn, *cases.asking(["slow.mp4"])])["prompt_token_ids"]
        assert later[: len(start := reply["prompt_token_ids"] + ids)] == start, headers
        assert (
            gateway.post("/detokenize", model=SIGHT, tokens=later)["prompt"].count("You are") == 2
        )
        assert [len(x.video.indices) for x in last_job(gateway, SIGHT).media] == [3, 2]
