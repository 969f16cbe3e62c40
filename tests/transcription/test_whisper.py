"""Real Whisper models, against transformers' own `generate` and forward pass."""

import re
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np
import openai
import pytest

from tests.support.gateway import serving
from tests.support.http import ADMIN_KEY, events
from tests.support.parts import WHISPER, hub_model
from tests.support.references import whisper as reference
from tests.support.references.forward_pass import assert_close
from tests.support.sounds import encoded
from tests.support.speech import (
    GERMAN,
    LONG,
    RATE,
    ROUTE,
    SHORT,
    exact_wav,
    samples_of,
    spoken,
    transcribe,
)
from tokenport.config.schema import Limits
from tokenport.media.sound import read_sound

pytestmark = pytest.mark.slow

NEWS = {"prompt": "The evening news."}


@pytest.fixture(scope="module")
def tiny():
    return hub_model(WHISPER)


@pytest.fixture(scope="module")
def gateway(tiny):
    with serving(WHISPER) as gateway:
        yield gateway


@pytest.fixture
def create(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        yield lambda file, **fields: client.audio.transcriptions.create(
            model=WHISPER, file=("sound", file), **fields
        )


def words(text):
    return re.findall(r"\w+", text.lower())


def logprobs(reply):
    return [entry["logprob"] for entry in reply["logprobs"]]


def assert_exact(reply, folder, samples, **options):
    """Compare the ids, text, segments and logprobs of a reply with transformers' own."""
    ids, text, segments = reference.generated(folder, samples, **options)
    assert (reply["token_ids"], reply["text"].strip()) == (ids, text)
    prompt, expected = reply["prompt_token_ids"], []
    if "segments" not in reply:
        assert_close(logprobs(reply), reference.forward_pass(folder, samples, 0, prompt, ids)[0])
        return
    assert [each["tokens"] for each in reply["segments"]] == [each[2] for each in segments]
    times = np.minimum([each[:2] for each in segments], len(samples) / RATE)
    assert_close([(each["start"], each["end"]) for each in reply["segments"]], times, 1e-6)
    for seek, group in groupby(reply["segments"], key=lambda each: each["seek"]):
        window = list(group)
        tokens = [token for each in window for token in each["tokens"]]
        values, silence = reference.forward_pass(folder, samples, seek, prompt, tokens)
        assert window[0]["no_speech_prob"] == pytest.approx(silence, rel=1e-3)
        expected += values
    assert_close(logprobs(reply), expected)


def test_the_openai_sdk_gets_the_words_that_were_spoken(create):
    reply = create(spoken(SHORT), include=["logprobs"])
    assert words(reply.text) == words(SHORT)
    assert "".join(entry.token for entry in reply.logprobs).strip() == reply.text
    assert [language.code for language in reply.languages] == ["en"]
    assert reply.usage.output_tokens == len(reply.logprobs) + 1

    *deltas, done = create(spoken(SHORT), stream=True, include=["logprobs"])
    assert len(deltas) > 1 and "".join(each.delta for each in deltas) == done.text == reply.text
    streamed = [entry.logprob for each in deltas for entry in each.logprobs]
    assert_close(streamed, [entry.logprob for entry in reply.logprobs])


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 8_000, 1),
        ("mp3", "libmp3lame", 44_100, 2),
        ("flac", "flac", 96_000, 2),
        ("ogg", "libopus", 48_000, 1),
    ],
)
def test_each_kind_of_file_gives_the_same_words(create, container, codec, rate, channels):
    samples = read_sound(spoken(SHORT), "file", rate, Limits()).samples
    # The first of two channels is silent, so that taking only that one would show.
    file = encoded([np.zeros_like(samples), samples][-channels:], rate, container, codec)
    assert words(create(file, language="en", response_format="text")) == words(SHORT)


@pytest.mark.parametrize(
    ("text", "voice", "fields"),
    [
        (SHORT, "en-us", {}),
        (SHORT, "en-us", {"prompt": "HELLO AND WELCOME, Zoë.", "language": "english"}),
        (SHORT, "en-us", {"language": "fr"}),
        (GERMAN, "de", {}),
    ],
    ids=["detected", "prompted", "another language", "German"],
)
def test_a_short_file_gives_what_transformers_gives(gateway, tiny, text, voice, fields):
    samples = samples_of(text, voice)
    assert_exact(transcribe(gateway, exact_wav(samples), **fields), tiny, samples, **fields)


