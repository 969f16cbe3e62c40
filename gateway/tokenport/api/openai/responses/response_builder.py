"""Builds a response's output items from a turn, and the events that stream them."""

import os
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from tokenport.api.common.agents.agent_responder import AgentResponder
from tokenport.api.common.agents.turn import ReplyPart
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.openai.logprob_shapes import LogprobFormatter
from tokenport.api.openai.replies import ChatToken
from tokenport.api.openai.responses import replies
from tokenport.api.openai.responses.custom_input import CustomInput
from tokenport.api.openai.responses.replies import ResponseDeltaEvent, ResponseEvent, ResponseObject
from tokenport.api.openai.responses.request_echo import request_echo
from tokenport.api.openai.responses.requests import ResponsesRequest
from tokenport.api.openai.responses.tool_table import CalledTool, ToolTable
from tokenport.errors import ApiError
from tokenport.generation.delta import Delta
from tokenport.generation.plan import Plan
from tokenport.models.target import Target
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Logprob

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseBuilder(AgentResponder[ResponseObject]):
    def __init__(
        self,
        context: RequestContext,
        target: Target,
        request: ResponsesRequest,
        plan: Plan,
        lease: Lease,
        tools: ToolTable,
    ) -> None:
        super().__init__(context, target, request, plan, lease)
        self._request, self._tools = request, tools.by_flat_name
        self._opening = ResponseObject(
            id=_new_id("resp"),
            created_at=int(time.time()),
            model=target.name,
            **request_echo(request, plan),
        )
        self._numbers = count()
        self._output: list[replies.OutputItem] = []
        self._item_id = ""
        self._custom: CustomInput | None = None
        self._formatter = LogprobFormatter(
            target.model.vocabulary, request.return_tokens_as_token_ids
        )
        self._has_logprobs = request.logprobs is not None
        self._logprobs: list[Logprob] = []
        # Each token's logprob goes with the first text at or after it, so that none is lost.
        self._logprobs_sent = self._logprobs_before_item = 0

    def stream_options(self) -> dict[str, Any]:
        self._emit("created", response=self._opening)
        self._emit("in_progress", response=self._opening)
        return {"first_events": self.take_events(), "error_events": self._failure}

    def add(self, delta: Delta) -> None:
        if self._has_logprobs:
            self._logprobs += delta.logprobs
        self.turn.add(delta)

    def finish(self) -> None:
        self.turn.finish(in_text=self._logprobs_sent < len(self._logprobs) or not self.turn.parts)

    def opened(self, part: ReplyPart) -> None:
        is_custom = part.kind == "call" and self._called(part).is_custom
        self._custom = CustomInput() if is_custom else None
        self._item_id = _new_id("ctc" if is_custom else _ID_PREFIXES[part.kind])
        self._logprobs_before_item = self._logprobs_sent
        item = self._item(part, "in_progress")
        if isinstance(item, replies.MessageOutput | replies.ReasoningOutput):
            self._emit("output_item.added", output_index=part.index, item=replace(item, content=[]))
            self._emit_for(part, "content_part.added", content_index=0, part=item.content[0])
        else:
            self._emit("output_item.added", output_index=part.index, item=item)

    def extended(self, part: ReplyPart, piece: str) -> None:
        if part.kind == "text":
            start, self._logprobs_sent = self._logprobs_sent, len(self._logprobs)
            logprobs = self._tokens_from(start) if start < self._logprobs_sent else []
            self._emit_delta("response.output_text.delta", part, piece, 0, logprobs)
        elif part.kind == "reasoning":
            self._emit_delta("response.reasoning_text.delta", part, piece, 0)
        elif self._custom:
            self._emit_input(part, self._custom.feed(piece))
        elif piece:
            self._emit_delta("response.function_call_arguments.delta", part, piece)

    def closed(self, part: ReplyPart) -> None:
        if self._custom and part.is_whole:
            self._emit_input(part, self._custom.finish(part.text))
        item = self._item(part, "completed" if part.is_whole else "incomplete")
        if isinstance(item, replies.CustomCallOutput):
            self._emit_for(part, "custom_tool_call_input.done", input=item.input)
        elif isinstance(item, replies.FunctionCallOutput):
            fields = {"name": item.name, "arguments": item.arguments}
            self._emit_for(part, "function_call_arguments.done", **fields)
        else:
            content = item.content[0]
            name = "output_text.done" if part.kind == "text" else "reasoning_text.done"
            logprobs = content.logprobs if isinstance(content, replies.OutputText) else UNSET
            self._emit_for(part, name, content_index=0, text=content.text, logprobs=logprobs)
            self._emit_for(part, "content_part.done", content_index=0, part=content)
        if part.is_last and self._request.return_token_ids:
            item.token_ids = self.turn.ids
        self._output.append(item)
        self._emit("output_item.done", output_index=part.index, item=item)

    def keep_lost_ids(self) -> None:
        request = self._request
        # Clients that ask for this build their history from the items' own events.
        if "reasoning.encrypted_content" in request.include and not request.return_token_ids:
            self.turn.carry_whole_ids()
            return
        self._output = [
            replace(item, encrypted_content=self.turn.whole_ids)
            if isinstance(item, replies.ReasoningOutput)
            else item
            for item in self._output
        ]

    def reply(self) -> ResponseObject:
        turn = self.turn
        usage = replies.ResponseUsage(
            self.prompt_tokens,
            replies.InputTokensDetails(self.cached_tokens),
            turn.count,
            replies.OutputTokensDetails(turn.reasoning_count),
            self.prompt_tokens + turn.count,
        )
        response = replace(self._opening, output=self._output, usage=usage, **self.exact_fields())
        if turn.last.finish_reason == "length":
            response.status, response.incomplete_details = "incomplete", replies.IncompleteDetails()
        elif turn.last.finish_reason in ("abort", "content_filter"):
            details = replies.IncompleteDetails(
                "content_filter" if turn.last.schema_error else None
            )
            response.status, response.incomplete_details = "incomplete", details
        else:
            response.status, response.completed_at = "completed", int(time.time())
        self._emit(response.status, response=response)
        return response

    def _failure(self, error: ApiError) -> Sequence[object]:
        begun = [self._item(part, "incomplete")] if (part := self.turn.open) else []
        failure = replies.ResponseFailure.of(error)
        failed = replace(self._opening, status="failed", output=self._output + begun, error=failure)
        self._emit("failed", response=failed)
        return self.take_events()

    def _item(self, part: ReplyPart, status: replies.ItemStatus) -> replies.OutputItem:
        fields: dict[str, Any] = {"id": self._item_id, "status": status}
        if part.kind == "text":
            text = replies.OutputText(part.text, self._tokens_from(self._logprobs_before_item))
            return replies.MessageOutput(content=[text], **fields)
        if part.kind == "reasoning":
            fields["encrypted_content"] = part.opaque or UNSET
            return replies.ReasoningOutput(content=[replies.ReasoningText(part.text)], **fields)
        tool = self._called(part)
        fields |= {"call_id": part.call_id, "name": tool.name, "namespace": tool.namespace or UNSET}
        if self._custom:
            return replies.CustomCallOutput(input=self._custom.text, **fields)
        return replies.FunctionCallOutput(arguments=part.text, **fields)

    def _called(self, part: ReplyPart) -> CalledTool:
        return self._tools.get(part.name) or CalledTool(part.name)

    def _tokens_from(self, start: int) -> list[ChatToken]:
        span = slice(start, self._logprobs_sent)
        return lazy_list(self._formatter.chat_token, self.turn.ids[span], self._logprobs[span])

    def _emit(self, event: str, /, **fields: Any) -> None:
        self.events.append(ResponseEvent(f"response.{event}", next(self._numbers), **fields))

    def _emit_for(self, about: ReplyPart, event: str, /, **fields: Any) -> None:
        self._emit(event, item_id=self._item_id, output_index=about.index, **fields)

    def _emit_delta(self, event: str, part: ReplyPart, piece: str, *more: Any) -> None:
        number = next(self._numbers)
        self.events.append(
            ResponseDeltaEvent(event, number, self._item_id, part.index, piece, *more)
        )

    def _emit_input(self, part: ReplyPart, piece: str) -> None:
        if piece:
            self._emit_delta("response.custom_tool_call_input.delta", part, piece)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(16).hex()}"
