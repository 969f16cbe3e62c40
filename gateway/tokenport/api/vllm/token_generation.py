"""POST /inference/v1/generate"""

import secrets
import time
from functools import partial

import numpy as np
from fastapi import APIRouter
from msgspec import UNSET
from msgspec.structs import replace

from tokenport.api.common.constraints import check_grammar, convert_gbnf, with_grammar
from tokenport.api.common.logprob_format import TokenFormatter, json_logprob, own_and_chosen
from tokenport.api.common.replies import Usage
from tokenport.api.common.trainer_fields import as_npy, trainer_outputs
from tokenport.api.common.version_spans import last_version, version_spans
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.vllm import replies
from tokenport.api.vllm.requests import TokensRequest, VllmSamplingParams
from tokenport.api.vllm.server_info import gives_masks_unasked
from tokenport.errors import ApiError
from tokenport.generation.delta import Delta
from tokenport.generation.generate import collect, generate
from tokenport.generation.inputs.prompts import id_prompt
from tokenport.generation.limits import check_alternatives, check_sequences
from tokenport.generation.plan import OutputOptions, Plan
from tokenport.generation.prepare import ResolvedFields, prepare, resolve_fields
from tokenport.models.target import Target
from tokenport.routing.lease import Lease
from tokenport.sessions.session_call import SessionCall
from tokenport_adapters.capabilities import changed_fields
from tokenport_adapters.protocol import Logprob

