"""Runs a transcription: detects the language, then decodes one window after another."""

import math
import zlib
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from statistics import fmean

from tokenport.generation.transcription.segments import TimedTokens, count_settled, split_window
from tokenport.generation.transcription.speech_jobs import SpeechJobs
from tokenport.routing.failover import RESTART, SequenceRun
from tokenport.routing.lease import Lease
from tokenport.text.tokenizer.detokenizer import IncrementalDetokenizer
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Job, Logprob


@dataclass(frozen=True, slots=True)
class Segment:
    """A timed part of a transcript. The last three numbers are those of its whole window."""

    seek: int
    """The frame at which its window starts."""
    start: float
    end: float
    text: str
    ids: list[int]
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class TranscriptPart:
    """Some of a transcript's tokens, timestamps included, with their logprobs and their text."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(slots=True)
class _WindowOutput:
    ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    scores: list[Logprob] = field(default_factory=list)


class Transcriber:
    """One request's transcription. Its attributes are whole once `parts` has ended."""

    def __init__(
        self, jobs: SpeechJobs, admitted: Job, lease: Lease, vocabulary: Vocabulary, streamed: bool
    ) -> None:
        self.jobs, self.lease, self.vocabulary = jobs, lease, vocabulary
        self._admitted, self._streamed = admitted, streamed
        self._detokenizer = IncrementalDetokenizer(vocabulary)
        self.transcript, self.language, self.replica = TranscriptPart(), jobs.languages[0], ""
        self.segments: list[Segment] = []
        self._seek = 0

    async def parts(self) -> AsyncGenerator[TranscriptPart, None]:
        """Yield the transcript's parts. Closing the generator aborts the running sequence."""
        with self.lease.reserve(1):
            if len(self.jobs.languages) > 1:
                await self._detect_language()
            while self._seek < self.jobs.sound.frames:
                async with aclosing(self._decode_window()) as parts:
                    async for part in parts:
                        yield part
        if rest := self._detokenizer.flush():
            self.transcript.text += rest
            yield TranscriptPart(rest)

    async def _detect_language(self) -> None:
        run = SequenceRun(self.lease, self.jobs.detection(), part_of=self._admitted)
        async with aclosing(run.steps()) as steps:
            *_, token = [token async for step in steps for token in step.ids]
        run.finish()
        codes = {token: code for code, token in self.jobs.settings.language_ids.items()}
        self.language = codes[token]

    async def _decode_window(self) -> AsyncGenerator[TranscriptPart, None]:
        settings, sound = self.jobs.settings, self.jobs.sound
        job, zero = self.jobs.window(self._seek, self.language), settings.timestamps.first_id
        run = SequenceRun(self.lease, job, self._streamed, self._admitted)
        output, sent = _WindowOutput(), 0
        async with aclosing(run.steps()) as steps:
            async for step in steps:
                if step is RESTART:
                    output = _WindowOutput()
                    continue
                run.count_delivered(len(step.ids))
                output.ids += [token for token in step.ids if token != settings.end_id]
                output.logprobs += step.logprobs
                output.scores += step.scores
                if self._streamed and (settled := count_settled(output.ids, zero)) > sent:
                    yield self._add(output, sent, settled)
                    sent = settled
        self.replica = run.finish()
        frames = min(sound.window_frames, sound.frames - self._seek)
        pieces, advance = split_window(output.ids, zero, frames)
        if self.jobs.with_segments:
            self.segments += self._segments(pieces, output)
        self._seek += advance
        if (kept := sum(len(each.ids) for each in pieces)) > sent:
            yield self._add(output, sent, kept)

    def _add(self, output: _WindowOutput, start: int, end: int) -> TranscriptPart:
        ids, whole = output.ids[start:end], self.transcript
        text, _ = self._detokenizer.feed(self._text_bytes(ids))
        values = [each.value for each in output.logprobs[start:end]]
        part = TranscriptPart(text if whole.text else text.lstrip(), ids, values)
        whole.text += part.text
        whole.ids += ids
        whole.logprobs += values
        return part

    def _segments(self, pieces: list[TimedTokens], output: _WindowOutput) -> list[Segment]:
        sound, text = self.jobs.sound, self._text_bytes(output.ids).strip()
        ((_, silence),) = (output.scores or output.logprobs)[0].chosen
        mean = fmean(each.value for each in output.logprobs)
        measures = mean, len(text) / len(zlib.compress(text)), math.exp(silence)

        def seconds(frame: int) -> float:
            # The model may name a time in the silence that fills up its window.
            return min(round((self._seek + frame) * sound.frame_seconds, 6), sound.seconds)

        return [
            Segment(
                self._seek,
                seconds(each.start),
                seconds(each.end),
                self._text_bytes(each.ids).decode(errors="replace"),
                each.ids,
                *measures,
            )
            for each in pieces
        ]

    def _text_bytes(self, ids: Iterable[int]) -> bytes:
        end = self.jobs.settings.end_id
        return b"".join(self.vocabulary.piece(token) for token in ids if token < end)
