"""The form of a transcription request."""

from typing import Annotated, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from tokenport.api.common.request_fields import EngineRequest
from tokenport.api.http.form import FormFields
from tokenport.params.field_types import Ignored, Priority, Unavailable, empty
from tokenport.params.validation import refusal

_FailFast = Field(fail_fast=True)
_NO_SPEAKERS = "Whisper does not tell speakers apart"
_WHY_UNAVAILABLE = {
    "chunking_strategy": "a long file is cut at Whisper's own timestamps, with no voice detection",
    "keywords": "Whisper takes such words only as part of prompt",
    "known_speaker_names": _NO_SPEAKERS,
    "known_speaker_references": _NO_SPEAKERS,
}


class TranscriptionRequest(FormFields, EngineRequest):
    file: Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
    """WAV, MP3, FLAC, Ogg, MP4, M4A or WebM. Its name and content type do not matter."""
    language: str | None = None
    """A code such as `en`, or an English name. Default: detected from the first 30 seconds."""
    languages: Annotated[list[str], _FailFast] = empty(list)
    """The languages among which to detect."""
    prompt: str = ""
    """Text that is taken to come before the sound, for its spellings and its style."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1, le=2**31 - 1)
    """Keeps this many of the prompt's last tokens; -1 keeps as many as fit."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], _FailFast] = empty(list)
    """`segment` is what verbose_json gives anyway. `word` is refused."""
    include: Annotated[list[Literal["logprobs"]], _FailFast] = empty(list)
    return_token_ids: bool = False
    stream: bool = False
    temperature: float = Field(0.0, ge=0, le=2)
    """0 means greedy decoding."""
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    priority: Priority = 0
    user: Ignored = None
    chunking_strategy: Unavailable = None
    keywords: Unavailable = None
    known_speaker_names: Unavailable = None
    known_speaker_references: Unavailable = None

    @property
    def needs_segments(self) -> bool:
        return self.response_format not in ("json", "text")

    @model_validator(mode="after")
    def _asks_only_what_whisper_gives(self) -> Self:
        for name, cause in _WHY_UNAVAILABLE.items():
            if getattr(self, name):
                raise refusal(name, f"is not available, since {cause}", "unsupported_parameter")
        if "word" in self.timestamp_granularities:
            message = "word is not available, since this server does not align words; use segment"
            raise refusal("timestamp_granularities", message, "unsupported_parameter")
        return self

    @model_validator(mode="after")
    def _fields_suit_each_other(self) -> Self:
        if self.language and self.languages:
            raise refusal("languages", "cannot be sent with language")
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", "should be -1, or 1 or more")
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise refusal("timestamp_granularities", "needs response_format verbose_json")
        if self.stream and self.needs_segments:
            raise refusal("stream", "needs response_format json or text")
        for name in ("include", "return_token_ids"):
            if getattr(self, name) and not (self.stream or self.response_format.endswith("json")):
                raise refusal(name, "needs response_format json or verbose_json")
        return self