def test_the_language_is_detected_among_those_that_are_named(create):
    file = spoken(GERMAN, "de")
    assert create(file, languages=["fr", "de"]).languages[0].code == "de"
    assert create(file, languages=["nl", "en"]).languages[0].code in ("nl", "en")


def test_a_long_file_gives_what_transformers_gives(gateway, tiny):
    file = exact_wav(samples := samples_of(LONG))
    reply = transcribe(gateway, file, response_format="verbose_json")
    assert reply["duration"] > 60 and len({each["seek"] for each in reply["segments"]}) > 2
    assert SequenceMatcher(None, words(LONG), words(reply["text"])).ratio() > 0.8
    assert_exact(reply, tiny, samples, return_timestamps=True)


def test_requests_that_share_a_batch_stay_exact(gateway, tiny):
    short, long = samples_of(SHORT), samples_of(LONG)[: 34 * RATE]
    cases = [(short, {}), (short, {"prompt": "A word. " * 20}), (samples_of(GERMAN, "de"), {})]
    cases += [(long, NEWS)]

    def ask(samples, fields):
        return transcribe(gateway, exact_wav(samples), response_format="verbose_json", **fields)

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(ask, *zip(*cases, strict=True)))
    for reply, (samples, fields) in zip(replies, cases, strict=True):
        assert_exact(reply, tiny, samples, return_timestamps=True, **fields)


def test_a_seed_repeats_a_sample_whose_logprobs_are_raw(gateway, tiny):
    file = exact_wav(samples := samples_of(GERMAN, "de"))
    one, again, other = (
        transcribe(gateway, file, temperature=0.9, seed=seed, language="de") for seed in (0, 0, 1)
    )
    assert one["token_ids"] == again["token_ids"] != other["token_ids"]
    ids = one["prompt_token_ids"], one["token_ids"]
    assert_close(logprobs(one), reference.forward_pass(tiny, samples, 0, *ids)[0])


def test_the_request_log_has_the_tokens_and_none_of_the_text(gateway):
    usage = transcribe(gateway, spoken(SHORT), prompt="Xylophone")["usage"]
    gateway.wait_for("/health")
    line = gateway.requests_logged()[-1]
    assert (line["route"], line["model"], line["replica"]) == (ROUTE, WHISPER, "transformers")
    counts = line["prompt_tokens"], line["generated_tokens"]
    assert counts == (usage["input_tokens"], usage["output_tokens"])
    assert "Xylophone" not in gateway.log and "evening" not in gateway.log


def test_an_english_only_model_with_128_bins_is_exact_up_to_its_context():
    folder, samples = reference.english_only(), samples_of(SHORT)
    file, verbose = exact_wav(samples), {"response_format": "verbose_json"}
    with serving(folder) as gateway:
        for fields in ({}, {"prompt": "Hello"}):
            reply = transcribe(gateway, file, **verbose, **fields)
            assert_exact(reply, folder, samples, return_timestamps=True, **fields)
    assert reply["language"] == "english"


def test_a_stream_whose_worker_is_killed_ends_the_same_on_another(tiny):
    samples = samples_of(LONG)[: 34 * RATE]
    model = {"source": str(tiny), "replicas": [{"name": "first"}]}
    config = {"models": {"smol": model}, "admin_key": ADMIN_KEY}
    fields = {"stream": True, "return_token_ids": True, **NEWS}
    with serving(config=config) as gateway:
        (worker,) = gateway.workers()
        model["replicas"].append({"name": "spare"})
        gateway.rewrite_config(config)
        assert gateway.admin("reload").is_success
        gateway.admin("models/smol/replicas/spare/drain")
        files = {"file": exact_wav(samples)}
        with gateway.http.stream("POST", ROUTE, files=files, data=fields) as response:
            stream = events(response)
            deltas = [next(stream)]
            gateway.admin("models/smol/replicas/spare/resume")
            worker.kill()
            *rest, done, _ = stream
        assert (done["replica"], gateway.metric("failovers_total")) == ("spare", 1)
    ids, text, _ = reference.generated(tiny, samples, return_timestamps=True, **NEWS)
    assert [token for each in deltas + rest for token in each["token_ids"]] == ids
    assert (done["token_ids"], done["text"]) == (ids, text)
