"""The steps that both APIs take from a request to a `NeutralChat`."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, Self

from tokenport.api.common.agents.agent_fields import AgentRequest, HostedTool
from tokenport.api.common.agents.message_list import MessageList
from tokenport.api.common.chat_plan import NeutralChat
from tokenport.api.common.constraints import ReplyConstraints
from tokenport.api.http.context import RequestContext
from tokenport.errors import ApiError, shorten
from tokenport.generation.inputs.conversations import Ending
from tokenport.generation.plan import OutputOptions
from tokenport.models.model import Model

_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Their names go into a header, which must stay short.
_MOST_HOSTED_NAMES = 16


class Translation:
    """One request on its way to a chat, with the names of what is not honoured."""

    result: NeutralChat

    def __init__(self, model: Model, request: AgentRequest) -> None:
        self.model, self._request = model, request
        self.history = MessageList()
        self.approximated: set[str] = set()
        self._variables: dict[str, Any] = {}

    @classmethod
    async def of(cls, context: RequestContext, model: Model, request: AgentRequest) -> Self:
        translation = await context.preprocess(model, partial(cls, model, request))
        context.resources.approximated |= translation.approximated
        return translation

    def leave_out(self, tools: Iterable[HostedTool]) -> None:
        names = dict.fromkeys(re.sub(r"_20\d{6}$", "", tool.type) for tool in tools)
        self.approximated.update(islice(names, _MOST_HOSTED_NAMES))

    def approximate(self, **values: Any) -> None:
        """Name each of these fields that asks for something."""
        self.approximated.update(name for name, value in values.items() if value)

    def set_thinking(self, is_on: bool) -> bool:
        """Set the template's switch for thinking, and return whether the model will obey."""
        switches = list(filter(self.model.text.chat.reads, _THINKING_SWITCHES))
        self._variables |= dict.fromkeys(switches, is_on)
        return bool(switches) or is_on == bool(self.model.text.reasoning_format)

    def set_effort(self, effort: str) -> bool:
        """Pass the effort to the template, and return whether the template reads it."""
        if is_read := self.model.text.chat.reads("reasoning_effort"):
            self._variables["reasoning_effort"] = effort
        return is_read

    def chat(
        self,
        constraints: ReplyConstraints,
        param: str,
        ending: Ending = "prompt",
        logprobs: int | None = None,
    ) -> NeutralChat:
        history, request = self.history, self._request
        if not history.messages:
            raise ApiError(f"{param} has no message.", param)
        # The earliest turns are kept, so that the prompt's start stays the same as it grows.
        room = self.model.limits.max_turns_with_ids
        room -= sum(each.token_ids is not None for each in history.messages)
        carried = dict(islice(history.carried.items(), max(room, 0)))
        self.approximate(max_turns_with_ids=len(carried) < len(history.carried))
        return NeutralChat(
            fields=request,
            constraints=constraints,
            messages=history.messages,
            media=history.media,
            variables=self._variables | request.chat_template_kwargs,
            ending=ending,
            output=OutputOptions(logprobs, ids=request.return_token_ids, stream=request.stream),
            streams_calls=request.stream,
            param=param,
            places=history.places,
            carried=carried,
        )


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool = False
) -> dict[str, Any]:
    """Return a tool as a chat's client would write it, since templates print it as it stands."""
    given = {"name": name, "description": description, "parameters": parameters}
    function: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_function(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def hosted_tool_forced(name: str) -> ApiError:
    return ApiError(
        f"tool_choice forces '{shorten(name)}', a hosted tool, and this server runs none. Offer "
        "it as a function that your program runs, or leave the choice to the model.",
        "tool_choice",
        code="unsupported_parameter",
    )
