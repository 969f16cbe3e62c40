"""POST /v1/audio/transcriptions"""

import secrets
from contextlib import aclosing

from fastapi import APIRouter

from tokenport.api.http.context import RequestContext
from tokenport.api.http.responses import EventStream, TextReply
from tokenport.api.http.route import GatewayRoute
from tokenport.api.openai.transcriptions import replies
from tokenport.api.openai.transcriptions.requests import TranscriptionRequest
from tokenport.api.openai.transcriptions.transcript_writer import TranscriptWriter
from tokenport.generation.transcription.recordings import held_in_memory, read_recording
from tokenport.generation.transcription.speech_jobs import (
    SpeechJobs,
    context_ids,
    possible_languages,
)
from tokenport.generation.transcription.transcriber import Transcriber
from tokenport.models.target import Target

router = APIRouter(route_class=GatewayRoute, tags=["OpenAI"])


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    context: RequestContext, request: TranscriptionRequest
) -> replies.Transcription | replies.VerboseTranscription | TextReply | EventStream:
    """Transcribe a recording, with a Whisper model."""
    target = await context.resources.acquire_model(request.model, "transcribe")
    jobs = await _plan(context, target, request)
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


async def _plan(
    context: RequestContext, target: Target, request: TranscriptionRequest
) -> SpeechJobs:
    """Check the request, with the costly decoding of its file last."""
    model, settings = target.model, target.model.text.speech
    assert settings
    named = [request.language] if request.language else request.languages
    languages = possible_languages(settings, named, "language" if request.language else "languages")
    keep = request.truncate_prompt_tokens
    ids = await context.preprocess(model, lambda: context_ids(model, request.prompt, keep))
    pool = target.deployment.pool
    sound = await read_recording(request.file, settings.spectrogram, pool)
    context.resources.enter_context(held_in_memory(sound, pool))
    unset = model.defaults.model_fields_set - request.model_fields_set
    given = request.model_copy(update={name: getattr(model.defaults, name) for name in unset})
    return SpeechJobs(
        settings,
        model.context_length,
        sound,
        languages,
        ids,
        request.needs_segments,
        given.temperature,
        secrets.randbits(64) if given.seed is None else given.seed,
        request.priority,
    )
