"""Writes a transcript in each of OpenAI's formats."""

import html
import math
from typing import Any

from msgspec.structs import asdict

from tokenport.api.common.logprob_format import json_logprob
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import TextReply
from tokenport.api.openai.transcriptions import replies
from tokenport.api.openai.transcriptions.requests import TranscriptionRequest
from tokenport.generation.transcription.transcriber import Segment, Transcriber, TranscriptPart
from tokenport.text.languages import LANGUAGE_NAMES

_PLAIN = "text/plain; charset=utf-8"


class TranscriptWriter:
    """The reply to one request, as events while the transcriber runs, or whole after it."""

    def __init__(self, request: TranscriptionRequest, transcriber: Transcriber) -> None:
        self._request, self._transcriber = request, transcriber

    def delta_events(self, part: TranscriptPart) -> list[replies.TranscriptDelta]:
        tokens = self._tokens(part)
        return [replies.TranscriptDelta(delta=part.text, **tokens)] if part.text or tokens else []

    async def final_events(self) -> list[replies.TranscriptDone]:
        return [replies.TranscriptDone(**asdict(self._json()))]

    def whole(self) -> replies.Transcription | replies.VerboseTranscription | TextReply:
        match self._request.response_format:
            case "json":
                return self._json()
            case "verbose_json":
                return self._verbose_json()
            case "text":
                return TextReply(f"{self._transcriber.transcript.text}\n".encode(), _PLAIN)
            case "srt":
                return TextReply(srt(self._transcriber.segments).encode(), _PLAIN)
            case "vtt":
                return TextReply(vtt(self._transcriber.segments).encode(), _PLAIN)

    def _json(self) -> replies.Transcription:
        lease, audio = self._transcriber.lease, self._transcriber.jobs.sound.tokens
        read, sampled = lease.requirements.prompt_tokens, lease.usage.generated_tokens
        usage = replies.TranscriptTokenUsage(
            input_tokens=read,
            input_token_details=replies.InputTokenKinds(audio, read - audio),
            output_tokens=sampled,
            total_tokens=read + sampled,
        )
        languages = [replies.DetectedLanguage(self._transcriber.language)]
        return replies.Transcription(**self._common(), languages=languages, usage=usage)

    def _verbose_json(self) -> replies.VerboseTranscription:
        code, jobs = self._transcriber.language, self._transcriber.jobs
        segments = [
            replies.TranscriptionSegment(
                *(number, each.seek, each.start, each.end, each.text, each.ids, jobs.temperature),
                *(each.avg_logprob, each.compression_ratio, each.no_speech_prob),
            )
            for number, each in enumerate(self._transcriber.segments)
        ]
        return replies.VerboseTranscription(
            **self._common(),
            language=LANGUAGE_NAMES.get(code, code),
            duration=jobs.sound.seconds,
            segments=segments,
            usage=replies.DurationUsage(seconds=math.ceil(jobs.sound.seconds)),
        )

    def _common(self) -> dict[str, Any]:
        source = self._transcriber
        fields = self._tokens(source.transcript) | {"text": source.transcript.text}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = source.jobs.prompt(source.language)
        return fields | {"replica": source.replica, "weight_version": source.lease.weight_version}

    def _tokens(self, part: TranscriptPart) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_ids": part.ids} if self._request.return_token_ids else {}
        if self._request.include:
            fields["logprobs"] = lazy_list(self._logprob, part.ids, part.logprobs)
        return fields

    def _logprob(self, token: int, value: float) -> replies.TranscriptLogprob:
        vocabulary = self._transcriber.vocabulary
        return replies.TranscriptLogprob(
            vocabulary.token_string(token), json_logprob(value), vocabulary.byte_values(token)
        )


def srt(segments: list[Segment]) -> str:
    cues = enumerate(_cues(segments, ","), start=1)
    # A player would take an arrow in the text for a line of times.
    return "".join(f"{at}\n{times}\n{text.replace('-->', '→')}\n\n" for at, (times, text) in cues)


def vtt(segments: list[Segment]) -> str:
    cues = (
        f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, ".")
    )
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: list[Segment], point: str) -> list[tuple[str, str]]:
    """Return the times and the text, on one line, of each segment that has any text."""

    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"

    return [
        (f"{clock(each.start)} --> {clock(each.end)}", text)
        for each in segments
        if (text := " ".join(each.text.split()))
    ]
