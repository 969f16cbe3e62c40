"""The check that an assistant message's `token_ids` agree with its text and tool calls."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import msgspec

from tokenport.text.budget import charge_budget
from tokenport.text.chat.template import Message
from tokenport.text.json_schema import Schema, type_of
from tokenport.text.load import ModelText
from tokenport.text.parsers.reasoning_parser import phase_after
from tokenport.text.parsers.reply_parser import ReplyFormat, ReplyParser
from tokenport.text.parsers.tool_parser import ToolCallDelta


def ids_match_message(ids: list[int], message: Message, prompt: str, model_text: ModelText) -> bool:
    """Return whether the sampled ids could have been parsed into this message.

    The request that sampled them is unknown, so any parser settings that match will do.
    """
    functions = [call["function"] for call in message.get("tool_calls", ())]
    written = [(each["name"], each["arguments"]) for each in functions]
    # A stop string leaves text out of the message, but not its tokens.
    may_be_cut = model_text.end_of_turn_ids.isdisjoint(ids[-1:])

    def fits(read: str, given: Any) -> bool:
        read, given = read.strip(), given.strip() if isinstance(given, str) else None
        return given is not None and (read.startswith(given) if may_be_cut else read == given)

    arguments: dict[str, list[Any]] = {}
    for name, given in written:
        arguments.setdefault(name, []).append(given)
    schemas = {name: _schema_of(values) for name, values in arguments.items()}
    for reply, text, cut in _candidate_parses(ids, prompt, model_text, schemas):
        charge_budget()
        thought, content, calls = ReplyParser(reply).feed(text, len(ids), last=True, cut=cut)
        # Many clients drop the reasoning from a message that they send back.
        reasoning = message.get("reasoning_content", thought)
        is_same = fits(content, message["content"]) and fits(thought, reasoning)
        if is_same and list(map(_name_and_arguments, calls)) == written:
            return True
    return False


def _candidate_parses(
    ids: list[int], prompt: str, model_text: ModelText, schemas: dict[str, Schema]
) -> Iterator[tuple[ReplyFormat, str, bool]]:
    """Yield each parser setting, detokenized text and way to end that a request could have had."""
    vocabulary, reasoning = model_text.tokenizer.vocabulary, model_text.reasoning_format
    phase = phase_after(prompt, None, reasoning) if reasoning else "answering"
    tools, both = model_text.tool_format, (False, True)
    replies = [] if schemas else [ReplyFormat(reasoning, phase)]
    if tools:
        # Whether calls are parallel, streamed and under a grammar.
        switches = product((True, False), both, both) if schemas else [(True, False, False)]
        replies += [ReplyFormat(reasoning, phase, tools, schemas, *each) for each in switches]
    has_ended = not model_text.end_of_turn_ids.isdisjoint(ids[-1:])
    endings = [(ids[:-1], False), (ids, False)] if has_ended else [(ids, True), (ids, False)]
    for (part, cut), hides, reply in product(endings, (True, False), replies):
        hidden = vocabulary.controls_outside(reply.spellings) if hides else frozenset()
        data = b"".join(vocabulary.piece(token) for token in part if token not in hidden)
        yield reply, data.decode(errors="replace"), cut


def _schema_of(values: list[Any]) -> Schema:
    """Return a schema that gives bare values the types that these were given."""
    members: dict[str, list[Any]] = {}
    for key, member in (item for each in values if isinstance(each, dict) for item in each.items()):
        members.setdefault(key, []).append(member)
    items = [item for each in values if isinstance(each, list) for item in each]
    return {
        "type": list(set(map(type_of, values))),
        "properties": {key: _schema_of(each) for key, each in members.items()},
        "items": _schema_of(items) if items else {},
    }


def _name_and_arguments(call: ToolCallDelta) -> tuple[str, Any]:
    try:
        return call.name, msgspec.json.decode(call.arguments or "{}", type=Any)
    except (msgspec.DecodeError, RecursionError):
        return call.name, call.arguments
