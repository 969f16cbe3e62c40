"""A Whisper model's special tokens and spectrogram settings, from its own files."""

from dataclasses import dataclass
from typing import Any

from tokenport.config.schema import ModelConfig
from tokenport.text.languages import language_code
from tokenport.text.model_files import read_json
from tokenport_adapters._common.hub import folder_with
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import TimestampRules

_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
]
_UNUSED_KEYS = (
    *("loras", "logits_processors", "processor_options", "use_generation_config"),
    *("eos_token_ids", "chat_template"),
)
_DEFAULTS = {"temperature", "seed"}


@dataclass(frozen=True, slots=True)
class SpectrogramSettings:
    """How samples become a log-mel spectrogram. The lengths are in samples."""

    rate: int
    bins: int
    fft_length: int
    hop_length: int
    window_frames: int
    """How many frames the encoder takes at once."""


@dataclass(frozen=True, slots=True)
class SpeechSettings:
    """What a Whisper model's prompts are made of, and the rules of its decoding."""

    spectrogram: SpectrogramSettings
    start_id: int
    end_id: int
    """The end token. All ids below it are text."""
    previous_id: int
    """The token that comes before the text of a caller's prompt."""
    transcribe_id: int | None
    language_ids: dict[str, int]
    """Each language's token, by its code. An English-only model has none."""
    language: str | None
    """The language that is taken, without detection, for a request that names none."""
    timestamps: TimestampRules
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]

    @property
    def no_timestamps_id(self) -> int:
        return self.timestamps.first_id - 1

    @property
    def no_speech_id(self) -> int:
        return self.timestamps.first_id - 2


def load_speech_settings(
    config: ModelConfig, architecture: dict[str, Any]
) -> SpeechSettings | None:
    """Return a Whisper model's settings, or None for any other model."""
    if architecture.get("model_type") != "whisper":
        if config.task == "transcribe":
            raise LoadError("task: transcribe needs a Whisper model in transformers' format")
        return None
    _check_config(config)
    folder = folder_with(config.source, _FILES, config.revision)
    model, generation, own, nested = (read_json(folder / name) for name in _FILES)
    # Older models have this only in config.json.
    if generation.get("forced_decoder_ids") is None:
        generation["forced_decoder_ids"] = model.get("forced_decoder_ids")
    try:
        spectrogram = _spectrogram(nested.get("feature_extractor") or own, architecture)
        return _settings(spectrogram, generation)
    except KeyError as error:
        files = "config.json, generation_config.json and preprocessor_config.json"
        raise LoadError(f"its {files} lack {error}, which Whisper needs") from None


def _check_config(config: ModelConfig) -> None:
    if "task" in config.model_fields_set and config.task != "transcribe":
        raise LoadError(f"it is a Whisper model, whose task is transcribe and not {config.task}")
    unused = [key for key in _UNUSED_KEYS if getattr(config, key)]
    unused += [f"defaults.{key}" for key in sorted(config.defaults.model_fields_set - _DEFAULTS)]
    if unused:
        raise LoadError(f"{unused[0]} does not apply to a Whisper model")


def _spectrogram(stated: dict[str, Any], architecture: dict[str, Any]) -> SpectrogramSettings:
    if stated.get("dither"):
        raise LoadError("its feature extractor adds random noise, which is not supported")
    sizes = (stated[key] for key in ("sampling_rate", "feature_size", "n_fft", "hop_length"))
    rate, bins, fft_length, hop_length = sizes
    frames = 2 * architecture["max_source_positions"]
    return SpectrogramSettings(rate, bins, fft_length, hop_length, frames)


def _settings(spectrogram: SpectrogramSettings, stated: dict[str, Any]) -> SpeechSettings:
    is_multilingual, end = stated["is_multilingual"], stated["eos_token_id"]
    tokens = stated["lang_to_id"] if is_multilingual else {}
    languages = {language_code(name): token for name, token in tokens.items()}
    # A fine-tuned model names its language in either of two ways. A task turns the older one off.
    forced = None if stated.get("task") else dict(stated["forced_decoder_ids"] or ()).get(1)
    own = next((code for code, token in languages.items() if token == forced), None)
    own = language_code(stated["language"]) if stated.get("language") else own
    if languages and own and own not in languages:
        raise LoadError(f"its generation config names the language '{own}', which has no token")
    no_timestamps = stated["no_timestamps_token_id"]
    return SpeechSettings(
        spectrogram,
        start_id=stated["decoder_start_token_id"],
        end_id=min(end) if isinstance(end, list) else end,
        previous_id=stated.get("prev_sot_token_id") or no_timestamps - 2,
        transcribe_id=stated["task_to_id"]["transcribe"] if is_multilingual else None,
        language_ids=languages,
        language=own if is_multilingual else "en",
        timestamps=TimestampRules(no_timestamps + 1, stated.get("max_initial_timestamp_index")),
        suppress_tokens=tuple(stated.get("suppress_tokens") or ()),
        begin_suppress_tokens=tuple(stated.get("begin_suppress_tokens") or ()),
    )
