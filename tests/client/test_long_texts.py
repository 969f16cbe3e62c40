"""Perplexity past the gateway's limits, across an update, and with mistakes."""

import math

import pytest
from typer.testing import CliRunner

from tests.support.engines.scripted import playing, scripted_gateway
from tests.support.gateway import free_port
from tests.support.http import ADMIN_KEY
from tests.support.parts import GPT2, ROOT, SMOL, T5
from tests.support.references.forward_pass import TEXTS, tokenizer
from tokenport.cli.commands import app
from tokenport.client import Client, GatewayError
from tokenport.client.long_text import tokenize_long
from tokenport_adapters.protocol import Logprob, Step

LONG = (ROOT / "LICENSE").read_text() + "".join(TEXTS) * 20 + "ab " * 900 + "龘你好" * 500


def in_pieces(text, name, most):
    def tokenize(piece):
        if len(piece) > most:
            raise GatewayError("Too long.", 400, "limit_exceeded")
        return (yield piece)

    call, ids = tokenize_long(text, tokenize), None
    try:
        while True:
            ids = tokenizer(name).encode(call.send(ids), add_special_tokens=False)
    except StopIteration as end:
        return end.value.tolist()


@pytest.mark.parametrize("most", [1500, 3000, 7000])
@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_pieces_give_the_ids_of_the_whole_text(name, most):
    # T5 has no Chinese, and makes one token of all of it.
    text = LONG.rstrip("龘你好") if name == T5 else LONG
    assert in_pieces(text, name, most) == tokenizer(name).encode(text, add_special_tokens=False)


def test_a_text_that_repeats_itself_is_exact_or_refused():
    refused = 0
    for length in range(1, 31):
        text = "." * length + "a" * 1200 + " long."
        try:
            assert in_pieces(text, SMOL, 1000) == tokenizer(SMOL).encode(text)
        except ValueError as error:
            assert "max_text_chars" in str(error)
            refused += 1
    assert 0 < refused < 30


@pytest.mark.parametrize(
    "limits", [{"max_text_chars": 2000}, {"max_text_tokens": 1500}, {"max_body_bytes": 8000}]
)
def test_each_token_of_a_text_past_the_limits_is_scored_once(limits):
    with scripted_gateway(limits=limits) as gateway:
        result = Client(gateway.url, "org/smol").perplexity(LONG, stride=200, batch_size=1)
        scored = [each for job in gateway.engine.jobs for each in job.prompt[job.scoring.start :]]
    assert scored == tokenizer(SMOL).encode(LONG)
    assert (result.tokens, result.perplexity) == (len(scored), pytest.approx(math.exp(0.5)))


def test_an_update_between_windows_is_an_error_and_no_figure(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with scripted_gateway(admin_key=ADMIN_KEY) as gateway:
        client = Client(gateway.url, "org/smol", admin_key=ADMIN_KEY)

        def update(done, _):
            if done == 4:
                client.update_weights(tmp_path, "new")

        with pytest.raises(GatewayError) as caught:
            client.perplexity("a b c d e f", window=4, batch_size=1, on_progress=update)
        assert caught.value.code == "weight_version_unavailable"
        assert client.perplexity("a b").weight_version == "new"


def test_an_impossible_token_or_a_very_long_word_gives_infinity(scripted):
    client = Client(scripted.url, "org/smol")
    result = client.perplexity("龘" * 600)
    assert (result.words, result.bytes, result.word_perplexity) == (1, 1800, math.inf)

    def impossible(job):
        scores = (Logprob(-math.inf, 1, []),) * (len(job.prompt) - 1)
        return playing(Step(scores=scores), Step(finish="length"))(job)

    scripted.engine.script = impossible
    assert client.perplexity("a b").bits_per_byte == math.inf


def run(scripted, file, *flags):
    command = ["perplexity", str(file), "--url", scripted.url, *flags]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_the_command_prints_a_table_and_on_a_terminal_a_bar(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    (file := tmp_path / "a.txt").write_text("one two")
    result = run(scripted, file)
    table = dict(line.split() for line in result.stdout.splitlines())
    assert (table["perplexity"], table["tokens"], table["model"]) == ("1.6487", "2", "org/smol")
    assert "100%" in result.stderr


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (None, (), "No such file"),
        (b"", (), "is empty"),
        ("café".encode("cp1252"), (), "Save it as UTF-8"),
        (b"a", ("--window=257",), "context of 256"),
        (b"a", ("--window=4", "--stride=5"), "window of 4"),
        (b"a", ("--model=other",), "Use one of: org/smol"),
        (b"a", (f"--url=http://127.0.0.1:{free_port()}",), "no gateway answers"),
    ],
    ids=["missing", "empty", "encoding", "window", "stride", "model", "url"],
)
def test_a_mistake_is_one_line(scripted, tmp_path, content, flags, words):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    result = run(scripted, tmp_path / "a.txt", *flags)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and words in line
