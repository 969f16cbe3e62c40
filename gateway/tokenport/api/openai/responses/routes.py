"""POST /v1/responses and /v1/responses/input_tokens"""

from typing import ClassVar

from fastapi import APIRouter

from tokenport.api.common.chat_plan import count_prompt_tokens, plan_chat
from tokenport.api.common.examples import QUESTION
from tokenport.api.http.context import RequestContext
from tokenport.api.http.error_bodies import ErrorBody
from tokenport.api.http.responses import EventStream
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.openai.responses import replies
from tokenport.api.openai.responses.requests import ResponsesRequest
from tokenport.api.openai.responses.response_builder import ResponseBuilder
from tokenport.api.openai.responses.response_translation import ResponseTranslation


class ResponsesRoute(GatewayRoute):
    error_type: ClassVar[type[ErrorBody]] = replies.ResponsesErrorReply


router = APIRouter(route_class=ResponsesRoute, tags=["OpenAI"])


@router.post(
    "/v1/responses",
    openapi_extra=examples(
        whole={"input": [QUESTION], "max_output_tokens": 8},
        stream={"input": [QUESTION], "max_output_tokens": 8, "stream": True},
    ),
)
async def responses(
    context: RequestContext, request: ResponsesRequest
) -> replies.ResponseObject | EventStream:
    """Write the next turn of a conversation that is sent whole."""
    target = await context.resources.acquire_model(request.model)
    request.take_defaults(target.model.defaults)
    await context.join_session(request)
    translation = await ResponseTranslation.of(context, target.model, request)
    plan = await plan_chat(context, target, translation.result)
    lease = await context.resources.admit(target, plan.jobs_to_admit, request.weight_version)
    return await ResponseBuilder(context, target, request, plan, lease, translation.tools).respond()


@router.post("/v1/responses/input_tokens", openapi_extra=examples(question={"input": [QUESTION]}))
async def input_tokens(
    context: RequestContext, request: ResponsesRequest
) -> replies.InputTokenCount:
    """Count the tokens of a request's prompt."""
    model = (await context.resources.acquire_model(request.model, None)).model
    await context.join_session()
    translation = await ResponseTranslation.of(context, model, request)
    return replies.InputTokenCount(await count_prompt_tokens(context, model, translation.result))
