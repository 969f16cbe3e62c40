"""An embedding model's prompts, pooling and last layers, from the config or its own files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenport.config.schema import ModelConfig
from tokenport.text.dense_layers import (
    DENSE_FILES,
    DenseLayer,
    load_dense_layer,
    width_shows_layers,
)
from tokenport.text.model_files import read_json, read_json_list
from tokenport_adapters._common.hub import folder_with, is_gguf_file
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import Pooling, PoolingMode

_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_TOKENIZER_FILE = "tokenizer_config.json"
_MODULE_FILES: dict[str, tuple[str, ...]] = {
    "Transformer": (),
    "Pooling": ("config.json",),
    "Dense": DENSE_FILES,
    "Normalize": (),
}
_MODES: dict[str, PoolingMode] = {
    **{"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"},
    **{"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"},
}


@dataclass(frozen=True, slots=True)
class EmbeddingSettings:
    """How an embedding model's input is prepared and its output is pooled."""

    pooling: Pooling
    normalize: bool
    max_length: int | None = None
    lower_case: bool = False
    dense: tuple[DenseLayer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The texts that a request can have put before its inputs, by name."""
    default_prompt: str = ""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled with the input's."""
    takes_messages: bool = False
    """Whether sentence-transformers would put a prompt into a chat template."""


def load_embedding_settings(config: ModelConfig) -> EmbeddingSettings:
    """Read the model's sentence-transformers files. The config overrides what they say."""
    modules: list[tuple[str, Path]] = []
    settings: dict[str, Any] = {}
    general: dict[str, Any] = {}
    if not is_gguf_file(config.source):
        folder = folder_with(config.source, [*_FILES, _TOKENIZER_FILE], config.revision)
        modules = _modules(config, folder)
        settings, general = read_json(folder / _FILES[1]), read_json(folder / _FILES[2])
        if modules and not settings.get("max_seq_length"):
            # Later releases of sentence-transformers keep the length with the tokenizer.
            settings["max_seq_length"] = read_json(folder / _TOKENIZER_FILE).get("model_max_length")
    pooler = next((read_json(at / "config.json") for kind, at in modules if kind == "Pooling"), {})
    own, dense = _pooling_mode(pooler), _dense_layers(modules)
    if (mode := config.pooling or own) is None:
        raise LoadError(
            "it has no sentence-transformers files that give a known pooling. "
            "Set pooling to mean, cls, last or max."
        )
    prompts, default_prompt = _prompts(general)
    takes_messages = "message" in (settings.get("modality_config") or ())
    if takes_messages and (dense or default_prompt):
        raise LoadError("its inputs go through a chat template, which is not done for embeddings")
    usual = not modules or modules[-1][0] == "Normalize"
    return EmbeddingSettings(
        Pooling(mode, mode == own, before_dense=bool(dense) and not width_shows_layers(dense)),
        usual if config.normalize is None else config.normalize,
        settings.get("max_seq_length"),
        bool(settings.get("do_lower_case")),
        dense,
        prompts,
        default_prompt,
        bool(pooler.get("include_prompt", True)),
        takes_messages,
    )


def _modules(config: ModelConfig, folder: Path) -> list[tuple[str, Path]]:
    """Return the type and the folder of each sentence-transformers module, with its files there."""
    modules = [
        (str(each.get("type")).rpartition(".")[2], str(each.get("path")))
        for each in read_json_list(folder / _FILES[0])
    ]
    if others := {kind for kind, _ in modules} - _MODULE_FILES.keys():
        raise LoadError(f"its sentence-transformers module {min(others)} is not supported")
    if files := [f"{path}/{name}" for kind, path in modules for name in _MODULE_FILES[kind]]:
        folder = folder_with(config.source, files, config.revision)
    return [(kind, folder / path) for kind, path in modules]


def _dense_layers(modules: list[tuple[str, Path]]) -> tuple[DenseLayer, ...]:
    kinds = [kind for kind, _ in modules]
    layers: list[DenseLayer] = []
    for at, (kind, folder) in enumerate(modules):
        if kind != "Dense":
            continue
        if "Pooling" not in kinds[:at]:
            raise LoadError(f"its Dense module '{folder.name}' does not come after the pooling")
        layer = load_dense_layer(folder, normalizes_input=kinds[at - 1] == "Normalize")
        if layers and layer.in_features != layers[-1].out_features:
            raise LoadError(f"its Dense module '{folder.name}' does not fit the one before it")
        layers.append(layer)
    return tuple(layers)


def _prompts(stated: dict[str, Any]) -> tuple[dict[str, str], str]:
    """Return the prompts by name, and the default one. Every model has `query` and `document`."""
    own = {name: str(text or "") for name, text in (stated.get("prompts") or {}).items()}
    prompts, name = {"query": "", "document": ""} | own, stated.get("default_prompt_name")
    if name and name not in prompts:
        raise LoadError(f"its default prompt '{name}' is not among its prompts")
    return prompts, prompts[name] if name else ""


def _pooling_mode(stated: dict[str, Any]) -> PoolingMode | None:
    """Return the module's pooling mode, or None if it is unknown or joins several modes."""
    flags = [key for key, on in stated.items() if on is True and key.startswith("pooling_mode_")]
    names = stated.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
    return _MODES.get(names if isinstance(names, str) else "+".join(names))
