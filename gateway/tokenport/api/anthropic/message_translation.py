"""Translates a Messages request to a chat."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, ClassVar

from tokenport.api.anthropic import blocks
from tokenport.api.anthropic.requests import ClientTool, CountTokensRequest
from tokenport.api.common.agents.agent_fields import HostedTool
from tokenport.api.common.agents.message_list import Content
from tokenport.api.common.agents.translation import (
    Translation,
    function_tool,
    hosted_tool_forced,
    named_function,
)
from tokenport.api.common.constraints import ReplyConstraints
from tokenport.api.http.body import validate_body
from tokenport.errors import ApiError
from tokenport.generation.inputs.conversations import Ending
from tokenport.media.kinds import MediaSource
from tokenport.models.model import Model

# One agent begins its system prompt with this. It changes each time, so no prefix would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_KEEPS_ALL = ("all", {"type": "all"})


class MessageConstraints(ReplyConstraints):
    format_field: ClassVar[str] = "output_config.format"


class MessageTranslation(Translation):
    def __init__(self, model: Model, request: CountTokensRequest) -> None:
        super().__init__(model, request)
        self._add_instructions(blocks.texts_of(request.system), "system")
        for at, message in enumerate(request.messages):
            self._add_message(message, f"messages[{at}]")
        self.history.end_turn()
        self._set_options(request)
        ending = self._ending()
        self.result = self.chat(self._constraints(request), "messages", ending)

    def _add_instructions(self, texts: list[str], place: str) -> None:
        if kept := [text for each in texts if (text := _BILLING_LINE.sub("", each))]:
            self.history.add_message("system", [*kept], place)

    def _add_message(self, message: blocks.BlockMessage, place: str) -> None:
        placed = [(f"{place}.content[{at}]", block) for at, block in enumerate(message.blocks)]
        if message.role == "assistant":
            self._add_turn(message, place)
        elif not placed:
            self.history.add_message(message.role, [], place)
        else:
            for is_result, run in groupby(placed, lambda each: each[1].type == "tool_result"):
                if is_result:
                    self._add_results(run)
                else:
                    self.history.add_message(message.role, self._content(run), place)

    def _add_turn(self, message: blocks.BlockMessage, place: str) -> None:
        history = self.history
        history.add_text("", place)
        for block in message.blocks:
            if isinstance(block, blocks.TextBlock):
                history.add_text(block.text, place)
            elif isinstance(block, blocks.ThinkingBlock):
                history.add_reasoning(block.thinking, block.signature, place)
            elif isinstance(block, blocks.ToolUseBlock):
                history.add_call(block.id, block.name, block.input, place)
        if message.token_ids is not None:
            history.end_turn(message.token_ids, place)

    def _add_results(self, placed: Iterable[tuple[str, Any]]) -> None:
        for place, block in placed:
            if isinstance(block.content, str):
                content: Content = [block.content]
            else:
                inner = ((f"{place}.content[{at}]", each) for at, each in enumerate(block.content))
                content = self._content(inner)
            if block.is_error:
                has_text = content and isinstance(content[0], str)
                content = (
                    [f"Error: {content[0]}", *content[1:]] if has_text else ["Error:", *content]
                )
            self.history.add_message("tool", content, place, block.tool_use_id)

    def _content(self, placed: Iterable[tuple[str, Any]]) -> Content:
        content: Content = []
        for place, block in placed:
            if isinstance(block, blocks.DocumentBlock | blocks.SearchResultBlock):
                self.approximate(citations=block.citations not in (None, {"enabled": False}))
            is_image = isinstance(block, blocks.ImageBlock)
            content.append(
                MediaSource("image", block.source.url, f"{place}.source")
                if is_image
                else block.text
            )
        return content

    def _ending(self) -> Ending:
        history = self.history
        if (last := history.messages[-1]).role != "assistant":
            return "prompt"
        if last.tool_calls:
            message = (
                "The last message has tool_use blocks. Send their tool_result blocks after it."
            )
            raise ApiError(message, history.places[-1])
        # Carried ids would end the turn that is to go on.
        history.carried.pop(len(history.messages) - 1, None)
        if last.content or last.reasoning_content or last.token_ids:
            return "open"
        history.messages.pop()
        history.places.pop()
        return "prompt"

    def _set_options(self, request: CountTokensRequest) -> None:
        config = request.output_config
        unhonoured = {
            "output_config.effort": config.effort and not self.set_effort(config.effort),
            "output_config.task_budget": config.task_budget,
            "context_management": _edits_context(request.context_management),
            "compaction": request.compaction,
            "mcp_servers": request.mcp_servers,
            "resumption": request.resumption not in (None, {"type": "disabled"}),
        }
        if thinking := request.thinking:
            is_on = thinking.type != "disabled"
            obeys = self.set_thinking(is_on) or thinking.type == "adaptive"
            unhonoured["thinking"] = not obeys or thinking.type == "between_tools"
            unhonoured["thinking.budget_tokens"] = is_on and obeys and thinking.budget_tokens
        self.approximate(**unhonoured)

    def _constraints(self, request: CountTokensRequest) -> MessageConstraints:
        own = [tool for tool in request.tools if isinstance(tool, ClientTool)]
        hosted = [tool for tool in request.tools if isinstance(tool, HostedTool)]
        self.leave_out(hosted)
        for tool in own:
            self.approximate(defer_loading=tool.defer_loading, input_examples=tool.input_examples)
        choice, form = request.tool_choice, request.output_config.format
        for each in hosted:
            if (choice.name and choice.name == each.name) or (choice.type == "any" and not own):
                raise hosted_tool_forced(each.name or each.type)
        mode = "required" if choice.type == "any" else choice.type
        constraints = {
            "tools": [function_tool(x.name, x.description, x.input_schema, x.strict) for x in own],
            "tool_choice": named_function(choice.name) if choice.name else mode,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form
            and {"type": form.type, "json_schema": {"schema": form.schema_}},
            "structured_outputs": request.structured_outputs,
        }
        return validate_body(constraints, MessageConstraints)


def _edits_context(management: Any) -> bool:
    """Return whether it asks for more than to keep everything, which is what happens here."""
    edits = management.get("edits") if isinstance(management, dict) else management
    if not isinstance(edits, list):
        return bool(edits)
    return any(not (isinstance(each, dict) and each.get("keep") in _KEEPS_ALL) for each in edits)
