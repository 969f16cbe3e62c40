"""POST /v1/logprobs"""

from functools import partial
from itertools import cycle
from typing import Any

from fastapi import APIRouter
from msgspec import UNSET
from msgspec.structs import replace

from tokenport.api.common.examples import ANSWER, PROMPT, QUESTION
from tokenport.api.common.logprob_format import TokenFormatter, json_logprob, json_value_of
from tokenport.api.common.media_inputs import read_media
from tokenport.api.common.messages import Message, conversation, media_sources
from tokenport.api.common.prompt_inputs import each_prompt
from tokenport.api.common.replies import ScoringUsage
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.logprobs import replies
from tokenport.api.logprobs.chosen_ids import chosen_rows, for_each_result
from tokenport.api.logprobs.requests import LogprobsRequest
from tokenport.errors import ApiError
from tokenport.generation.inputs.prompts import chat_with_media
from tokenport.generation.inputs.scoring_inputs import ScoringInput, ScoringInputBuilder, TextOrIds
from tokenport.generation.limits import check_alternatives, check_entries, check_sequences
from tokenport.generation.score import Scores, score
from tokenport.generation.tensors import check_tensor_size, tensor_request
from tokenport.media.kinds import InputMedia
from tokenport.models.model import Model
from tokenport.routing.lease import Lease
from tokenport.text.chat.renderer import ChatInput
from tokenport_adapters.protocol import Job, Logprob, Scoring

_MediaByPlace = dict[str, list[InputMedia]]

router = APIRouter(route_class=GatewayRoute, tags=["Scoring"])


@router.post(
    "/v1/logprobs",
    openapi_extra=examples(
        continuations={"prompt": PROMPT, "continuations": [" Paris", " Rome"]},
        conversation={"messages": [QUESTION, ANSWER]},
        next={"prompt": PROMPT, "top_logprobs": 1, "next": 3},
    ),
)
async def logprobs(context: RequestContext, request: LogprobsRequest) -> replies.ScoredInputs:
    """Score given text, token ids or conversations."""
    target = await context.resources.acquire_model(request.model)
    model = target.model
    check_alternatives(request.top_logprobs, model.limits, "top_logprobs")
    # A conversation is rendered several times for each of its turns.
    parts = len(request.continuations or ()) + _count_messages(request)
    media = await _media(context, model, request)
    build = partial(_scoring_inputs, model, request, media)
    inputs = await context.preprocess(model, build, parts, blocks=bool(media))
    work = partial(_jobs, model, request, inputs, target.lora_key)
    jobs = await context.preprocess(model, work) if request.logprob_token_ids else work()
    check_entries(jobs, model.limits)
    check_tensor_size(model, jobs)
    lease = await context.resources.admit(target, jobs, request.weight_version)
    results = await score(model, jobs, lease)
    formatter = TokenFormatter(model.vocabulary, request.return_tokens_as_token_ids)
    data = lazy_list(
        partial(_render, formatter, lease, bool(request.logprob_token_ids)),
        range(len(inputs)),
        inputs,
        results,
    )
    tokens = sum(len(scored.ids) for scored in inputs)
    usage = ScoringUsage(tokens, tokens)
    return replies.ScoredInputs(model=target.name, data=data, usage=usage)


def _count_messages(request: LogprobsRequest) -> int:
    return sum(len(each) if isinstance(each, list) else 1 for each in request.messages or ())


def _conversations(model: Model, request: LogprobsRequest) -> dict[str, list[Message]]:
    given: list[Any] = request.messages or []
    if given and isinstance(given[0], Message):
        return {"messages": given}
    check_sequences(len(given), model.limits, "messages")
    return {f"messages[{index}]": messages for index, messages in enumerate(given)}


async def _media(context: RequestContext, model: Model, request: LogprobsRequest) -> _MediaByPlace:
    conversations = _conversations(model, request)
    sources = {param: media_sources(each, param) for param, each in conversations.items()}
    sources = {param: own for param, own in sources.items() if own}
    results = len(request.continuations or [None]) if len(conversations) == 1 else 1
    prompts = [(own, results) for own in sources.values()]
    return dict(zip(sources, await read_media(model, prompts, context.state.config), strict=True))


def _prompts(
    model: Model, request: LogprobsRequest, media: _MediaByPlace
) -> list[tuple[TextOrIds | ChatInput, str]]:
    if request.prompt is not None:
        return [(each, param) for param, each in each_prompt(request.prompt, model.limits).items()]
    chats = {
        param: conversation(model, messages, request.chat_template_kwargs, request.tools)
        for param, messages in _conversations(model, request).items()
    }
    return [(chat_with_media(model, x, media.get(param, [])), param) for param, x in chats.items()]


