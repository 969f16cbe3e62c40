"""Loading of a model's tokenizer, chat template, EOS ids and sampling defaults."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenport.config.schema import ModelConfig, is_inline_template
from tokenport.formats.descriptions import ReasoningFormat, ToolFormat
from tokenport.text.chat.end_of_turn import end_of_turn_id, written_control_ids
from tokenport.text.chat.renderer import ChatRenderer
from tokenport.text.embedding_settings import EmbeddingSettings, load_embedding_settings
from tokenport.text.model_files import read_json, read_text
from tokenport.text.parsers.detect import reasoning_format, tool_format
from tokenport.text.speech_settings import SpeechSettings, load_speech_settings
from tokenport.text.tokenizer.base import Tokenizer
from tokenport.text.tokenizer.gguf_tokenizer import GgufTokenizer
from tokenport.text.tokenizer.json_tokenizer import JsonTokenizer
from tokenport_adapters._common.hub import HubError, cached_names, folder_with, is_gguf_file
from tokenport_adapters.errors import LoadError

_LEGACY_TOKENIZER_FILES = ["tokenizer.model", "spiece.model", "vocab.json", "merges.txt"]
_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/tool_use.jinja",
]
_GENERATION_KEYS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "max_new_tokens", "min_new_tokens", "do_sample"),
    *("num_beams", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
    *("penalty_alpha", "max_length", "min_length", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_repetition_penalty", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "renormalize_logits"),
    "exponential_decay_length_penalty",
)
_BUILT_IN_TEMPLATES = {
    file.stem: file for file in Path(__file__).parent.glob("chat/templates/*.jinja")
}
_GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_CONVERT = (
    "import sys; from transformers import AutoTokenizer;"
    "AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)"
    ".save_pretrained(sys.argv[2])"
)


@dataclass(frozen=True, slots=True)
class ModelText:
    """A model's tokenizer, chat template, reply formats and other settings from its files."""

    tokenizer: Tokenizer
    chat: ChatRenderer
    eos_ids: tuple[int, ...]
    """The token ids that end generation by default."""
    end_of_turn_ids: frozenset[int]
    """The token ids that can close an assistant turn: every EOS id, and the template's own."""
    next_turn_ids: frozenset[int]
    """Those of them that are the first token of the next turn."""
    generation_config: dict[str, Any]
    """The sampling defaults that the model's files state."""
    architecture: dict[str, Any]
    """The model's config.json merged with its generation config. It is empty for GGUF."""
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    embedding: EmbeddingSettings | None
    speech: SpeechSettings | None = None

    @property
    def tool_parser(self) -> str | None:
        return self.tool_format.name if self.tool_format else None

    @property
    def reasoning_parser(self) -> str | None:
        return self.reasoning_format.name if self.reasoning_format else None

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.architecture

    @property
    def has_audio(self) -> bool:
        return "audio_config" in self.architecture


def load_text(config: ModelConfig, source: str) -> ModelText | None:
    """Load a `ModelText` from a hub id, a folder or a GGUF file.

    Return None if the source has no tokenizer, as in a repository of GGUF files.
    """
    if config.tokenizer_revision and Path(source).exists():
        raise LoadError(f"tokenizer_revision is for a hub repository, but '{source}' is a path")
    if is_gguf_file(source):
        return _from_gguf(config, Path(source))
    revision = config.tokenizer_revision or (config.revision if source == config.source else None)
    try:
        folder = folder_with(source, _FILES, revision)
        if (folder / "tokenizer.json").is_file():
            return _from_folder(config, folder, folder)
        folder = folder_with(source, _LEGACY_TOKENIZER_FILES, revision)
    except HubError:
        # A GGUF file has its own tokenizer, and may be all that was downloaded.
        is_chosen = config.tokenizer or config.tokenizer_revision
        if not is_chosen and _has_downloaded_gguf(config, revision):
            return None
        raise
    if not any((folder / name).is_file() for name in _LEGACY_TOKENIZER_FILES):
        return None
    with TemporaryDirectory() as converted:
        # Convert in another process, because transformers imports torch.
        command = [sys.executable, "-P", "-c", _CONVERT, str(folder), converted]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if not Path(converted, "tokenizer.json").is_file():
            cause = result.stderr.strip().rpartition("\n")[2]
            raise LoadError(
                f"'{source}' has no tokenizer.json, and transformers could not make one ({cause}). "
                "Set tokenizer to a folder or repository that has that file."
            )
        return _from_folder(config, folder, Path(converted))


def _has_downloaded_gguf(config: ModelConfig, revision: str | None) -> bool:
    folders = {None, *(replica.options.get("local_dir") for replica in config.replicas)}
    names = (name for folder in folders for name in cached_names(config.source, revision, folder))
    return any(map(is_gguf_file, names))


