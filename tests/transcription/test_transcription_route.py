"""The route's own logic, on scripted engines behind Whisper's real tokenizer and settings."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.engines.scripted import FOREVER, in_a_thread, scripted_config
from tests.support.engines.scripted import playing as play
from tests.support.http import ADMIN_KEY, COMPLETIONS, events, wait_until
from tests.support.parts import WHISPER, hub_model
from tests.support.sounds import encoded, tone
from tests.support.speech import ROUTE, send, transcribe
from tokenport.config.checks import parse_config
from tokenport.text.load import load_text
from tokenport_adapters.errors import EngineError, LoadError
from tokenport_adapters.protocol import Logprob, Step

END, START, ENGLISH, TRANSCRIBE, PREVIOUS, NO_TIMESTAMPS = 50257, 50258, 50259, 50359, 50361, 50363
SECOND, FORTY = (encoded([tone(seconds, 8000)], 8000) for seconds in (1, 40))
# The first window ends inside a segment, which the second then has whole.
WINDOWS = {
    0: "<|0.00|> One 🦀<|9.50|><|10.00|> a --> <b>\n\nc<|20.00|><|21.00|> Thr",
    2000: "<|1.00|> Three.<|29.00|>",
}
TEXT = "One 🦀 a --> <b>\n\nc Three."


def config(replicas=({},), model=None, **settings):
    options = {"options": {"context_length": 448, "vocab_size": 51865}}
    model = {"source": str(hub_model(WHISPER, weights=False)), **(model or {})}
    return parse_config(scripted_config([options | each for each in replicas], model, **settings))


@pytest.fixture(scope="module")
def ids_of():
    tokenizer = Tokenizer.from_file(str(hub_model(WHISPER, weights=False) / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def hearing(ids_of):
    """Makes a script that says `WINDOWS`, and that may fail or wait at a token of the first."""

    def make(at=None, *instead):
        async def script(job):
            if job.sampling.allowed_token_ids:
                yield Step((ENGLISH,), finish="length")
                return
            if job.scoring:
                count = len(job.prompt) - job.scoring.start
                yield Step(scores=(Logprob(-9.0, 2, (), ((NO_TIMESTAMPS - 1, -2.0),)),) * count)
            ids = ids_of(WINDOWS[job.speech.start] if job.speech.timestamps else " Hello.")
            for position, token in list(enumerate([*ids, END]))[len(job.output) :]:
                if (position, job.speech.start) == (at, 0):
                    async for step in play(*instead)(job):
                        yield step
                yield Step(
                    (token,), (Logprob(-0.5, 1, ()),), finish="stop" if token == END else None
                )

        return script

    return make


@pytest.fixture(scope="module")
def start(hearing):
    @contextmanager
    def start(*arguments, **settings):
        with in_a_thread(config(*arguments, **settings)) as gateway:
            for engine in gateway.engines.values():
                engine.capabilities |= {"prompt_logprob_token_ids"}
                engine.script = hearing()
            yield gateway

    return start


@pytest.fixture(scope="module")
def _gateway(start):
    limits = {"max_audio_bytes": 2**20, "max_audio_seconds": 50, "max_queued_audio_seconds": 75}
    replicas = [{"name": "a"}, {"name": "b"}]
    with start(replicas, limits=limits, admin_key=ADMIN_KEY) as gateway:
        yield gateway


@pytest.fixture
def gateway(_gateway, hearing):
    jobs = []
    for engine in _gateway.engines.values():
        engine.script, engine.jobs = hearing(), jobs
    yield _gateway
    _gateway.wait_until_idle()
    assert _gateway.pool.audio_seconds == 0


def refused(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_the_sdk_reads_every_format(gateway, ids_of):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused")

    def create(kind, **fields):
        fields |= {"model": "org/smol", "file": FORTY, "response_format": kind}
        return client.audio.transcriptions.create(**fields)

    assert (create("json").text, create("text")) == (TEXT, f"{TEXT}\n")
    assert create("srt") == (
        "1\n00:00:00,000 --> 00:00:09,500\nOne 🦀\n\n"
        "2\n00:00:10,000 --> 00:00:20,000\na → <b> c\n\n"
        "3\n00:00:20,000 --> 00:00:40,000\nThree.\n\n"
    )
    assert create("vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:09.500\nOne 🦀\n\n"
        "00:00:10.000 --> 00:00:20.000\na --&gt; &lt;b&gt; c\n\n"
    )
    verbose = create("verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration, verbose.usage.seconds) == ("english", 40, 40)
    assert verbose.segments[2].model_dump() == {
        **{"id": 2, "seek": 2000, "start": 20, "end": 40, "text": " Three.", "temperature": 0},
        **{"tokens": ids_of(WINDOWS[2000]), "avg_logprob": -0.5},
        "compression_ratio": 6 / len(zlib.compress(b"Three.")),
        "no_speech_prob": pytest.approx(0.135335, 1e-5),
    }


def test_a_stream_has_whole_characters_and_nothing_of_a_dropped_segment(gateway):
    fields = {"stream": True, "include[]": "logprobs", "return_token_ids": True}
    *deltas, done, last = events(send(gateway, FORTY, **fields))
    assert ("".join(each["delta"] for each in deltas), last) == (TEXT, "[DONE]")
    for name in ("token_ids", "logprobs"):
        assert [item for each in deltas for item in each[name]] == done[name]
    whole = transcribe(gateway, FORTY, model=f"org/smol@{done['replica']}")
    assert done == whole | {"type": "transcript.text.done"}


@pytest.mark.parametrize(
    ("file", "code", "cause"),
    [
        (b"", "invalid_audio", "is empty"),
        (b"not sound" * 100, "invalid_audio", "is not a whole"),
        (SECOND[:30], "invalid_audio", "is not a whole"),
        (SECOND.ljust(2**20 + 1), "limit_exceeded", "max_audio_bytes"),
        (SECOND.ljust(2**23), "limit_exceeded", "max_audio_bytes"),
        (encoded([tone(51, 8000)], 8000, "flac", "flac"), "limit_exceeded", "max_audio_seconds"),
    ],
    ids=["empty", "text", "cut", "large", "large by its header", "long"],
)
def test_a_bad_file_is_named_and_reaches_no_engine(gateway, file, code, cause):
    error = refused(send(gateway, file))
    assert (error["param"], error["code"]) == ("file", code) and cause in error["message"]
    assert not gateway.engine.jobs


def test_a_files_name_in_place_of_the_file_is_explained(gateway):
    response = gateway.http.post("/v1/audio/transcriptions", files={"file": (None, "speech.wav")})
    assert "file=@" in refused(response)["message"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"language": "xx"}, "language", "does not know"),
        ({"languages[]": ["en", "yue"]}, "languages", "'yue'"),
        ({"language": "en", "languages[]": "de"}, "languages", "with language"),
        ({"language": ["en", "de"]}, "language", "twice"),
        ({"langauge": "en"}, "langauge", "nearest is 'language'"),
        ({"temperature": "nan"}, "temperature", "finite"),
        ({"temperature": -1}, "temperature", "greater"),
        ({"prompt": "<|endoftext|>"}, "prompt", "special token"),
        ({"prompt": "a <|1.00|>"}, "prompt", "special token"),
        ({"prompt": "a " * 224}, "prompt", "224 tokens, but this model takes 223"),
        ({"prompt": "a " * 300, "truncate_prompt_tokens": 224}, "prompt", "224 tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1, or 1"),
        ({"response_format": "diarized_json"}, "response_format", "'srt' or 'vtt'"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "align words"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities", "verbose_json"),
        ({"include[]": "words"}, "include[0]", "'logprobs'"),
        ({"include[]": "logprobs", "response_format": "text"}, "include", "needs"),
        ({"return_token_ids": True, "response_format": "vtt"}, "return_token_ids", "needs"),
        ({"stream": True, "response_format": "srt"}, "stream", "json or text"),
        ({"chunking_strategy": "auto"}, "chunking_strategy", "voice detection"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy", "voice detection"),
        ({"keywords[]": "a"}, "keywords", "prompt"),
        ({"known_speaker_names[]": "a"}, "known_speaker_names", "speakers"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_with_the_cause(gateway, fields, param, cause):
    error = refused(send(gateway, SECOND, **fields))
    assert error["param"] == param and cause in error["message"], error


def test_a_body_that_is_not_a_whole_form_is_refused(gateway):
    def post(**options):
        return refused(gateway.http.post(ROUTE, **options))["message"]

    form = httpx.Request("POST", gateway.url, files={"file": SECOND})
    headers = {"content-type": form.headers["content-type"]}
    assert "should be multipart/form-data" in post(json={"file": "a.wav"})
    assert "before its last boundary" in post(content=form.read()[:-100], headers=headers)
    assert "is not valid" in post(content=b"nothing like a form", headers=headers)
    assert "more than 256 parts" in post(files={"file": SECOND}, data={"user": ["a"] * 256})
    assert post(files={"prompt": (None, "a")}) == "file: is required."
    assert "A file goes in 'file'" in post(files={"audio": SECOND})


@pytest.mark.parametrize(("keep", "kept"), [(-1, 223), (2, 2)])
def test_a_long_prompt_keeps_its_end_if_asked(gateway, ids_of, keep, kept):
    prompt = "a " * 300 + "very last"
    reply = transcribe(gateway, SECOND, prompt=prompt, truncate_prompt_tokens=keep)
    expected = [PREVIOUS, *ids_of(prompt)[-kept:], START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS]
    assert reply["prompt_token_ids"] == gateway.engine.jobs[-1].prompt == expected


def test_a_model_serves_only_the_routes_of_its_task(gateway, scripted):
    assert gateway.http.get("/v1/models").json()["data"][0]["task"] == "transcribe"
    assert ROUTE in gateway.refused(COMPLETIONS, prompt="a")["message"]
    assert refused(send(scripted, SECOND))["code"] == "wrong_task"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at", [0, 3, 9])
def test_a_window_goes_on_at_another_replica(start, hearing, stream, at):
    with start([{"name": "a"}, {"name": "b"}]) as gateway:
        expected = transcribe(gateway, FORTY, response_format="verbose_json", model="org/smol@b")

        def fail_once(job):
            for engine in gateway.engines.values():
                engine.script = hearing()
            return hearing(at, EngineError("it broke"))(job)

        for engine in gateway.engines.values():
            engine.script = fail_once
        if stream:
            *deltas, _, _ = events(send(gateway, FORTY, stream=True, language="en"))
            assert "".join(each["delta"] for each in deltas) == TEXT
        else:
            reply = transcribe(gateway, FORTY, response_format="verbose_json", language="en")
            assert reply | {"replica": "b"} == expected
        assert gateway.metric("failovers_total") == 1


def test_a_stream_that_no_replica_can_finish_ends_with_an_error(gateway, hearing):
    gateway.engine.script = hearing(3, EngineError("it broke"))
    *deltas, last = events(send(gateway, FORTY, stream=True, model="org/smol@a"))
    assert deltas and "error" in last


def test_waiting_sound_is_bounded_and_a_client_that_leaves_frees_its_share(gateway, hearing):
    gateway.engine.script = hearing(3, FOREVER)
    fields = {"files": {"file": FORTY}, "data": {"stream": True, "model": "org/smol@a"}}
    with gateway.http.stream("POST", ROUTE, **fields) as response:
        next(stream := events(response))
        assert send(gateway, SECOND, model="org/smol@b").is_success
        error = refused(send(gateway, FORTY, model="org/smol@b"), 429)
        assert error["code"] == "queue_full" and "max_queued_audio_seconds" in error["message"]
        stream.close()
    gateway.wait_until_idle()
    assert send(gateway, FORTY, model="org/smol@b").is_success


def test_a_pause_lets_all_windows_finish(gateway, hearing):
    gateway.engine.script = hearing(3, lambda: gateway.pool.pause)
    admin = {"headers": {"authorization": f"Bearer {ADMIN_KEY}"}}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(transcribe, gateway, FORTY, model="org/smol@a")
        wait_until(lambda: gateway.engine.jobs)
        assert gateway.http.post("/pause", **admin).is_success
        assert reply.result()["text"] == TEXT
    assert gateway.http.post("/resume", **admin).is_success


def test_a_key_is_charged_and_the_metrics_count_a_request_once(start, ids_of):
    key = {"name": "team", "key": "sk-team", "requests_per_minute": 1}
    with start(api_keys=[key | {"tokens_per_minute": 3000}]) as gateway:
        assert send(gateway, FORTY).status_code == 401
        gateway.http.headers["authorization"] = "Bearer sk-team"
        response = send(gateway, FORTY)
        sampled = sum(len(ids_of(text)) + 1 for text in WINDOWS.values())
        assert response.json()["usage"] == {
            **{"type": "tokens", "input_tokens": 2003, "output_tokens": sampled},
            "input_token_details": {"audio_tokens": 2000, "text_tokens": 3},
            "total_tokens": 2003 + sampled,
        }
        assert int(response.headers["x-ratelimit-remaining-tokens"]) < 1500
        assert refused(send(gateway, FORTY), 429)["code"] == "rate_limit_exceeded"
        assert gateway.metric("prompt_tokens_total") == 2003
        assert gateway.metric("generated_tokens_total") == sampled
        assert gateway.metric("requests_total", route=ROUTE, status="200") == 1
        assert gateway.metric("time_to_first_token_seconds_count") == 1


def test_the_models_defaults_apply_unless_the_request_says_otherwise(start):
    with start(model={"defaults": {"temperature": 0.5, "seed": 3}}) as gateway:
        for fields in ({}, {"seed": 3, "temperature": 0}, {"seed": 0, "priority": 2}):
            transcribe(gateway, SECOND, language="en", **fields)
        jobs = gateway.engine.jobs
    assert [(job.sampling.temperature, job.priority) for job in jobs] == [
        (0.5, 0),
        (0, 0),
        (0.5, 2),
    ]
    assert jobs[0].seed == jobs[1].seed != jobs[2].seed


def test_an_engine_that_cannot_transcribe_is_named(start):
    with start() as gateway:
        gateway.engine.capabilities -= {"transcriptions"}
        error = refused(send(gateway, SECOND))
    assert "Transcription" in error["message"] and "scripted" in error["message"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "generate"}, "whose task is transcribe"),
        ({"defaults": {"top_k": 5}}, "defaults.top_k does not apply"),
        ({"eos_token_ids": [1]}, "eos_token_ids does not apply"),
    ],
)
def test_a_setting_that_would_do_nothing_stops_the_load(settings, cause):
    (model,) = config(model=settings).models.values()
    with pytest.raises(LoadError, match=cause):
        load_text(model, model.source)


@pytest.mark.parametrize(
    ("changes", "language"),
    [
        ({}, None),
        ({"language": "german"}, "de"),
        ({"language": "<|fr|>", "forced_decoder_ids": [[1, ENGLISH]]}, "fr"),
        ({"forced_decoder_ids": [[1, ENGLISH + 1]]}, "zh"),
        # Its config.json names English.
        ({"forced_decoder_ids": None}, "en"),
        ({"forced_decoder_ids": None, "task": "transcribe"}, None),
    ],
)
def test_a_fine_tuned_model_has_the_language_that_its_files_name(tmp_path, changes, language):
    for file in hub_model(WHISPER, weights=False).glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    (model,) = config(model={"source": str(tmp_path)}).models.values()
    assert load_text(model, model.source).speech.language == language
