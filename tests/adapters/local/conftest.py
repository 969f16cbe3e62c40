"""Tiny models with random weights, of architectures that no small published model has."""

import json
from functools import cache

import pytest

from tests.support.parts import SMOL, copy_tokenizer
from tests.support.references.weights import random_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function that gives an architecture's folder, with SmolLM2's vocabulary."""

    @cache
    def build(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        random_model(architecture).save_pretrained(folder)
        if architecture == "granitemoehybrid":
            # llama.cpp's converter knows only the layers' names in the published checkpoints.
            config = json.loads((file := folder / "config.json").read_text())
            file.write_text(json.dumps(config | {"layer_types": ["mamba", "attention"]}))
        copy_tokenizer(SMOL, folder)
        return folder

    return build
