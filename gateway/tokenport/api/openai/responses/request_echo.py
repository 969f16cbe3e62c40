"""The fields of a response that repeat its request."""

from typing import Any

from tokenport.api.common.agents.agent_fields import HostedTool
from tokenport.api.openai.responses.requests import ResponsesRequest, TextFormat
from tokenport.api.openai.responses.response_tools import (
    FunctionTool,
    OwnTool,
    ToolNamespace,
    ToolSubset,
)
from tokenport.generation.plan import Plan
from tokenport.params.validation import Fields


def request_echo(request: ResponsesRequest, plan: Plan) -> dict[str, Any]:
    return {
        "instructions": request.instructions,
        "max_output_tokens": request.max_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "temperature": plan.fields.temperature,
        "text": {"format": _format(request.text.format or TextFormat())},
        "tool_choice": _choice(request.tool_choice),
        "tools": [_tool(each) for each in request.tools if not isinstance(each, HostedTool)],
        "top_logprobs": request.top_logprobs,
        "top_p": plan.fields.top_p,
    }


def _choice(choice: str | Fields) -> str | dict[str, Any]:
    if isinstance(choice, ToolSubset):
        return {"type": choice.type, "mode": choice.mode, "tools": list(map(_choice, choice.tools))}
    return choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True)


def _format(form: TextFormat) -> dict[str, Any]:
    if form.type != "json_schema":
        return {"type": form.type}
    name = form.name or "response"
    return {"type": form.type, "name": name, "schema": form.schema_, "strict": True}


def _tool(tool: OwnTool | ToolNamespace) -> dict[str, Any]:
    echo = {"type": tool.type, "name": tool.name, "description": tool.description}
    if isinstance(tool, ToolNamespace):
        return {**echo, "tools": list(map(_tool, tool.tools))}
    if isinstance(tool, FunctionTool):
        return {**echo, "parameters": tool.parameters, "strict": tool.strict}
    return {**echo, "format": tool.format and tool.format.model_dump(exclude_none=True)}