def _from_folder(config: ModelConfig, folder: Path, tokenizer_folder: Path) -> ModelText:
    settings = read_json(tokenizer_folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(tokenizer_folder / "special_tokens_map.json")
    weights = _weights_folder(config, folder)
    model_config = read_json(weights / "config.json")
    generation = read_json(weights / "generation_config.json")
    stated = {**model_config.get("text_config", {}), **model_config, **generation}
    file = tokenizer_folder / "tokenizer.json"
    try:
        tokenizer = JsonTokenizer(file.read_text(encoding="utf-8-sig"), settings)
    except Exception as error:
        raise LoadError(f"'{file}' is not a tokenizer: {error}") from error
    # GPT-2 and similar models name BOS and EOS only in the model's config.
    for name in ("bos", "eos"):
        token = stated.get(f"{name}_token_id", -1)
        if f"{name}_token" not in settings and token in range(len(tokenizer.vocabulary)):
            tokenizer.vocabulary.named_ids[name] = token
    eos = stated.get("eos_token_id")
    eos_ids = [
        *(eos if isinstance(eos, list) else [eos]),
        tokenizer.vocabulary.named_ids.get("eos"),
    ]
    chat = _chat_renderer(config, tokenizer, _read_chat_templates(folder, settings))
    defaults = {key: generation[key] for key in _GENERATION_KEYS if key in generation}
    return _assemble(config, tokenizer, chat, eos_ids, defaults, stated, settings)


def _weights_folder(config: ModelConfig, tokenizer_folder: Path) -> Path:
    """Return the folder to read config.json and generation_config.json from.

    Those files belong to the weights, even if the tokenizer comes from elsewhere.
    """
    if (config.tokenizer or config.tokenizer_revision) and not is_gguf_file(config.source):
        names = ["config.json", "generation_config.json"]
        folder = folder_with(config.source, names, config.revision)
        if any((folder / name).is_file() for name in names):
            return folder
    return tokenizer_folder


def _from_gguf(config: ModelConfig, path: Path) -> ModelText:
    tokenizer = GgufTokenizer(path)
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: tokenizer.metadata.get(key) for name, key in keys.items()}
    chat = _chat_renderer(config, tokenizer, templates)
    eos_ids = [tokenizer.vocabulary.named_ids.get(name) for name in ("eos", "eot", "eom")]
    defaults = {
        _GGUF_SAMPLING.get(name, name): json.loads(value)
        for key, value in tokenizer.metadata.items()
        if (name := key.removeprefix("general.sampling.")) != key
    }
    return _assemble(config, tokenizer, chat, eos_ids, defaults, {}, {})


def _assemble(
    config: ModelConfig,
    tokenizer: Tokenizer,
    chat: ChatRenderer,
    own_eos_ids: list[int | None],
    defaults: dict[str, Any],
    architecture: dict[str, Any],
    tokenizer_settings: dict[str, Any],
) -> ModelText:
    declared, vocabulary = tokenizer_settings.get("response_template"), tokenizer.vocabulary
    tools = tool_format(config.tool_parser, chat, declared)
    reasoning = reasoning_format(config.reasoning_parser, chat, declared)
    chat.use_tool_format(tools)
    end_of_turn = end_of_turn_id(chat, vocabulary, reasoning)
    if isinstance(tokenizer, GgufTokenizer):
        # GGUF has no generation config, where a chat model would list its end-of-turn token.
        own_eos_ids = [*own_eos_ids, end_of_turn]
    next_turn = written_control_ids(tools.next_turn_tokens if tools else (), chat, vocabulary)
    own = {token for token in own_eos_ids if token is not None and token >= 0}
    own |= next_turn | written_control_ids(tools.end_tokens if tools else (), chat, vocabulary)
    eos_ids = own if config.eos_token_ids is None else set(config.eos_token_ids)
    ends = own | eos_ids | (set() if end_of_turn is None else {end_of_turn})
    return ModelText(
        tokenizer,
        chat,
        tuple(sorted(eos_ids)),
        frozenset(ends),
        frozenset(next_turn),
        defaults,
        architecture,
        tools,
        reasoning,
        load_embedding_settings(config) if config.task == "embed" else None,
        load_speech_settings(config, architecture),
    )


def _read_chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str | None]:
    """Return the source of the model's `default` and `tool_use` chat templates."""
    stated = settings.get("chat_template") or read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    listed = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    templates = {entry["name"]: entry["template"] for entry in listed}
    files = {"default": "chat_template.jinja", "tool_use": _FILES[-1]}
    return {
        name: read_text(folder / file) if (folder / file).is_file() else templates.get(name)
        for name, file in files.items()
    }


def _chat_renderer(
    config: ModelConfig, tokenizer: Tokenizer, own: dict[str, str | None]
) -> ChatRenderer:
    """Compile the chat template that the config chooses, or else the model's own."""
    templates = {name: source for name, source in own.items() if source}
    if chosen := config.chat_template:
        file = _BUILT_IN_TEMPLATES.get(chosen, Path(chosen))
        templates = {"default": chosen if is_inline_template(chosen) else read_text(file)}
    try:
        return ChatRenderer(templates, tokenizer.vocabulary, config.allow_control_tokens)
    except TemplateSyntaxError as error:
        raise LoadError(
            f"the chat template is not valid Jinja, at line {error.lineno}: {error.message} "
            "Set chat_template to one that is."
        ) from error
