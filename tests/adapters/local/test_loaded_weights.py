"""Loaded weights never change with their files, and a restart never loads others in their name."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support.engines.local import local_engine, restart, restarted, scores, steps
from tests.support.images import encoded, painted
from tests.support.parts import SMOL, VLM, hub_model, llama_source, require
from tests.support.references.forward_pass import TEXTS, assert_close, tokenizer
from tests.support.references.weights import (
    IDS,
    checkpoint,
    checkpoint_gguf,
    checkpoint_reference,
    lora,
    lora_reference,
)
from tokenport_adapters.errors import EngineUnavailable, LoadError
from tokenport_adapters.local.llamacpp.tokenizer_process import GgufTokenizerProcess
from tokenport_adapters.local.transformers.multimodal import MediaReader
from tokenport_adapters.protocol import Job, Media, Pooling
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.updates import Files

pytestmark = pytest.mark.slow

WEIGHTS, CPU = "model.safetensors", {"device": "cpu"}
OFFLOADED = dict.fromkeys(
    ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
)
OFFLOADED["model.layers"] = "disk"


def overwrite(file, other):
    """Write another file's bytes into this one and keep its time, so that little tells of it."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.write(other.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


class Copy:
    """A copy of the first checkpoint, as one engine needs it."""

    def __init__(self, engine, folder):
        if engine == "transformers":
            self.source, self.options = shutil.copytree(checkpoint(0), folder / "model"), CPU
            self.file, self.other = self.source / WEIGHTS, checkpoint(1) / WEIGHTS
        else:
            self.file = shutil.copyfile(checkpoint_gguf(0), folder / "model.gguf")
            self.source, self.options = folder, {"filename": "m*.gguf", "n_gpu_layers": 0}
            self.other = checkpoint_gguf(1)


@pytest.mark.parametrize("kind", ["transformers", "llamacpp"])
async def test_weights_and_adapters_outlast_their_files_but_do_not_restart_from_others(
    kind, tmp_path
):
    copy, adapter = Copy(kind, tmp_path), shutil.copytree(lora(1), tmp_path / "adapter")
    async with local_engine(copy.source, copy.options) as engine:
        await engine.add_lora("a", await engine.inspect_lora(str(adapter)))
        overwrite(copy.file, copy.other)
        for pattern in ("*.safetensors", "*.gguf"):
            overwrite(next(adapter.glob(pattern)), next(lora(2).glob(pattern)))
        assert_close(await scores(engine, IDS), checkpoint_reference(0).scores(IDS))
        assert_close(await scores(engine, IDS, lora="a"), lora_reference(lora(1)).scores(IDS))
        assert not await restart(engine)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("transformers", {"device_map": OFFLOADED}),
        ("llamacpp", {"use_mmap": True, "n_gpu_layers": 0}),
    ],
    ids=["offloaded to disk", "use_mmap"],
)
async def test_weights_that_stay_in_their_file_give_no_reply_once_it_changes(
    kind, options, tmp_path
):
    copy = Copy(kind, tmp_path)
    async with local_engine(copy.file if kind == "llamacpp" else copy.source, options) as engine:
        assert_close(await scores(engine, IDS), checkpoint_reference(0).scores(IDS))
        info = engine.info
        overwrite(copy.file, copy.other)
        with pytest.raises(EngineUnavailable):
            await scores(engine, IDS)
        assert not await restarted(engine, info)


async def test_an_embedding_outlasts_its_files_and_other_settings_stop_a_restart(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        transformers.BertModel(config).save_pretrained(tmp_path / name)
    file, job = tmp_path / "a" / WEIGHTS, Job([5, 6, 7], 0, pooling=Pooling("mean", True))
    original = shutil.copyfile(file, tmp_path / "original")
    async with local_engine(file.parent, CPU, task="embed") as engine:
        before = (await steps(engine, job))[-1].embedding
        overwrite(file, tmp_path / "b" / WEIGHTS)
        assert (await steps(engine, job))[-1].embedding == before
        overwrite(file, original)
        config.layer_norm_eps = 0.1
        config.save_pretrained(file.parent)
        assert not await restart(engine)


async def test_a_restart_loads_the_file_that_the_pattern_first_matched(tmp_path):
    copy = Copy("llamacpp", tmp_path)
    async with local_engine(copy.source, copy.options) as engine:
        (tmp_path / "model-2.gguf").symlink_to(copy.other)
        assert await restart(engine)
        assert_close(await scores(engine, IDS), checkpoint_reference(0).scores(IDS))


async def test_after_a_restart_an_adapters_key_leads_to_no_other_files():
    async with local_engine(checkpoint_gguf(0)) as engine:
        await engine.add_lora("a", await engine.inspect_lora(str(lora(1))))
        assert await restart(engine)
        await engine.add_lora("a", await engine.inspect_lora(str(lora(2))))
        assert_close(await scores(engine, IDS, lora="a"), lora_reference(lora(1)).scores(IDS))


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["adapter_model.safetensors", "adapter_config.json"], "."),
        (["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"], "m-00001-of-00002.gguf"),
    ],
)
def test_a_stamp_covers_every_file_that_decides_the_numbers(names, path, tmp_path):
    for name in names:
        (tmp_path / name).write_text("1")
    files = Files.at(tmp_path / path)
    (tmp_path / "README.md").touch()
    files.check_unchanged()
    (tmp_path / names[1]).write_text("22")
    with pytest.raises(LoadError, match="changed"):
        files.check_unchanged()


def test_a_vision_model_reads_images_by_the_processor_that_it_started_with(tmp_path):
    source, skip = hub_model(VLM, weights=False), shutil.ignore_patterns(WEIGHTS)
    folder = shutil.copytree(source, tmp_path / "model", ignore=skip)
    spec = ReplicaSpec("a", str(folder), processor_options={"do_image_splitting": False})
    media = (Media("image", "image/png", encoded(painted("red")), "", 0, 0, 1),)
    module = SimpleNamespace(forward=lambda pixel_values: None, base_model=None)
    reader = MediaReader(module, spec, {})
    expected = MediaReader(module, spec, {})(media, [0])[0]["pixel_values"]
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0, 0, 0]}))
    assert torch.equal(reader(media, [0])[0]["pixel_values"], expected)


def test_a_restarted_gguf_tokenizer_keeps_its_vocabulary(tmp_path):
    require("llama_cpp")
    process = GgufTokenizerProcess(file := shutil.copyfile(checkpoint_gguf(0), tmp_path / "m.gguf"))
    shutil.copyfile(llama_source() / "models" / "ggml-vocab-gpt-2.gguf", file)
    try:
        process.close()
        assert process.encode(TEXTS[3], False) == tokenizer(SMOL).encode(TEXTS[3])
    finally:
        process.close()
