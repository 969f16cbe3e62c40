"""POST /generate and /abort_request"""

from contextlib import aclosing
from functools import partial

from fastapi import APIRouter
from msgspec.structs import replace

from tokenport.api.common.constraints import check_grammar, convert_gbnf, with_grammar
from tokenport.api.common.examples import PROMPT
from tokenport.api.common.media_inputs import check_fields, read_media
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, KeyOrAdminRoute, examples
from tokenport.api.sglang.replies import Aborted, Generated, ReplyBuilder
from tokenport.api.sglang.requests import AbortRequest, GenerateRequest, PromptItem
from tokenport.errors import ApiError
from tokenport.generation.abort import AbortHandle, AbortScope
from tokenport.generation.generate import collect, generate
from tokenport.generation.inputs.prompts import id_prompt, media_prompt, text_prompt
from tokenport.generation.limits import check_alternatives, check_entries, check_sequences
from tokenport.generation.merge import Batches, gather_or_cancel, merge
from tokenport.generation.plan import OutputOptions, Plan
from tokenport.generation.prepare import ResolvedFields, prepare, resolve_fields
from tokenport.generation.tensors import check_tensor_size
from tokenport.media.kinds import InputMedia
from tokenport.models.model import Model
from tokenport.models.target import Target, find_lora
from tokenport.routing.lease import Lease
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.protocol import Job

_DEFAULT_MAX_TOKENS = 128

router = APIRouter(route_class=GatewayRoute, tags=["SGLang"])


@router.post(
    "/generate",
    openapi_extra=examples(
        text={"text": PROMPT, "sampling_params": {"max_new_tokens": 4, "temperature": 0}},
        scored={
            "input_ids": [[504, 3575], [504, 808]],
            "sampling_params": {"max_new_tokens": 2},
            "return_logprob": True,
            "logprob_start_len": 0,
        },
    ),
)
async def generate_tokens(
    context: RequestContext, request: GenerateRequest
) -> Generated | list[Generated] | EventStream:
    """Continue text or token ids, with the request and the reply in SGLang's shape."""
    target = await context.resources.acquire_model(request.model)
    model, items = target.model, request.items(target.model.limits)
    sessions = request.sessions(len(items))
    await context.join_session(*(item.sampling for item in items))
    sequences = sum(item.sampling.candidates for item in items)
    check_sequences(sequences, model.limits, "sampling_params.n")
    aborts = [[AbortHandle() for _ in range(item.sampling.candidates)] for item in items]
    # Registered now, so that an abort that comes before the first token is not lost.
    names = _handles_by_rid(request, items, aborts)
    context.resources.enter_context(context.state.aborts.register(context.record.key, names))
    plans = await _plans(context, target, request, items)
    plans = [replace(plan, aborts=own) for plan, own in zip(plans, aborts, strict=True)]
    check_entries([job for plan in plans for job in plan.jobs], model.limits)
    check_tensor_size(model, [job for plan in plans for job in plan.jobs_to_admit])
    jobs: dict[str | None, list[Job]] = {}
    for session, plan in zip(sessions, plans, strict=True):
        jobs.setdefault(session, []).extend(plan.jobs_to_admit)
    check_sequences(sum(map(len, jobs.values())), model.limits, "sampling_params.num_beams")
    by_session = await context.resources.admit_by_session(target, jobs, request.weight_version)
    leases = [by_session[session] for session in sessions]
    with_text = request.return_text_in_logprobs
    builders = [
        [
            ReplyBuilder(plan, rid, model.vocabulary, with_text)
            for rid in _ids(item, item.sampling.n)
        ]
        for item, plan in zip(items, plans, strict=True)
    ]
    is_list = request.is_batch or len(builders[0]) > 1
    if is_list:
        for index, builder in enumerate(each for own in builders for each in own):
            builder.reply.index = index
    if request.stream:
        return _stream(model, plans, builders, leases)
    outputs = await gather_or_cancel(list(map(partial(collect, model), plans, leases)))
    pairs = zip(builders, outputs, leases, strict=True)
    ends = [(own[delta.index], delta, lease) for own, deltas, lease in pairs for delta in deltas]
    results = lazy_list(lambda end: end[0].add(end[1], end[2]), ends)
    return results if is_list else results[0]


async def abort_request(context: RequestContext, request: AbortRequest) -> Aborted:
    """End this key's sequences of /generate. Each replies with what it has so far."""
    rid = None if request.abort_all else request.rid
    scope = AbortScope(context.record.key, rid, of_any_key=context.resources.is_admin)
    return Aborted(await context.state.abort(scope))


router.add_api_route(
    "/abort_request",
    abort_request,
    methods=["POST"],
    openapi_extra=examples(rid={"rid": "rollout-7"}),
    route_class_override=KeyOrAdminRoute,
)


def _ids(item: PromptItem, count: int) -> list[str]:
    return [item.rid] if count == 1 else [f"{item.rid}_{index}" for index in range(count)]


