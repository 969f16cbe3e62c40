import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines.drive import Driver
from tests.support.parts import SMOL, hub_model, require
from tests.support.references.forward_pass import Reference, assert_close
from tests.support.references.weights import checkpoint
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.transformers import cache_layers, onednn
from tokenport_adapters.local.transformers import load as loading
from tokenport_adapters.protocol import Job, Scoring
from tokenport_adapters.registry import ReplicaSpec

PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]


@pytest.fixture
def load(tiny_model, monkeypatch):
    """Return a function that loads a model, and gives its runner and transformers' module."""
    modules, wrap = [], loading.CausalLM
    monkeypatch.setattr(
        loading, "CausalLM", lambda *given: modules.append(given[0]) or wrap(*given)
    )

    def with_options(source=None, **options):
        spec = ReplicaSpec("tiny", str(source or tiny_model("llama")), {"device": None, **options})
        return loading.load(spec).runner, modules[-1]

    return with_options


def check_scores(runner, folder, tolerance=1e-3):
    jobs = [Job(prompt, 3, logprobs=0, scoring=Scoring()) for prompt in PROMPTS]
    for job, outcome in zip(jobs, Driver(runner).run(jobs), strict=True):
        expected = Reference(folder).scores(job.prompt + outcome.ids)
        assert_close(outcome.scores + outcome.logprobs, expected, tolerance)


def test_a_cpu_defaults_to_float32_and_auto_means_the_checkpoints_type(load):
    assert load(hub_model(SMOL), device="cpu")[0].info.precision == "float32"
    runner, module = load(hub_model(SMOL), dtype="auto")
    assert (runner.info.precision, module.dtype) == ("bfloat16", torch.bfloat16)


def test_tf32_is_off_whatever_it_was(load):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    load()
    assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)


@pytest.mark.parametrize("counts", [None, range(99), range(2, 5)])
def test_linear_layers_score_alike_on_either_library(load, tiny_model, monkeypatch, counts):
    monkeypatch.setattr(onednn, "_token_counts", lambda: counts)
    runner, module = load(device="cpu")
    is_switched = bool(counts and torch.backends.mkldnn.is_available())
    assert ("forward" in vars(module.lm_head)) == is_switched
    check_scores(runner, tiny_model("llama"))


def test_with_offloading_a_tied_weight_stays_at_the_address_that_accelerate_knows(load):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    runner, module = load(checkpoint(0), device_map={**places, "model.layers": "disk"})
    known = module.model.layers[0].input_layernorm._hf_hook.tied_params_map
    assert set(known) == {module.lm_head.weight.data_ptr()}
    check_scores(runner, checkpoint(0))


def test_onednn_can_be_turned_off(load, monkeypatch):
    monkeypatch.setattr(onednn, "_token_counts", lambda: range(99))
    assert "forward" not in vars(load(device="cpu", onednn=False)[1].lm_head)


def removed(*_):
    raise AttributeError("removed in this release")


@pytest.mark.parametrize(
    "operator",
    [removed, lambda inputs, weight, *_: inputs @ weight.T],
    ids=["missing", "ignores the bias"],
)
def test_linear_layers_stay_plain_if_the_onednn_operator_fails_its_trial(
    load, tiny_model, monkeypatch, operator
):
    monkeypatch.setattr(onednn, "_token_counts", lambda: range(99))
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    runner, module = load(device="cpu")
    assert "forward" not in vars(module.lm_head)
    check_scores(runner, tiny_model("llama"))


def test_the_installed_transformers_lets_the_kv_cache_be_updated_in_place():
    assert cache_layers.can_update_in_place()


@pytest.mark.parametrize(
    ("method", "changed"),
    [("lazy_initialization", removed), ("update", lambda layer, *_: (layer.keys, layer.values))],
    ids=["missing", "drops the new token"],
)
def test_the_kv_cache_is_copied_if_the_in_place_update_fails_its_trial(
    load, tiny_model, monkeypatch, caplog, method, changed
):
    monkeypatch.setattr(cache_layers._InPlaceLayer, method, changed)
    runner, _ = load()
    assert "cannot be updated in place" in caplog.text
    check_scores(runner, tiny_model("llama"))


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_the_attention_implementation_is_used(load, tiny_model, name):
    runner, module = load(attn_implementation=name)
    assert module.config._attn_implementation == name
    check_scores(runner, tiny_model("llama"))


def test_max_memory_and_device_map_place_the_layers(load, tiny_model):
    runner, module = load(device_map="auto", max_memory={"cpu": "13MB"})
    assert "disk" in module.hf_device_map.values()
    check_scores(runner, tiny_model("llama"))


def test_quantization_config_quantises(load, tiny_model):
    require("bitsandbytes")
    runner, module = load(quantization_config={"load_in_8bit": True})
    assert module.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
    assert runner.info.precision == "bitsandbytes/float32"
    assert len(Driver(runner).run([Job([5, 6], 3)])[0].ids) == 3


def test_compile_sends_the_model_through_torch_compile(load, tiny_model):
    graphs = []
    runner, _ = load(compile={"backend": lambda graph, _: graphs.append(graph) or graph.forward})
    assert graphs
    check_scores(runner, tiny_model("llama"))


def test_a_revision_reaches_the_hub(load):
    assert load(SMOL, revision=hub_model(SMOL).name)[0].info.vocab_size == 49152
    with pytest.raises((OSError, ValueError)):
        load(SMOL, revision="no-such-branch")


def test_a_models_own_code_runs_only_if_trusted(load, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "custom")
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "own"
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(folder)
    assert type(load(folder, trust_remote_code=True)[1]).__name__ == "OwnModel"


def test_missing_weights_are_refused_and_not_filled_at_random(load, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "partial")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(LoadError, match="lm_head"):
        load(folder)


def test_a_cache_smaller_than_one_context_is_refused(load):
    with pytest.raises(LoadError, match="cache_tokens"):
        load(cache_tokens=100)
