"""POST /v1/messages and /v1/messages/count_tokens"""

from typing import ClassVar

from fastapi import APIRouter

from tokenport.api.anthropic import replies
from tokenport.api.anthropic.message_builder import MessageBuilder
from tokenport.api.anthropic.message_translation import MessageTranslation
from tokenport.api.anthropic.requests import CountTokensRequest, MessagesRequest
from tokenport.api.common.chat_plan import count_prompt_tokens, plan_chat
from tokenport.api.common.examples import QUESTION
from tokenport.api.http.context import RequestContext
from tokenport.api.http.error_bodies import ErrorBody
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, examples


class MessagesRoute(GatewayRoute):
    error_type: ClassVar[type[ErrorBody]] = replies.MessageErrorReply


router = APIRouter(route_class=MessagesRoute, tags=["Anthropic"])


@router.post(
    "/v1/messages",
    openapi_extra=examples(
        whole={"messages": [QUESTION], "max_tokens": 8},
        stream={"messages": [QUESTION], "max_tokens": 8, "stream": True},
    ),
)
async def messages(
    context: RequestContext, request: MessagesRequest
) -> replies.MessageReply | EventStream:
    """Write the next message of a conversation, or go on with its last."""
    target = await context.resources.acquire_model(request.model)
    request.take_defaults(target.model.defaults)
    await context.join_session(request)
    translation = await MessageTranslation.of(context, target.model, request)
    plan = await plan_chat(context, target, translation.result)
    lease = await context.resources.admit(target, plan.jobs_to_admit, request.weight_version)
    return await MessageBuilder(context, target, request, plan, lease).respond()


@router.post("/v1/messages/count_tokens", openapi_extra=examples(question={"messages": [QUESTION]}))
async def count_tokens(
    context: RequestContext, request: CountTokensRequest
) -> replies.MessageTokenCount:
    """Count the tokens of a request's prompt."""
    model = (await context.resources.acquire_model(request.model, None)).model
    await context.join_session()
    translation = await MessageTranslation.of(context, model, request)
    return replies.MessageTokenCount(await count_prompt_tokens(context, model, translation.result))