def _handles_by_rid(
    request: GenerateRequest, items: list[PromptItem], aborts: list[list[AbortHandle]]
) -> dict[str, list[AbortHandle]]:
    """Return every rid by which some of the request's sequences can be aborted."""
    names: dict[str, list[AbortHandle]] = {}
    for item, own in zip(items, aborts, strict=True):
        mine = {rid: [abort] for rid, abort in zip(_ids(item, len(own)), own, strict=True)}
        mine[item.rid] = own
        if twice := names.keys() & mine.keys():
            raise ApiError(f"rid '{min(twice)}' names two sequences.", "rid")
        names |= mine
    if isinstance(request.rid, str):
        names[request.rid] = [abort for own in aborts for abort in own]
    return names


async def _plans(
    context: RequestContext, target: Target, request: GenerateRequest, items: list[PromptItem]
) -> list[Plan]:
    model, state = target.model, context.state
    outputs = [_output_options(context, target, request, item) for item in items]
    prompts = [(item.media, item.sampling.candidates) for item in items]
    media = await read_media(model, prompts, state.config)

    # Prompts that share their sampling_params share all that is made of them.
    distinct = {id(item.sampling): item.sampling for item in items}
    for sampling in distinct.values():
        await convert_gbnf(model, sampling, state.grammars)

    def work() -> list[Plan]:
        grammars = {
            key: with_grammar(OutputOptions(), model, each) for key, each in distinct.items()
        }
        resolved = {key: resolve_fields(model, each) for key, each in distinct.items()}
        plans = []
        for item, output, own in zip(items, outputs, media, strict=True):
            shared = grammars[id(item.sampling)]
            output = replace(output, grammar=shared.grammar, schemas=shared.schemas)
            plans.append(_plan(model, item, output, own, resolved[id(item.sampling)]))
        session = context.resources.session
        return [session.recorded(target, each) for each in plans] if session else plans

    blocks = any(media) or any(item.sampling.structure for item in items)
    plans = await context.preprocess(model, work, sum(each.sampling.n for each in items), blocks)
    checked = {id(plan.output.grammar): plan for plan in plans}
    checkers = {key: (await check_grammar(x, state.grammars)).checker for key, x in checked.items()}
    return [replace(plan, checker=checkers[id(plan.output.grammar)]) for plan in plans]


def _output_options(
    context: RequestContext, target: Target, request: GenerateRequest, item: PromptItem
) -> OutputOptions:
    check_alternatives(item.logprobs, target.model.limits, "top_logprobs_num")
    target.model.check_ids(item.chosen_ids, "token_ids_logprob")
    if request.stream and item.sampling.keeps_the_best:
        raise ApiError("best_of cannot be streamed.", "sampling_params.best_of")
    check_fields(item.sampling, item.media)
    lora = target.lora
    if item.lora is not None:
        context.resources.acquire_lora(lora := find_lora(target.deployment, item.lora, "lora_path"))
        if target.lora and target.lora.name != lora.name:
            raise ApiError("lora_path and model name different adapters.", "lora_path")
    return OutputOptions(
        logprobs=item.logprobs,
        prompt_logprobs=item.logprobs if item.score_from >= 0 else None,
        score_from=item.score_from + 1,
        ids=True,
        stream=request.stream,
        abortable=request.rid is not None,
        lora=lora.key if lora else "",
        is_recorded=bool(context.resources.session),
        chosen_ids=item.chosen_ids,
        prompt_chosen_ids=(item.chosen_ids,) if item.chosen_ids and item.score_from >= 0 else (),
        masks=request.return_sampling_mask,
        experts_from=item.experts_from,
    )


def _plan(
    model: Model,
    item: PromptItem,
    output: OutputOptions,
    media: list[InputMedia],
    resolved: ResolvedFields,
) -> Plan:
    if media:
        prompt = media_prompt(model, item.prompt, media, item.param)
    elif isinstance(item.prompt, list):
        prompt = id_prompt(model, item.prompt, item.param)
    else:
        text, must_fit = Text(item.prompt), item.sampling.truncate_prompt_tokens is None
        prompt = text_prompt(model, text, item.param, True, offsets=False, must_fit=must_fit)
    plan = prepare(model, [prompt], item.sampling, output, _DEFAULT_MAX_TOKENS, resolved)
    if item.score_from >= (length := len(plan.prompts[0].ids)):
        message = f"logprob_start_len is {item.score_from}, but {item.param} has {length} tokens."
        raise ApiError(message, "logprob_start_len")
    return plan


def _stream(
    model: Model, plans: list[Plan], builders: list[list[ReplyBuilder]], leases: list[Lease]
) -> EventStream:
    finished: set[int] = set()

    async def updates(plan: Plan, own: list[ReplyBuilder], lease: Lease) -> Batches[Generated]:
        async with aclosing(generate(model, plan, lease)) as batches:
            async for deltas in batches:
                yield [own[delta.index].add(delta, lease) for delta in deltas]

    def events(batch: list[Generated]) -> list[Generated]:
        # Each is the whole so far, so a sequence needs one event, and none after its last.
        fresh = {id(each): each for each in batch if id(each) not in finished}
        finished.update(key for key, each in fresh.items() if each.meta_info.finish_reason)
        return list(fresh.values())

    return EventStream(merge(list(map(updates, plans, builders, leases))), events)
