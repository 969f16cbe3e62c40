"""The form of a transcription request."""

from typing import Annotated, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from tokenport.api.common.request_fields import EngineRequest
from tokenport.api.http.form import FormFields
from tokenport.params.field_types import Ignored, Off, Priority, empty
from tokenport.params.validation import refusal


class TranscriptionRequest(FormFields, EngineRequest):
    file: Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
    """WAV, MP3, FLAC, Ogg, MP4, M4A or WebM. Its name and content type do not matter."""
    language: str | None = None
    """A code such as `en`, or an English name. Default: detected from the first 30 seconds."""
    languages: list[str] = empty(list)
    """The languages among which to detect."""
    prompt: str = ""
    """Text that is taken to come before the sound, for its spellings and its style."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = empty(list)
    """`segment` is what verbose_json gives anyway. `word` is refused."""
    include: list[Literal["logprobs"]] = empty(list)
    return_token_ids: bool = False
    stream: bool = False
    temperature: float = Field(0.0, ge=0, le=2)
    """0 means greedy decoding."""
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    priority: Priority = 0
    user: Ignored = None
    chunking_strategy: Off = None
    keywords: Off = None
    known_speaker_names: Off = None
    known_speaker_references: Off = None

    @property
    def needs_segments(self) -> bool:
        return self.response_format not in ("json", "text")

    @model_validator(mode="after")
    def _fields_suit_each_other(self) -> Self:
        if self.language and self.languages:
            raise refusal("languages", "cannot be sent with language")
        if "word" in self.timestamp_granularities:
            message = "word is not available on this server; ask for segment"
            raise refusal("timestamp_granularities", message, "unsupported_parameter")
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise refusal("timestamp_granularities", "needs response_format verbose_json")
        if self.stream and self.needs_segments:
            raise refusal("stream", "needs response_format json or text")
        for name in ("include", "return_token_ids"):
            if getattr(self, name) and not (self.stream or self.response_format.endswith("json")):
                raise refusal(name, "needs response_format json or verbose_json")
        return self
