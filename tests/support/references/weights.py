"""Small random models with SmolLM2's tokenizer, and LoRA adapters, each with its reference."""

import os
import subprocess
import sys
from functools import cache

from tests.support.parts import (
    SMOL,
    cached,
    converted,
    copy_tokenizer,
    hub_model,
    llama_source,
)
from tests.support.references.answer_cache import recipe_digest
from tests.support.references.forward_pass import Reference, assert_close

# Longer than a block of vLLM's prefix cache.
IDS = [504, 3575, 282, 4649, 314, 7042, 28] * 20

_SMALL = {"vocab_size": 49152, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
_ATTENTION |= {"max_position_embeddings": 256}
_SLIDING = {**_ATTENTION, "head_dim": 32, "sliding_window": 8}
_SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}
_THREE_OF_FOUR = {"num_hidden_layers": 4}
_THREE_OF_FOUR |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {**_ATTENTION, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = {**_HYBRID, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 16}
ARCHITECTURES = {
    "llama": _ATTENTION,
    "mistral": {**_ATTENTION, "sliding_window": 8},
    "cohere2": {**_SLIDING, **_THREE_OF_FOUR, "logit_scale": 1.0, "rotary_pct": 1.0},
    "gemma3_text": _SLIDING,
    # The last two layers use the keys and values of the first two.
    "gemma4_text": {
        **_SLIDING,
        **{"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2},
        **{"num_kv_shared_layers": 2, "global_head_dim": 64, "hidden_size_per_layer_input": 8},
        "vocab_size_per_layer_input": 49152,
    },
    "gpt_oss": _SLIDING | _EXPERTS,
    "olmo3": _SLIDING | _THREE_OF_FOUR,
    # The second layer scales its queries by their position, in steps of `floor_scale`.
    "llama4_text": {
        **_ATTENTION,
        **{"head_dim": 32, "intermediate_size_mlp": 64, "num_local_experts": 4},
        **{"attention_chunk_size": 8, "no_rope_layer_interval": 2, "floor_scale": 16},
    },
    "qwen3_next": {
        **_DELTA_NET,
        **{"num_experts": 4, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    },
    "qwen3_5_text": _DELTA_NET,
    "lfm2": {
        **_ATTENTION,
        **{"layer_types": ["conv", "full_attention"], "block_ff_dim": 64, "block_multiple_of": 64},
        **{"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True},
    },
    "granitemoehybrid": {
        **_HYBRID | _EXPERTS | _MAMBA2,
        **{"shared_intermediate_size": 64, "attention_multiplier": 0.125},
    },
    # Each layer has both attention and a state.
    "falcon_h1": {**_ATTENTION, **_MAMBA2, "mamba_d_ssm": 128},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1},
    "mamba": {"state_size": 16},
    # Its cache has a window that its masks ignore.
    "moshi": {**_ATTENTION, "sliding_window": 8, "ffn_dim": 128},
    "rwkv": {"context_length": 256},
    "bloom": {"n_head": 2},
    "openai-gpt": {"n_head": 2, "n_positions": 256},
}


def random_model(architecture, **changes):
    """A tiny model of one of `ARCHITECTURES`, whose windows are far shorter than its context."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **_SMALL | ARCHITECTURES[architecture] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype="float32").eval()
    for name, parameter in model.named_parameters():
        # Biases start at zero, and would then hide padding that gets into a state.
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.1)
        # Gemma 4 leaves the scale of its attention to these. At 1, the softmax is so sharp that
        # a plain float32 pass is itself over 1e-4 from a float64 one.
        if architecture == "gemma4_text" and name.endswith("q_norm.weight"):
            parameter.data.fill_(len(parameter) ** -0.5)
    return model


def _load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def checkpoint(number, tied=True):
    """With `tied` off it has an output head of its own, and vLLM can reload it in place."""

    def build(folder):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(number)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
        config = AutoConfig.from_pretrained(
            hub_model(SMOL), **sizes, tie_word_embeddings=tied, initializer_range=0.1
        )
        AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(folder)
        copy_tokenizer(SMOL, folder)

    return cached(f"{'tied' if tied else 'untied'}-{number}-{recipe_digest(build)}", build)


def untied(number):
    return checkpoint(number, tied=False)


def small(**settings):
    """A model's entry in a config, for a test that needs real engines but no sensible text."""
    return {"source": str(checkpoint(0)), **settings}


@cache
def checkpoint_gguf(number):
    return converted(checkpoint(number))


@cache
def checkpoint_reference(number):
    return Reference(checkpoint(number))


def lora(number, base=None):
    """A folder as peft saves it, with the GGUF file that llama.cpp's converter puts beside it."""
    base = base or checkpoint(0)

    def build(folder):
        import peft
        import torch

        torch.manual_seed(number)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(_load(base), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        model.save_pretrained(folder)
        source = llama_source()
        command = [sys.executable, source / "convert_lora_to_gguf.py", folder, "--outtype", "f32"]
        environment = {**os.environ, "PYTHONPATH": str(source / "gguf-py")}
        subprocess.run([*command, "--base", base], env=environment, check=True)

    return cached(f"{base.name}-lora-{number}-{recipe_digest(build)}", build)


@cache
def lora_reference(adapter, base=None):
    import peft

    adapted = Reference(base or checkpoint(0))
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, adapter).eval()
    return adapted


def assert_scores(gateway, expected, version=None, **fields):
    """Scoring and sampling, twice, so that a prefix that was cached before would show."""
    for _ in range(2):
        choice = gateway.complete(IDS, max_tokens=3, logprobs=0, return_token_ids=True, **fields)
        scores = expected.scores(IDS + choice["token_ids"])
        assert_close(choice["logprobs"]["token_logprobs"], scores[len(IDS) - 1 :])
    (scored,) = gateway.score(prompt=IDS, **fields)
    assert_close(scored["logprobs"][1:], scores[: len(IDS) - 1])
    assert version is None or choice["weight_version"] == scored["weight_version"] == version


def results(response):
    assert response.status_code == 200, response.text
    return {replica["name"]: replica["result"] for replica in response.json()["replicas"]}
