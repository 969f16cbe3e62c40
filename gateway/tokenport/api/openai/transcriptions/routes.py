"""POST /v1/audio/transcriptions"""

import asyncio
import secrets
from contextlib import aclosing

from fastapi import APIRouter

from tokenport.api.http.context import RequestContext
from tokenport.api.http.responses import EventStream, TextReply
from tokenport.api.http.route import GatewayRoute
from tokenport.api.openai.transcriptions import replies
from tokenport.api.openai.transcriptions.requests import TranscriptionRequest
from tokenport.api.openai.transcriptions.transcript_writer import TranscriptWriter
from tokenport.generation.transcription.spectrogram import Spectrogram
from tokenport.generation.transcription.speech_jobs import (
    SpeechJobs,
    context_ids,
    possible_languages,
)
from tokenport.generation.transcription.transcriber import Transcriber
from tokenport.media.sound import read_sound
from tokenport.models.model import Model

router = APIRouter(route_class=GatewayRoute, tags=["OpenAI"])


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    context: RequestContext, request: TranscriptionRequest
) -> replies.Transcription | replies.VerboseTranscription | TextReply | EventStream:
    """Transcribe a recording, with a Whisper model."""
    target = await context.resources.acquire_model(request.model, "transcribe")
    jobs = await _plan(context, target.model, request)
    admitted = jobs.admitted()
    lease = await context.resources.admit(target, [admitted], request.weight_version)
    transcriber = Transcriber(jobs, admitted, lease, target.model.vocabulary, request.stream)
    writer = TranscriptWriter(request, transcriber)
    if request.stream:
        return EventStream(transcriber.parts(), writer.delta_events, writer.final_events)
    async with aclosing(transcriber.parts()) as parts:
        async for _ in parts:
            pass
    return writer.whole()


async def _plan(context: RequestContext, model: Model, request: TranscriptionRequest) -> SpeechJobs:
    """Check the request, with the costly decoding of its file last."""
    settings = model.text.speech
    assert settings
    named = [request.language] if request.language else request.languages
    languages = possible_languages(settings, named, "language" if request.language else "languages")
    ids = await context.preprocess(model, lambda: context_ids(model, request.prompt))
    # Whisper was trained with at most half of its context for the prompt. OpenAI keeps the end too.
    if (excess := len(ids) - max(model.context_length // 2 - 1, 0)) > 0:
        ids = ids[excess:]
        context.resources.approximated.add("prompt")

    def listen() -> Spectrogram:
        sound = read_sound(request.file, "file", settings.spectrogram.rate, model.limits)
        return Spectrogram(sound, settings.spectrogram)

    unset = model.defaults.model_fields_set - request.model_fields_set
    given = request.model_copy(update={name: getattr(model.defaults, name) for name in unset})
    return SpeechJobs(
        settings,
        model.context_length,
        await asyncio.to_thread(listen),
        languages,
        ids,
        request.needs_segments,
        given.temperature,
        secrets.randbits(64) if given.seed is None else given.seed,
        given.priority,
    )
