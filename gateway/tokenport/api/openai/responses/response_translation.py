"""Translates a Responses request to a chat."""

from typing import Any

from tokenport.api.common.agents.message_list import Content
from tokenport.api.common.agents.translation import Translation
from tokenport.api.http.body import validate_body
from tokenport.api.openai.responses import input_items as items
from tokenport.api.openai.responses.requests import ResponsesRequest, TextFormat
from tokenport.api.openai.responses.tool_table import ResponseConstraints, ToolTable, flat_name
from tokenport.media.kinds import MediaSource
from tokenport.models.model import Model
from tokenport.text.grammar.text_input import INPUT


class ResponseTranslation(Translation):
    def __init__(self, model: Model, request: ResponsesRequest) -> None:
        super().__init__(model, request)
        self._offered = list(request.tools)
        self._add_conversation(request)
        self._set_options(request)
        self.tools = tools = ToolTable(self, self._offered)
        constraints = {
            "tools": tools.functions,
            "grammars": tools.grammars,
            "tool_choice": tools.chat_choice(request.tool_choice),
            "parallel_tool_calls": request.parallel_tool_calls,
            "response_format": _response_format(request.text.format),
            "structured_outputs": request.structured_outputs,
        }
        checked = validate_body(constraints, ResponseConstraints)
        self.result = self.chat(checked, "input", logprobs=request.logprobs)

    def _set_options(self, request: ResponsesRequest) -> None:
        reasoning = request.reasoning
        unhonoured = {
            "text.verbosity": request.text.verbosity not in (None, "medium"),
            "reasoning.context": reasoning.context not in (None, "auto"),
            "reasoning.mode": reasoning.mode not in (None, "standard"),
            "context_management": request.context_management,
            "reasoning.experimental": reasoning.experimental,
            "image": request.image,
            "personality": request.personality,
        }
        if effort := reasoning.effort:
            obeys = self.set_thinking(effort != "none")
            unhonoured["reasoning.effort"] = not (
                self.set_effort(effort) or (obeys and effort == "none")
            )
        self.approximate(**unhonoured, moderation=request.moderation)

    def _add_conversation(self, request: ResponsesRequest) -> None:
        if request.instructions:
            self.history.add_message("system", [request.instructions], "instructions")
        if isinstance(request.input, str):
            self.history.add_message("user", [request.input], "input")
            return
        for at, item in enumerate(request.input):
            self._add_item(item, place := f"input[{at}]")
            if isinstance(item, items.TurnItem) and item.token_ids is not None:
                self.history.end_turn(item.token_ids, place)
        self.history.end_turn()

    def _add_item(self, item: items.AnyItem, place: str) -> None:
        history = self.history
        if isinstance(item, items.MessageItem):
            content = _content(item.content, f"{place}.content")
            if item.role == "assistant":
                history.add_text("\n".join(map(str, content)), place)
            else:
                history.add_message(item.role, content, place)
        elif isinstance(item, items.CallResultItem):
            history.add_message(
                "tool", _content(item.output, f"{place}.output"), place, item.call_id
            )
        elif isinstance(item, items.ReasoningItem):
            text = "\n".join(part.text for part in item.content or item.summary)
            history.add_reasoning(text, item.encrypted_content, place)
        elif isinstance(item, items.AdditionalToolsItem):
            self._offered += item.tools
        else:
            given = {INPUT: item.input} if item.type == "custom_tool_call" else item.arguments
            history.add_call(item.call_id, flat_name(item.namespace, item.name), given, place)


def _content(given: str | items.Parts, place: str) -> Content:
    if isinstance(given, str):
        return [given]
    return [
        MediaSource("image", part.image_url, f"{place}[{at}].image_url", part.detail == "low")
        if isinstance(part, items.ImagePart)
        else part.text
        for at, part in enumerate(given)
    ]


def _response_format(form: TextFormat | None) -> dict[str, Any] | None:
    if form is None:
        return None
    schema = None if form.schema_ is None else {"schema": form.schema_}
    return {"type": form.type, "json_schema": schema}
