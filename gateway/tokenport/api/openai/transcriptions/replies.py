"""The replies and stream events of a transcription."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType


class TranscriptLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class InputTokenKinds(Struct):
    audio_tokens: int
    text_tokens: int


class TranscriptTokenUsage(Struct, kw_only=True):
    type: Literal["tokens"] = "tokens"
    input_tokens: int
    input_token_details: InputTokenKinds
    output_tokens: int
    """All that were sampled, with each window's end token and any unfinished segment."""
    total_tokens: int


class DurationUsage(Struct, kw_only=True):
    type: Literal["duration"] = "duration"
    seconds: int


class DetectedLanguage(Struct):
    code: str


class TranscriptTokens(Struct, kw_only=True):
    logprobs: list[TranscriptLogprob] | UnsetType = UNSET
    """One entry for each of `token_ids`."""
    token_ids: list[int] | UnsetType = UNSET
    """The transcript's tokens, with any timestamps and without end tokens."""


class WholeTranscript(TranscriptTokens, kw_only=True):
    text: str
    prompt_token_ids: list[int] | UnsetType = UNSET
    """The decoder's prompt, which is the same for every window."""
    replica: str
    weight_version: str


class Transcription(WholeTranscript, kw_only=True):
    languages: list[DetectedLanguage]
    usage: TranscriptTokenUsage


class TranscriptionSegment(Struct):
    id: int
    seek: int
    """The frame, of 10 ms, at which the segment's window starts."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class VerboseTranscription(WholeTranscript, kw_only=True):
    task: Literal["transcribe"] = "transcribe"
    language: str
    duration: float
    segments: list[TranscriptionSegment]
    usage: DurationUsage


class TranscriptDelta(TranscriptTokens, kw_only=True):
    type: Literal["transcript.text.delta"] = "transcript.text.delta"
    delta: str


class TranscriptDone(Transcription, kw_only=True):
    type: Literal["transcript.text.done"] = "transcript.text.done"