_FILTERS = {"top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}

router = APIRouter(route_class=GatewayRoute, tags=["vLLM"])


@router.post(
    "/inference/v1/generate",
    openapi_extra=examples(
        ids={"token_ids": [504, 3575], "sampling_params": {"max_tokens": 4, "logprobs": 1}}
    ),
)
async def generate_ids(
    context: RequestContext, request: TokensRequest
) -> replies.TokensReply | EventStream:
    """Continue token ids, with the request and the reply in vLLM's shape."""
    target = await context.resources.acquire_model(request.model)
    model, sampling, grammars = target.model, request.sampling_params, context.state.grammars
    await context.join_session(sampling)
    await convert_gbnf(model, sampling, grammars)
    work = partial(_plan, target, request, context.resources.session)
    plan = await context.preprocess(model, work, sampling.candidates, bool(sampling.structure))
    plan = await check_grammar(plan, grammars)
    lease = await context.resources.admit(target, plan.jobs_to_admit, request.weight_version)
    responder = TokensResponder(target, request, plan, lease)
    if request.stream:
        return EventStream(generate(model, plan, lease), responder.chunks, responder.usage_chunk)
    return responder.whole(await collect(model, plan, lease))


def _plan(target: Target, request: TokensRequest, session: SessionCall | None) -> Plan:
    model, sampling = target.model, request.sampling_params
    check_sequences(sampling.candidates, model.limits, "sampling_params.n")
    logprobs = 0 if sampling.logprob_token_ids else sampling.logprobs
    check_alternatives(logprobs, model.limits, "sampling_params.logprobs")
    check_alternatives(sampling.prompt_logprobs, model.limits, "sampling_params.prompt_logprobs")
    resolved = resolve_fields(model, sampling)
    output = OutputOptions(
        logprobs=logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        ranks=sampling.prompt_logprobs is not None,
        ids=True,
        stream=request.stream,
        lora=target.lora_key,
        is_recorded=bool(session),
    )
    output = with_grammar(output, model, sampling)
    output = sampling.added_to(_with_prompt_ids(output, request), model.defaults)
    if sampling.return_sampling_mask is None and _is_filtered(resolved):
        output = replace(output, masks=output.masks or gives_masks_unasked(target))
    prompt = id_prompt(model, request.token_ids, "token_ids")
    plan = prepare(model, [prompt], sampling, output, model.context_length, resolved)
    return session.recorded(target, plan) if session else plan


def _is_filtered(resolved: ResolvedFields) -> bool:
    changed = changed_fields(resolved.sampling)
    is_plain = not (resolved.beam_search or changed & {"penalty_alpha", "guidance_scale"})
    return is_plain and bool(changed & _FILTERS)


def _with_prompt_ids(output: OutputOptions, request: TokensRequest) -> OutputOptions:
    sampling, param = request.sampling_params, "sampling_params.prompt_logprob_token_ids"
    if not (rows := sampling.prompt_logprob_token_ids):
        return output
    start = sampling.prompt_logprob_start
    if len(rows) != (wanted := len(request.token_ids) - 1 - start):
        problem = f"has {len(rows)} rows, but {max(wanted, 0)} tokens follow position {start}"
        raise ApiError(f"{param} {problem}.", param)
    if sampling.truncate_prompt_tokens:
        raise ApiError(f"{param} cannot go with truncate_prompt_tokens.", param)
    chosen = tuple(tuple(token for token in row if token >= 0) for row in rows)
    if output.prompt_logprobs is not None:
        return replace(output, prompt_chosen_ids=((),) * start + chosen)
    return replace(output, prompt_logprobs=0, score_from=start + 1, prompt_chosen_ids=chosen)


class TokensResponder:
    def __init__(self, target: Target, request: TokensRequest, plan: Plan, lease: Lease) -> None:
        self._request, self._plan, self._lease = request, plan, lease
        self._formatter = TokenFormatter(target.model.vocabulary, as_ids=False)
        name = request.request_id or secrets.token_hex(16)
        self._reply = partial(replies.TokensReply, name, target.name, int(time.time()))
        self._prompt_ids = plan.prompts[0].ids if request.return_token_ids else None
        self._count = 0

    def whole(self, choices: list[Delta]) -> replies.TokensReply:
        sampling, scores = self._request.sampling_params, choices[0].prompt_scores
        self._count = sum(each.count for each in choices)
        reply = self._reply(lazy_list(self._choice, choices), self._usage(), self._prompt_ids)
        # A sequence that was aborted before its first token has no scores.
        if scores or choices[0].finish_reason != "abort":
            if (count := sampling.prompt_logprobs) is not None:
                ids = self._plan.prompts[0].ids
                reply.prompt_logprobs = self._formatter.prompt_logprobs(ids, scores, count)
            reply.prompt_token_id_logprobs = _chosen_scores(sampling, scores)
        return reply

    def chunks(self, deltas: list[Delta]) -> list[replies.TokensReply]:
        chunks, has_usage = [], self._request.stream_options.continuous_usage_stats
        for delta in deltas:
            self._count += delta.count
            usage = self._usage() if has_usage else None
            chunks.append(self._reply([self._choice(delta)], usage, self._prompt_ids))
            self._prompt_ids = None
        return chunks

    async def usage_chunk(self) -> list[replies.TokensReply]:
        return [self._reply([], self._usage())] * self._request.stream_options.include_usage

    def _usage(self) -> Usage:
        prompt = self._lease.requirements.prompt_tokens
        return Usage(prompt, self._count, prompt + self._count)

    def _choice(self, delta: Delta) -> replies.TokensChoice:
        output, logprobs = self._plan.output, None
        if output.logprobs is not None:
            logprobs = replies.IdLogprobs(lazy_list(_sampled_id, delta.ids, delta.logprobs))
        ending = delta.finish_reason, delta.stop_reason
        choice = replies.TokensChoice(
            delta.index, delta.ids, logprobs, *ending, **trainer_outputs(output, delta)
        )
        if delta.finish_reason:
            choice.replica, choice.weight_version = delta.replica, last_version(delta, self._lease)
            choice.schema_error = delta.schema_error or UNSET
            for name, tensor in (delta.tensors or {}).items():
                setattr(choice, name, tensor)
            whole = ((choice.weight_version, delta.count),)
            choice.weight_versions = version_spans(delta.versions or whole)
        return choice


def _sampled_id(token: int, entry: Logprob) -> replies.SampledId:
    ranks = {other: rank for rank, (other, _) in enumerate(entry.top, start=1)}
    rank = entry.rank or ranks.get(token)
    # As in vLLM, the sampled token counts among the alternatives that were asked for.
    others = [pair for pair in entry.top if pair[0] != token][: max(len(entry.top) - 1, 0)]
    top = [
        replies.IdLogprob(other, json_logprob(value), rank if other == token else ranks.get(other))
        for other, value in (*own_and_chosen(token, entry), *others)
    ]
    return replies.SampledId(token, json_logprob(entry.value), rank, top)


def _chosen_scores(sampling: VllmSamplingParams, scores: list[Logprob]) -> bytes | None:
    if not (rows := sampling.prompt_logprob_token_ids):
        return None
    table = np.full((len(rows), max(map(len, rows))), -np.inf, np.float32)
    for at, (row, entry) in enumerate(zip(rows, scores[-len(rows) :], strict=True)):
        table[at, np.flatnonzero(np.array(row) >= 0)] = [value for _, value in entry.chosen]
    return as_npy(table)
