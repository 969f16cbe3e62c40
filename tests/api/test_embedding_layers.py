"""Prompts and Dense layers on the local engines, against sentence-transformers."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.gateway import serving
from tests.support.http import ADMIN_KEY
from tests.support.parts import MINILM, gguf
from tests.support.references.forward_pass import TEXTS, assert_close
from tests.support.references.sentence_models import encoded, sentence_model
from tokenport.config.schema import ModelConfig
from tokenport.models.consistency import check_replica
from tokenport.text.dense_layers import load_dense_layer
from tokenport.text.embedding_settings import load_embedding_settings
from tokenport.text.load import load_text
from tokenport_adapters.errors import LoadError
from tokenport_adapters.registry import ReplicaSpec

PATH = "/v1/embeddings"
INPUTS = [*TEXTS, "Hi"]
PROMPTS = [{}, {"prompt_name": "passage"}, {"prompt": "In a word, "}, {"prompt": ""}]


@pytest.fixture(scope="module")
def gateway():
    llamacpp = {"engine": "llamacpp", "source": str(gguf(MINILM))}
    replicas = {"narrow": [llamacpp], "deep": [llamacpp, {"engine": "transformers"}]}
    shared = {"task": "embed", "accept_token_ids": True}
    models = {
        kind: {"source": str(sentence_model(kind)), "replicas": own, **shared}
        for kind, own in replicas.items()
    }
    with serving(config={"models": models, "admin_key": ADMIN_KEY}) as gateway:
        yield gateway


def vectors(gateway, model, given, **fields):
    reply = gateway.post(PATH, model=model, input=given, **fields)
    return np.array([each["embedding"] for each in reply["data"]])


@pytest.mark.parametrize("fields", PROMPTS, ids=str)
@pytest.mark.parametrize("model", ["narrow@llamacpp", "deep@llamacpp", "deep@transformers"])
def test_vectors_are_those_of_sentence_transformers(gateway, model, fields):
    wanted = encoded(model.partition("@")[0], INPUTS, **fields)
    assert_close(vectors(gateway, model, INPUTS, **fields), wanted, 1e-4)


def test_a_prompt_counts_in_the_usage_and_in_a_cut(gateway):
    count = gateway.post("/tokenize", model="narrow", prompt="Find the answer to: Hi")["count"]
    assert gateway.post(PATH, model="narrow", input="Hi")["usage"]["prompt_tokens"] == count
    long = ["word " * 300]
    assert "256" in gateway.refused(PATH, model="narrow", input=long)["message"]
    cut = vectors(gateway, "narrow", long, truncate_prompt_tokens=-1)
    assert_close(cut, encoded("narrow", long), 1e-4)


def test_dimensions_cut_the_last_layers_output(gateway):
    wanted = encoded("narrow", INPUTS, truncate_dim=8, normalize_embeddings=True)
    assert_close(vectors(gateway, "narrow", INPUTS, dimensions=8), wanted, 1e-4)


def test_token_ids_get_no_prompt(gateway):
    ids = gateway.post("/tokenize", model="narrow", prompt="Hi")["tokens"]
    assert_close(vectors(gateway, "narrow", ids), encoded("narrow", ["Hi"], prompt=""), 1e-4)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt_name": "title"}, "prompt_name", "passage"),
        ({"prompt_name": "query", "prompt": "a"}, "prompt_name", "cannot go with"),
        ({"prompt_name": "query", "input": [101, 102]}, "prompt_name", "token ids"),
        ({"prompt_name": "query", "truncate_prompt_tokens": 4}, "input", "no token after"),
        ({"dimensions": 49}, "dimensions", "48"),
    ],
)
def test_a_mistake_is_named(gateway, fields, param, words):
    error = gateway.refused(PATH, **{"model": "deep", "input": "a", **fields})
    assert error["param"] == param and words in error["message"]


def test_an_update_that_would_leave_the_layers_behind_is_refused(gateway):
    reply = gateway.admin("models/narrow/weights", source=str(gguf(MINILM)), version=1)
    assert reply.status_code == 400 and "Dense" in reply.json()["error"]["message"]


def test_a_gguf_file_that_holds_the_layers_too_is_refused(monkeypatch):
    from tokenport_adapters.local.llamacpp import load

    spec = ReplicaSpec("a", str(gguf(MINILM)), {}, task="embed")
    # llama.cpp reads Dense layers for EmbeddingGemma only, so another tensor stands in for them.
    monkeypatch.setattr(load, "_DENSE_TENSORS", (b"token_embd.weight",))
    config = ModelConfig(source=str(sentence_model("narrow")), task="embed")
    with closing(load.load(spec).runner) as runner, pytest.raises(LoadError, match="apply again"):
        check_replica(SimpleNamespace(name="a", engine=runner), load_text(config, config.source), 0)


@pytest.mark.parametrize(
    ("activation", "dtype", "is_safetensors"),
    [
        ("ReLU", "float32", False),
        ("Sigmoid", "bfloat16", True),
        ("SiLU", "float16", True),
        ("GELU", "float32", True),
    ],
)
def test_each_activation_and_kind_of_file_is_read(tmp_path, activation, dtype, is_safetensors):
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense

    torch.manual_seed(0)
    module = Dense(6, 4, activation_function=getattr(torch.nn, activation)())
    module.to(getattr(torch, dtype)).save(str(tmp_path), safe_serialization=is_safetensors)
    rows = 5 * torch.randn(8, 6)
    wanted = module.float()({"sentence_embedding": rows})["sentence_embedding"].detach()
    assert_close(load_dense_layer(tmp_path, False).apply(rows.numpy()), wanted, 1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("2_Dense/config.json", {"out_features": 33}, "asks for"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "pooled vector"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, "'title'"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
    ],
)
def test_files_that_cannot_be_followed_stop_the_load(tmp_path, file, changes, cause):
    def without_the_encoder(folder, _):
        return [] if folder.endswith("Dense") else ["model.safetensors"]

    folder = shutil.copytree(sentence_model("narrow"), tmp_path / "m", ignore=without_the_encoder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    with pytest.raises(LoadError, match=cause):
        load_embedding_settings(ModelConfig(source=str(folder), task="embed"))