def _scoring_inputs(
    model: Model, request: LogprobsRequest, media: _MediaByPlace
) -> list[ScoringInput]:
    prompts = _prompts(model, request, media)
    builder = ScoringInputBuilder(model, request.adds_special_tokens)
    inputs = _marked_inputs(builder, prompts, request.continuations)
    return [
        builder.with_media(each, media.get(param, []), param, bool(request.continuations))
        for each, (_, param) in zip(inputs, cycle(prompts))
    ]


def _marked_inputs(
    builder: ScoringInputBuilder,
    prompts: list[tuple[TextOrIds | ChatInput, str]],
    continuations: list[TextOrIds] | None,
) -> list[ScoringInput]:
    if continuations is None:
        return [builder.whole(*prompt) for prompt in prompts]
    check_sequences(len(continuations), builder.model.limits, "continuations")
    if len(prompts) not in (1, len(continuations)):
        message = f"{len(continuations)} continuations cannot pair up with {len(prompts)} prompts."
        raise ApiError(message, "continuations")
    return [
        builder.continued(*prompts[index % len(prompts)], each, f"continuations[{index}]")
        for index, each in enumerate(continuations)
    ]


def _jobs(
    model: Model, request: LogprobsRequest, inputs: list[ScoringInput], lora: str
) -> list[Job]:
    starts = request.start if isinstance(request.start, list) else [request.start] * len(inputs)
    if len(starts) != len(inputs):
        raise ApiError(f"start has {len(starts)} numbers for {len(inputs)} results.", "start")
    if request.next > model.vocab_size:
        raise ApiError(f"next is {request.next}, but there are {model.vocab_size} tokens.", "next")
    jobs, chosen = [], for_each_result(request.logprob_token_ids, len(inputs))
    for index, (scored, start) in enumerate(zip(inputs, starts, strict=True)):
        if start is not None and start > len(scored.ids):
            message = f"start is {start}, but result {index} has {len(scored.ids)} tokens."
            raise ApiError(message, "start")
        first = scored.start if start is None else max(start, 1)
        scoring = Scoring(
            start=first,
            top=request.top_logprobs,
            temperature=request.temperature or 1.0,
            next=model.vocab_size if request.next == -1 else request.next,
            chosen=chosen_rows(model, chosen[index], first, len(scored.ids)),
        )
        job = Job(scored.ids, 0, scoring=scoring, lora=lora, cache_salt=request.cache_salt)
        tensors = tensor_request(model, request, prompt_rows=True)
        job = replace(job, media=scored.media, tensors=tensors)
        jobs.append(
            _split_off_encoder(
                model, replace(job, priority=request.priority), scored.encoder_length
            )
        )
    return jobs


def _split_off_encoder(model: Model, job: Job, encoded: int) -> Job:
    """Move an encoder-decoder model's prompt to the encoder, and start the decoder after it."""
    if (start := model.decoder_start) is None or job.scoring is None:
        return job
    if job.scoring.start < encoded or (len(job.prompt) == encoded and not job.scoring.next):
        message = "An encoder-decoder model scores only continuations, and not its prompt."
        raise ApiError(message, "continuations", code="unsupported_parameter")
    scoring = replace(job.scoring, start=job.scoring.start - encoded + 1)
    encoder, output = tuple(job.prompt[:encoded]), job.prompt[encoded:]
    return replace(job, prompt=[start, *output], encoder=encoder, scoring=scoring)


def _render(
    formatter: TokenFormatter,
    lease: Lease,
    has_chosen: bool,
    index: int,
    scored: ScoringInput,
    scores: Scores,
) -> replies.ScoredInput:
    mask = scores.mask(scored.mask)
    total, is_greedy = scores.summary(mask)
    tensors: dict[str, Any] = scores.tensors
    return replies.ScoredInput(
        index=index,
        replica=scores.replica,
        weight_version=lease.weight_version,
        token_ids=scored.ids,
        tokens=lazy_list(formatter.token_string, scored.ids),
        logprobs=lazy_list(json_value_of, scores.entries),
        mask=mask,
        top_logprobs=lazy_list(partial(_alternatives, formatter), scores.entries),
        sum_logprob=json_logprob(total),
        is_greedy=is_greedy,
        next=None
        if scores.next is None
        else lazy_list(partial(_alternative, formatter), scores.next),
        chosen_logprobs=lazy_list(partial(_chosen, formatter), scores.entries)
        if has_chosen
        else UNSET,
        **tensors,
    )


def _alternative(formatter: TokenFormatter, pair: tuple[int, float]) -> replies.Alternative:
    token, value = pair
    return replies.Alternative(
        token, formatter.token_string(token), formatter.bytes_of(token), json_logprob(value)
    )


def _alternatives(
    formatter: TokenFormatter, entry: Logprob | None
) -> list[replies.Alternative] | None:
    return [_alternative(formatter, pair) for pair in entry.top] if entry else None


def _chosen(formatter: TokenFormatter, entry: Logprob | None) -> list[replies.Alternative] | None:
    return [_alternative(formatter, pair) for pair in entry.chosen] if entry else None
