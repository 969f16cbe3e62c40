"""Each page's commands and programs, run as they are written, on a real gateway."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from tests.support.gateway import attached, serving, smol_config
from tests.support.http import ADMIN_KEY
from tests.support.pages import PAGES, blocks, commands, file_name, last_step_of
from tests.support.parts import SMOL, gguf, hub_model
from tests.support.references.weights import checkpoint, checkpoint_gguf, lora, small
from tests.support.speech import SHORT, spoken

pytestmark = pytest.mark.slow


class Reader:
    """Follows a page from top to bottom, in a folder of its own."""

    def __init__(self, folder):
        self._folder = folder

    def follow(self, page, gateway, stand_ins=None):
        """Returns all that was printed."""
        printed = last = program = ""
        stand_ins = {"http://127.0.0.1:8000": gateway.url, **(stand_ins or {})}
        for language, text in blocks(page, "sh", "python", "yaml", "json"):
            for written, real in {**stand_ins, "localhost:8000": gateway.url}.items():
                text = text.replace(written, str(real))
            if name := file_name(text):
                (self._folder / name).write_text(text)
            elif language == "python":
                program += text
            elif language == "sh":
                printed += (last := "".join(self._run(*each) for each in commands(text)))
            elif language == "json" and last.startswith("{"):
                assert keys(json.loads(text)) == keys(json.loads(last))
        return printed + (self._call([sys.executable, "-c", program]) if program else "")

    def _run(self, written, words):
        if words[0] == "curl":
            return self._call(written.replace("curl", "curl -sS --fail-with-body", 1), shell=True)
        if words[0] in ("echo", "lm_eval") or (words[0] == "tokenport" and words[1] != "serve"):
            return self._call(written, shell=True)
        return ""

    def _call(self, command, **options):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {**os.environ, "PATH": path, "ADMIN_KEY": ADMIN_KEY}
        variables["HF_DATASETS_CACHE"] = str(self._folder)
        options |= {"cwd": self._folder, "env": variables, "capture_output": True, "text": True}
        result = subprocess.run(command, **options)
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr[-3000:]}"
        return result.stdout


def keys(value):
    if isinstance(value, list):
        return [keys(each) for each in value[:1]]
    return {key: keys(each) for key, each in value.items()} if isinstance(value, dict) else None


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


@pytest.fixture(scope="module")
def gateway():
    replicas = [{"name": name, "source": str(gguf(SMOL))} for name in ("cpu", "gpu")]
    with attached(*replicas, admin_key=ADMIN_KEY) as gateway:
        yield gateway


ON_THE_USUAL_GATEWAY = {
    "verify": "agrees",
    "decoding": "Paris",
    "evaluation": "|acc   |↑  |",
    "generate": '"aborted":0',
    "model-outputs": "(2, 49152)",
    "operations": '"state":"draining"',
    "reinforcement-learning": " 0\n",
    "sessions": "tokens are in the loss",
    "trainers": '"sampling_mask":[[',
    "structured-output": "city=",
}


@pytest.mark.parametrize("page", ON_THE_USUAL_GATEWAY)
def test_a_pages_examples_work(reader, gateway, page):
    assert gateway.admin("models/smol/replicas/gpu/resume").is_success
    assert ON_THE_USUAL_GATEWAY[page] in reader.follow(page, gateway, {SMOL: hub_model(SMOL)})


def test_the_readme_works_on_what_make_serve_starts(reader):
    with serving(*last_step_of(["make", "serve"])[2:]) as gateway:
        printed = reader.follow("README", gateway)
    for words in ("The capital of France is Paris.", '"sum_logprob"', "' Paris' -0."):
        assert words in printed


def test_the_example_of_embeddings_works_on_the_gateway_that_it_starts(reader):
    (_, script), *_ = blocks("embeddings", "sh")
    with serving(*next(commands(script))[1][2:]) as gateway:
        assert len(json.loads(reader.follow("embeddings", gateway))["data"]) == 2


def test_the_examples_of_transcription_work_on_the_gateway_that_they_start(reader, tmp_path):
    (tmp_path / "speech.wav").write_bytes(spoken(SHORT))
    (_, script), *_ = blocks("transcription", "sh")
    with serving(*next(commands(script))[1][2:]) as gateway:
        printed = reader.follow("transcription", gateway)
    assert printed.startswith("1\n00:00:00,000 --> ") and "' evening' -" in printed


@pytest.mark.large
def test_the_examples_of_agents_work_on_the_gateway_that_they_start(reader, monkeypatch):
    (_, script), *_ = blocks("agents", "sh")
    (_, serve), *exports = commands(script)
    with serving(*serve[2:]) as gateway:
        for name, value in (each.split("=") for _, words in exports for each in words[1:]):
            monkeypatch.setenv(name, value.replace("http://127.0.0.1:8000", gateway.url))
        printed = reader.follow("agents", gateway)
    assert "23" in printed and "545" in printed


def test_the_examples_of_batch_jobs_work(reader, gateway, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\nWhat is the capital of France?\n")
    pairs = pyarrow.table({"question": ["2 + 2 ="], "answer": [" 4"]})
    pyarrow.parquet.write_table(pairs, tmp_path / "pairs.parquet")
    config = smol_config({"source": str(gguf(SMOL))})
    (tmp_path / "tokenport.yaml").write_text(yaml.safe_dump(config))
    assert reader.follow("batch", gateway).count("1 succeeded, 0 failed") == 2


def test_the_examples_of_updates_work(reader, tmp_path):
    files = {
        "/checkpoints/step-7.gguf": checkpoint_gguf(1),
        "/checkpoints/step-7": checkpoint(1),
        "/adapters/poet-2": lora(1),
    }
    replicas = [{"name": "cpu"}, {"name": "gguf", "source": str(checkpoint_gguf(0))}]
    settings = {"admin_key": ADMIN_KEY, "state_dir": str(tmp_path / "state")}
    with attached(*replicas, model=small(), **settings) as gateway:
        assert reader.follow("weights", gateway, files).count('"result":"updated"') == 4


def test_the_examples_of_the_fastapi_app_work(reader, gateway):
    assert reader.follow("fastapi", gateway, {SMOL: hub_model(SMOL)}) == " Paris\n403\n200\n"


def test_the_example_of_a_logits_processor_works(tmp_path):
    ((_, config),), ((_, module),) = blocks("decoding", "yaml"), blocks("decoding", "python")
    (tmp_path / file_name(module)).write_text(module)
    config = yaml.safe_load(config.replace(SMOL, str(checkpoint_gguf(0))))
    with serving(config=config, env={**os.environ, "PYTHONPATH": str(tmp_path)}) as gateway:
        chosen = [{"name": "favour", "args": {"token": 7042, "bonus": 99}}]
        assert gateway.complete("a", max_tokens=1, logits_processors=chosen)["text"] == " Paris"


def test_no_page_with_a_request_is_left_out():
    def has_requests(page):
        scripts = [text for _, text in blocks(page, "sh", "python")]
        return any(":8000" in each for each in scripts)

    followed = {*ON_THE_USUAL_GATEWAY, "README", "embeddings", "batch", "weights", "agents"}
    followed.add("transcription")
    assert set(filter(has_requests, PAGES)) == followed
