"""Works out which parts a request's reply may have, and the grammar that constrains it."""

from hashlib import sha256

from msgspec.structs import replace

from tokenport.api.common.messages import count_characters
from tokenport.api.common.structured_outputs import (
    ANY_OBJECT,
    ResponseFormat,
    StructuredOutputs,
    StructureFields,
)
from tokenport.api.common.tools import NamedChoice, ToolFields
from tokenport.errors import ApiError, over_limit
from tokenport.generation.plan import OutputOptions, Plan
from tokenport.models.model import Model
from tokenport.text.budget import charge_budget
from tokenport.text.grammar.chat_reply import chat_reply
from tokenport.text.grammar.checker import GrammarChecker
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.output_schemas import OutputSchema
from tokenport.text.grammar.schema_rewriter import SchemaRewriter
from tokenport.text.json_schema import Schema, UnreadableSchema
from tokenport.text.parsers.reasoning_parser import Phase, phase_after
from tokenport.text.parsers.reply_parser import ReplyFormat
from tokenport_adapters.protocol import Grammar


class ReplyConstraints(StructureFields, ToolFields):
    """The fields that say what a chat's reply may be."""

    @property
    def constrains_calls(self) -> bool:
        return self.must_call or any(
            each.strict or each.name in self.input_grammars for each in self.callable
        )

    @property
    def constrained_by(self) -> str | None:
        if self.tools and self.must_call:
            return "tools"
        return super().constrained_by or ("tools" if self.tools and self.constrains_calls else None)


def reply_format(
    model: Model, request: ReplyConstraints, prompt: str, continued: str | None, streams_calls: bool
) -> ReplyFormat | None:
    """Return the reply's possible parts, or None for plain text. It may go on with `continued`."""
    reasoning = model.text.reasoning_format
    phase: Phase = phase_after(prompt, continued, reasoning) if reasoning else "answering"
    if not (functions := {each.name: each.schema_ for each in request.callable}):
        return ReplyFormat(reasoning, phase) if reasoning else None
    if model.text.tool_format is None:
        is_off = model.config.tool_parser == "none"
        cause = "has the tool_parser none" if is_off else "writes tool calls in no known format"
        raise ApiError(
            f"Model '{model.name}' {cause}. Name or describe a format as its tool_parser in the "
            "server's config, or send tool_choice: none.",
            "tools",
            code="unsupported_parameter",
        )
    parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, NamedChoice)
    switches = parallel, streams_calls, request.constrains_calls
    return ReplyFormat(reasoning, phase, model.text.tool_format, functions, *switches)


async def convert_gbnf(model: Model, request: StructureFields, checker: GrammarChecker) -> None:
    """Turn the request's own grammar, if it has one, into the Lark that `with_grammar` needs."""
    if (outputs := request.structured_outputs) and outputs.grammar is not None:
        _check_size(model, len(outputs.grammar), "structured_outputs")
        outputs.grammar = await checker.to_lark(outputs.grammar, "structured_outputs")


def with_grammar(output: OutputOptions, model: Model, request: StructureFields) -> OutputOptions:
    """Add the request's grammar, if it has one. No engine may see it before `check_grammar`."""
    if not (field := request.constrained_by):
        return output
    charge_budget()
    tools = request if isinstance(request, ToolFields) else ToolFields()
    structure = request.structure[1] if request.structure else None
    calls = [(each.name, each.strict, each.schema_) for each in tools.callable]
    source = repr((field, structure, calls, tools.must_call, tools.input_grammars, output.reply))
    if not (written := model.grammars.get(key := sha256(source.encode()).digest())):
        written = _write_grammar(model, field, structure, tools, output.reply)
        model.grammars.put(key, written, len(source) + len(written[0].lark))
    return replace(output, grammar=written[0], schemas=written[1])


def _write_grammar(
    model: Model,
    field: str,
    structure: ResponseFormat | StructuredOutputs | None,
    tools: ToolFields,
    reply: ReplyFormat | None,
) -> tuple[Grammar, list[OutputSchema]]:
    writer, schemas, start = LarkWriter(model.vocabulary), list[OutputSchema](), None
    if structure and not tools.must_call:
        _check_size(model, count_characters(structure.source), field)
        if (schema := structure.answer_schema()) is not None:
            schemas.append(_rewritten(None, schema, field))
            start = writer.schema(schemas[-1].enforced)
        elif isinstance(structure, StructuredOutputs):
            start = structure.write(writer)
    if reply:
        functions = dict.fromkeys((each.name for each in tools.callable), ANY_OBJECT)
        is_json = not reply.tools or reply.tools.syntax == "json"
        for each in tools.callable:
            if (each.strict or tools.must_call) and each.name not in tools.input_grammars:
                schemas.append(_rewritten(each.name, each.schema_, "tools", is_json))
                functions[each.name] = schemas[-1].enforced
        _check_size(model, sum(map(len, tools.input_grammars.values())), field)
        or_text = not (tools.must_call or start)
        start = chat_reply(writer, reply, functions, start, or_text, tools.input_grammars)
    assert start
    grammar = writer.finish(start, field)
    _check_size(model, len(grammar.lark), field)
    return grammar, schemas


async def check_grammar(plan: Plan, checker: GrammarChecker) -> Plan:
    """Raise `ApiError` for a bad grammar. Return the plan, able to check what that lets through."""
    if not (grammar := plan.output.grammar):
        return plan
    await checker.check(grammar, plan.output.schemas)
    return replace(plan, checker=checker) if any(x.original for x in plan.output.schemas) else plan


def _rewritten(tool: str | None, schema: Schema, field: str, is_json: bool = True) -> OutputSchema:
    try:
        rewriter = SchemaRewriter(schema, is_json)
    except UnreadableSchema as error:
        message = f"{OutputSchema(tool, schema, None).subject} cannot be enforced: {error}."
        raise ApiError(message, field, code="invalid_grammar") from None
    return OutputSchema(tool, rewriter.result, rewriter.to_check())


def _check_size(model: Model, size: int, field: str) -> None:
    if size > (limit := model.limits.max_grammar_chars):
        what = f"{field} makes a grammar of {size} characters or more"
        raise over_limit(what, "max_grammar_chars", limit, field)
