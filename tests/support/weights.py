"""Other weights for SmolLM2, and LoRA adapters for it, each with its reference."""

import os
import subprocess
import sys
from functools import cache

from tests.support.parts import (
    SMOL,
    cached,
    convert_to_gguf,
    copy_tokenizer,
    hub_model,
    llama_source,
)
from tests.support.reference import Reference, reference


def _load():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(hub_model(SMOL), dtype="float32")


def checkpoint(number):
    """SmolLM2 with noise on every weight, its embeddings too. 0 is SmolLM2 itself."""

    def build(folder):
        import torch

        torch.manual_seed(number)
        model = _load()
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        copy_tokenizer(SMOL, folder)

    return cached(f"smol-step-{number}", build) if number else hub_model(SMOL)


def checkpoint_gguf(number):
    def build(folder):
        convert_to_gguf(checkpoint(number), folder / "model.gguf")

    return cached(f"smol-step-{number}-gguf", build) / "model.gguf"


@cache
def checkpoint_reference(number):
    return Reference(checkpoint(number)) if number else reference(SMOL)


def lora(number):
    """A folder as peft saves it, with the GGUF file that llama.cpp's converter puts beside it."""

    def build(folder):
        import peft
        import torch

        torch.manual_seed(number)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(_load(), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        model.save_pretrained(folder)
        source = llama_source()
        command = [sys.executable, source / "convert_lora_to_gguf.py", folder, "--outtype", "f32"]
        environment = {**os.environ, "PYTHONPATH": str(source / "gguf-py")}
        subprocess.run([*command, "--base", hub_model(SMOL)], env=environment, check=True)

    return cached(f"smol-lora-{number}", build)


@cache
def lora_reference(number, base=0):
    import peft

    adapted = Reference(checkpoint(base))
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, lora(number)).eval()
    return adapted
