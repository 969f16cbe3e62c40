"""llama.cpp's `kv_overrides`, `lora_scale` and `numa`."""

import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.support.engines.local import local_engine, scores
from tests.support.gateway import attached
from tests.support.http import ADMIN_KEY
from tests.support.parts import unavailable
from tests.support.references.forward_pass import Reference, assert_close
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint,
    checkpoint_gguf,
    checkpoint_reference,
    lora,
    lora_reference,
    results,
    small,
)
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp.adapter import LlamaCppOptions

OVERRIDES = {"llama.rope.freq_base": 50.0, "llama.attention.layer_norm_rms_epsilon": 0.01}
OVERRIDES |= {"llama.context_length": 200, "general.name": "mine"}
# ggml says so if it has been given a strategy before.
NUMA_TWICE = """
import sys, llama_cpp
from tokenport_adapters.local.llamacpp.load import load
from tokenport_adapters.registry import ReplicaSpec
load(ReplicaSpec("a", sys.argv[1], {"n_ctx": 64, "numa": sys.argv[2] or False}))
llama_cpp.llama_numa_init(1)
"""


def serving_with(options, **model):
    replica = {"source": str(checkpoint_gguf(0)), "options": options}
    return attached(replica, model=small(**model), admin_key=ADMIN_KEY)


def overridden(number):
    from transformers import AutoModelForCausalLM

    changed, rope = Reference(checkpoint(number)), {"rope_type": "default", "rope_theta": 50.0}
    changed.model = AutoModelForCausalLM.from_pretrained(
        checkpoint(number), rope_parameters=rope, rms_norm_eps=0.01
    )
    assert abs(changed.scores(IDS) - checkpoint_reference(number).scores(IDS)).max() > 0.1
    return changed


def test_overrides_give_the_numbers_of_a_changed_config_also_after_an_update():
    with serving_with({"kv_overrides": OVERRIDES}) as gateway:
        assert gateway.post("/tokenize", prompt="a")["max_model_len"] == 200
        assert_scores(gateway, overridden(0))
        update = {"source": str(checkpoint_gguf(1)), "version": 1}
        assert results(gateway.admin("models/smol/weights", **update))
        assert_scores(gateway, overridden(1), "1")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"llama.rope.base": 50.0}, "'llama.rope.base'.* no such key"),
        ({"llama.rope.freq_base": 50}, "expected float but got int"),
    ],
)
async def test_an_override_that_llama_cpp_passes_over_stops_the_load(overrides, cause):
    with pytest.raises(LoadError, match=cause):
        async with local_engine(checkpoint_gguf(0), {"kv_overrides": overrides}):
            pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_overrides": {"tokenizer.ggml.add_bos_token": True}}, "the gateway tokenises"),
        ({"kv_overrides": {"general.architecture": "qwen2"}}, "general.architecture"),
        ({"kv_overrides": {"general.name": "é" * 64}}, "127 bytes"),
        ({"kv_overrides": {"llama.context_length": 2**32}}, "32 bits"),
        ({"lora_scale": float("nan")}, "finite"),
        ({"numa": "mirror"}, "numactl"),
    ],
)
def test_a_value_that_cannot_work_is_refused(options, cause):
    with pytest.raises(ValidationError, match=cause):
        LlamaCppOptions(**options)


def test_a_scaled_adapter_is_pefts_and_the_base_model_stays_as_it_is():
    from peft.helpers import rescale_adapter_scale

    adapted = lora_reference(lora(1))
    with serving_with({"lora_scale": 0.4}, loras={"a": str(lora(1))}) as gateway:
        with rescale_adapter_scale(adapted.model, 0.4):
            assert_scores(gateway, adapted, model="smol:a")
        assert_scores(gateway, checkpoint_reference(0))


@pytest.mark.parametrize("numa", ["", "isolate"])
def test_ggml_is_given_a_numa_strategy_only_on_request(numa):
    if not Path("/sys/devices/system/node/node0").exists():
        unavailable("this machine shows no NUMA node")
    command = [sys.executable, "-c", NUMA_TWICE, checkpoint_gguf(0), numa]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("NUMA already initialized" in result.stderr) == bool(numa)


async def test_numa_changes_no_number():
    async with local_engine(checkpoint_gguf(0), {"numa": True}) as engine:
        assert_close(await scores(engine, IDS), checkpoint_reference(0).scores(IDS))
