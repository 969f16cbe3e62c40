"""Models from the hub, when the hub moves on or cannot be reached."""

import json
import subprocess
import sys

import pytest
from tokenizers.normalizers import Lowercase

from tests.support.engines.local import local_engine, restart, scores
from tests.support.gateway import run_cli, serving
from tests.support.http import user
from tests.support.hub import REPOSITORY, running_hub
from tests.support.references.forward_pass import assert_close
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint,
    checkpoint_gguf,
    checkpoint_reference,
)
from tokenport.config.schema import ModelConfig
from tokenport.text.load import load_text
from tokenport_adapters.errors import LoadError

DOWNLOAD = (
    "import huggingface_hub as h, sys; h.snapshot_download(sys.argv[1], allow_patterns='a.*')"
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub for child processes only, with a cache of its own."""
    for number in (0, 1):
        checkpoint_gguf(number)
    with running_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"filename": "*.gguf"}], ids=str)
async def test_a_restart_loads_the_commit_that_it_began_with(hub, options):
    def push(number):
        files = {name: checkpoint(number) / name for name in ("config.json", "model.safetensors")}
        hub.push(files | {"model.gguf": checkpoint_gguf(number)})

    push(0)
    async with local_engine(REPOSITORY, options) as engine:
        push(1)
        assert await restart(engine)
        assert_close(await scores(engine, IDS), checkpoint_reference(0).scores(IDS))


@pytest.mark.parametrize("others", [[], ["config.json"]], ids=["alone", "beside a config"])
def test_a_gguf_file_that_is_already_downloaded_starts_without_the_hub(hub, others, monkeypatch):
    files = {"a.gguf": checkpoint_gguf(0), "b.gguf": checkpoint_gguf(1)}
    hub.push(files | {name: checkpoint(0) / name for name in others})
    subprocess.run([sys.executable, "-c", DOWNLOAD, REPOSITORY], check=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with serving(REPOSITORY, "-o", "filename=a.gguf") as gateway:
        assert_scores(gateway, checkpoint_reference(0))
        assert gateway.complete("The capital", max_tokens=1)["finish_reason"]


def test_local_dir_takes_only_the_chosen_file_and_then_starts_without_the_hub(
    hub, tmp_path, monkeypatch
):
    hub.push({"a.gguf": checkpoint_gguf(0), "b.gguf": checkpoint_gguf(1)})
    folder = tmp_path / "models"
    for is_offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
        with serving(REPOSITORY, "-o", "filename=b.*", "-o", f"local_dir={folder}") as gateway:
            assert_scores(gateway, checkpoint_reference(1))
        assert list(tmp_path.rglob("*.gguf")) == [folder / "b.gguf"]
    assert "is a path" in run_cli("serve", folder, "-o", "local_dir=x", "--port", 0).stderr


def test_the_tokenizer_comes_from_its_revision_and_all_else_from_the_models(hub, tmp_path):
    from transformers import PreTrainedTokenizerFast

    def push(folder, number):
        files = {file.name: file for file in folder.glob("*.json")}
        hub.push(files | {"model.gguf": checkpoint_gguf(number)})

    changed = PreTrainedTokenizerFast.from_pretrained(checkpoint(0))
    changed.backend_tokenizer.normalizer = Lowercase()
    changed.chat_template = "{% for m in messages %}Q: {{ m.content }}{% endfor %}"
    changed.save_pretrained(folder := tmp_path / "changed")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": changed.chat_template, "eos_token": changed.eos_token})
    )
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 1}))
    push(folder, 1)
    push(checkpoint(0), 0)
    model = {"source": REPOSITORY, "replicas": [{"engine": "llamacpp"}]}
    model |= {"tokenizer_revision": next(iter(hub.commits)), "use_generation_config": True}
    with serving(config={"models": {"smol": model}}) as gateway:
        wanted = changed.apply_chat_template(user("PARIS"))["input_ids"]
        assert gateway.post("/tokenize", messages=user("PARIS"))["tokens"] == wanted
        assert_scores(gateway, checkpoint_reference(0))
        assert len(gateway.complete("a", temperature=0, return_token_ids=True)["token_ids"]) > 1


def test_a_tokenizer_on_the_disk_has_no_revision():
    config = ModelConfig(source=str(checkpoint(0)), tokenizer_revision="v2")
    with pytest.raises(LoadError, match="is a path"):
        load_text(config, config.source)
