"""POST /v1/chat/completions"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fastapi import APIRouter
from msgspec import UNSET

from tokenport.api.common.chat_plan import NeutralChat, plan_chat
from tokenport.api.common.examples import QUESTION
from tokenport.api.common.messages import media_sources, new_call_id
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.openai import replies
from tokenport.api.openai.requests import ChatRequest
from tokenport.api.openai.responder import Responder
from tokenport.errors import ApiError
from tokenport.generation.delta import Delta
from tokenport.models.model import Model
from tokenport.text.parsers.tool_parser import ToolCallDelta

router = APIRouter(route_class=GatewayRoute, tags=["OpenAI"])


@router.post(
    "/v1/chat/completions",
    openapi_extra=examples(
        logprobs={"messages": [QUESTION], "max_tokens": 8, "logprobs": True},
        stream={"messages": [QUESTION], "max_tokens": 8, "stream": True},
    ),
)
async def chat(
    context: RequestContext, request: ChatRequest
) -> replies.ChatCompletion | EventStream:
    """Write the next message of a conversation."""
    target = await context.resources.acquire_model(request.model)
    request.take_defaults(target.model.defaults)
    if request.moderation:
        context.resources.approximated.add("moderation")
    await context.join_session(request)
    plan = await plan_chat(context, target, _neutral(target.model, request))
    lease = await context.resources.admit(target, plan.jobs_to_admit, request.weight_version)
    return await ChatResponder(target, request, plan, lease).respond()


def _neutral(model: Model, request: ChatRequest) -> NeutralChat:
    asked = request.stream_tool_calls
    streams_calls = model.defaults.stream_tool_calls if asked is None else asked
    return NeutralChat(
        fields=request,
        constraints=request,
        messages=request.messages,
        media=media_sources(request.messages),
        variables=_template_variables(model, request),
        ending=request.ending,
        output=request.output_options(
            model.defaults, request.top_logprobs if request.logprobs else None
        ),
        streams_calls=request.stream and streams_calls,
        add_special_tokens=request.add_special_tokens,
    )


def _template_variables(model: Model, request: ChatRequest) -> dict[str, Any]:
    if request.reasoning_effort is None:
        return request.chat_template_kwargs
    if not model.text.chat.reads("reasoning_effort"):
        raise ApiError(
            "This model's chat template does not read reasoning_effort; remove it. A template's "
            "own switches, such as enable_thinking, go in chat_template_kwargs.",
            "reasoning_effort",
            code="unsupported_parameter",
        )
    return {**request.chat_template_kwargs, "reasoning_effort": request.reasoning_effort}


class ChatResponder(Responder[replies.ChatCompletion]):
    id_prefix = "chatcmpl"
    _prompt_described = False

    @cached_property
    def _ids(self) -> dict[int, list[int]]:
        return defaultdict(list)

    def choice(self, delta: Delta) -> replies.ChatChoice:
        choice = replies.ChatChoice(**self.shared_fields(delta))
        message = replies.ChatMessage(delta.text)
        if delta.reasoning:
            message.reasoning = message.reasoning_content = delta.reasoning
        if delta.calls:
            message.content = delta.text or None
            message.tool_calls = list(map(self._tool_call, delta.calls))
        message.token_ids = choice.token_ids
        if self.streams:
            choice.delta = message
            if self.returns_ids:
                (so_far := self._ids[delta.index]).extend(delta.ids)
                message.all_token_ids = so_far if delta.finish_reason else UNSET
        else:
            message.role, message.refusal, choice.message = "assistant", None, message
        if self.plan.output.logprobs is not None:
            tokens = lazy_list(self.formatter.chat_token, delta.ids, delta.logprobs)
            choice.logprobs = replies.ChatLogprobs(tokens)
        return choice

    def _tool_call(self, call: ToolCallDelta) -> replies.ToolCallReply:
        written = replies.ToolCallReply(function=replies.CalledFunction(arguments=call.arguments))
        if call.name:
            written.id, written.type = call.id or new_call_id(self.model), "function"
            written.function.name = call.name
        if self.streams:
            written.index = call.index
        return written

    def opening(self, delta: Delta) -> Iterator[replies.ChatCompletion]:
        # A chunk of its own: OpenAI's SDK counts the logprobs of a choice's first chunk twice.
        role = replies.ChatChoice(index=delta.index, delta=replies.ChatMessage("", "assistant"))
        yield self.envelope([role], None if self._prompt_described else delta)
        self._prompt_described = True

    def envelope(self, choices: list[Any], first: Delta | None = None) -> replies.ChatCompletion:
        return replies.ChatCompletion(
            object="chat.completion.chunk" if self.streams else "chat.completion",
            choices=choices,
            **self.header,
            **(self.prompt_fields(first) if first else {}),
        )
