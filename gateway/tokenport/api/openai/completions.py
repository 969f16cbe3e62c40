"""POST /v1/completions"""

from functools import partial
from itertools import starmap
from typing import Any

from fastapi import APIRouter
from msgspec.structs import replace

from tokenport.api.common.constraints import check_grammar, convert_gbnf, with_grammar
from tokenport.api.common.examples import PROMPT
from tokenport.api.common.logprob_format import json_value_of
from tokenport.api.common.prompt_inputs import each_prompt
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.openai import replies
from tokenport.api.openai.requests import CompletionRequest
from tokenport.api.openai.responder import Responder
from tokenport.generation.delta import Delta
from tokenport.generation.inputs.prompts import Prompt, id_prompt, text_prompt
from tokenport.generation.limits import check_alternatives, check_sequences
from tokenport.generation.plan import Plan
from tokenport.generation.prepare import prepare
from tokenport.models.target import Target
from tokenport.routing.lease import Lease
from tokenport.sessions.session_call import SessionCall
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.protocol import Logprob

_DEFAULT_MAX_TOKENS = 16

router = APIRouter(route_class=GatewayRoute, tags=["OpenAI"])


@router.post(
    "/v1/completions",
    openapi_extra=examples(
        greedy={"prompt": PROMPT, "max_tokens": 4, "temperature": 0},
        echo={"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 2},
        ids={"prompt": [504, 3575], "max_tokens": 4, "seed": 7, "return_token_ids": True},
    ),
)
async def complete(
    context: RequestContext, request: CompletionRequest
) -> replies.Completion | EventStream:
    """Continue a prompt, or each of a list of prompts."""
    target = await context.resources.acquire_model(request.model)
    request.take_defaults(target.model.defaults)
    await context.join_session(request)
    await convert_gbnf(target.model, request, context.state.grammars)
    work = partial(_plan, target, request, context.resources.session)
    plan = await context.preprocess(
        target.model, work, request.candidates, bool(request.constrained_by)
    )
    plan = await check_grammar(plan, context.state.grammars)
    lease = await context.resources.admit(target, plan.jobs_to_admit, request.weight_version)
    return await CompletionResponder(target, request, plan, lease).respond()


def _plan(target: Target, request: CompletionRequest, session: SessionCall | None) -> Plan:
    model = target.model
    check_alternatives(request.logprobs, model.limits, "logprobs")
    check_alternatives(request.prompt_logprobs, model.limits, "prompt_logprobs")
    given = each_prompt(request.prompt, model.limits)
    check_sequences(len(given) * request.candidates, model.limits, "n")
    output = request.output_options(
        model.defaults, request.logprobs, request.echo, offsets=request.logprobs is not None
    )
    output = replace(output, lora=target.lora_key, is_recorded=bool(session))
    output = with_grammar(output, model, request)
    must_fit = request.truncate_prompt_tokens is None

    def encoded(param: str, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list):
            return id_prompt(model, prompt, param)
        add_special = request.add_special_tokens
        if session and (known := session.known_prompt(model, prompt, param, add_special)):
            return known
        text, offsets = Text(prompt), output.prompt_text
        return text_prompt(model, text, param, add_special, offsets=offsets, must_fit=must_fit)

    plan = prepare(model, starmap(encoded, given.items()), request, output, _DEFAULT_MAX_TOKENS)
    return session.recorded(target, plan) if session else plan


class CompletionResponder(Responder[replies.Completion]):
    id_prefix = "cmpl"

    def __init__(
        self, target: Target, request: CompletionRequest, plan: Plan, lease: Lease
    ) -> None:
        super().__init__(target, request, plan, lease)
        self._alternatives = request.logprobs

    def choice(self, delta: Delta) -> replies.CompletionChoice:
        echo = delta.first and self.plan.output.echo
        return replies.CompletionChoice(
            text=(self.prompt_of(delta).text or "") + delta.text if echo else delta.text,
            logprobs=self._logprobs(delta, echo),
            **self.shared_fields(delta),
            **(self.prompt_fields(delta) if delta.first else {}),
        )

    def envelope(self, choices: list[Any], first: Delta | None = None) -> replies.Completion:
        return replies.Completion(choices=choices, **self.header)

    def _logprobs(self, delta: Delta, echo: bool) -> replies.CompletionLogprobs | None:
        if (count := self._alternatives) is None:
            return None
        ids, offsets = delta.ids, delta.offsets
        entries: list[Logprob | None] = [*delta.logprobs]
        if echo:
            prompt = self.prompt_of(delta)
            ids, offsets = prompt.ids + ids, (prompt.offsets or []) + offsets
            entries = [None, *delta.prompt_scores, *entries]
        return replies.CompletionLogprobs(
            tokens=lazy_list(self.formatter.token_string, ids),
            token_logprobs=lazy_list(json_value_of, entries),
            top_logprobs=lazy_list(partial(self.formatter.by_spelling, count), ids, entries),
            text_offset=offsets,
        )
