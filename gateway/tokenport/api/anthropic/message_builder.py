"""Builds a message's blocks from a turn, and the events that stream them."""

import os
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict, replace

from tokenport.api.anthropic import replies
from tokenport.api.anthropic.replies import MessageEvent, MessageReply
from tokenport.api.anthropic.requests import MessagesRequest
from tokenport.api.common.agents.agent_responder import AgentResponder
from tokenport.api.common.agents.turn import ReplyPart
from tokenport.api.http.context import RequestContext
from tokenport.generation.plan import Plan
from tokenport.models.target import Target
from tokenport.routing.lease import Lease

_PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageBuilder(AgentResponder[MessageReply]):
    def __init__(
        self,
        context: RequestContext,
        target: Target,
        request: MessagesRequest,
        plan: Plan,
        lease: Lease,
    ) -> None:
        super().__init__(context, target, request, plan, lease)
        self._max_tokens = request.max_tokens
        self._hides_thinking = bool(request.thinking and request.thinking.display == "omitted")
        # How much of the prompt was cached is known only at the end, whose usage replaces this.
        usage = replies.MessageUsage(self.prompt_tokens)
        self._opening = MessageReply(
            id=f"msg_{os.urandom(16).hex()}", model=target.name, usage=usage
        )

    def stream_options(self) -> dict[str, Any]:
        return {
            "first_events": [MessageEvent("message_start", message=self._opening)],
            "ping": _PING,
        }

    def opened(self, part: ReplyPart) -> None:
        block = self._block(part)
        self.events.append(MessageEvent("content_block_start", part.index, content_block=block))

    def extended(self, part: ReplyPart, piece: str) -> None:
        if piece and not (self._hides_thinking and part.kind == "reasoning"):
            kind, key = _DELTAS[part.kind]
            delta = {"type": kind, key: piece}
            self.events.append(MessageEvent("content_block_delta", part.index, delta))

    def closed(self, part: ReplyPart) -> None:
        if part.opaque:
            delta = {"type": "signature_delta", "signature": part.opaque}
            self.events.append(MessageEvent("content_block_delta", part.index, delta))
        self.events.append(MessageEvent("content_block_stop", part.index))

    def keep_lost_ids(self) -> None:
        self.turn.carry_whole_ids()

    def reply(self) -> MessageReply:
        turn, cached = self.turn, self.cached_tokens
        usage = replies.MessageUsage(self.prompt_tokens - cached, turn.count, cached)
        usage.output_tokens_details = replies.ThinkingTokens(turn.reasoning_count)
        end = replies.MessageEnd(stop_reason=self._stop_reason(), **self.exact_fields())
        if end.stop_reason == "stop_sequence":
            end.stop_sequence = str(turn.last.stop_reason)
        self.events += [
            MessageEvent("message_delta", delta=end, usage=usage),
            MessageEvent("message_stop"),
        ]
        content = list(map(self._block, turn.parts))
        return replace(self._opening, content=content, usage=usage, **asdict(end))

    def _block(self, part: ReplyPart) -> replies.ReplyBlock:
        if part.kind == "text":
            return replies.TextContent(part.text)
        if part.kind == "reasoning":
            return replies.ThinkingContent("" if self._hides_thinking else part.text, part.opaque)
        # The arguments stay as they were written, so that no number is rounded.
        arguments = Raw(part.text.encode()) if part.is_whole else {}
        return replies.ToolUseContent(part.call_id, part.name, arguments)

    def _stop_reason(self) -> replies.StopReason:
        turn = self.turn
        if turn.last.finish_reason == "tool_calls":
            return "tool_use"
        if turn.last.finish_reason == "stop":
            return "stop_sequence" if isinstance(turn.last.stop_reason, str) else "end_turn"
        if turn.last.schema_error:
            return "refusal"
        if turn.last.finish_reason == "abort":
            return "pause_turn"
        is_full = self.prompt_tokens + turn.count >= self.target.model.context_length
        is_early = is_full and turn.count < self._max_tokens
        return "model_context_window_exceeded" if is_early else "max_tokens"
