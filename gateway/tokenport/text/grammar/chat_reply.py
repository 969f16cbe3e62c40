"""The grammar of a chat reply: unconstrained reasoning, then an answer or tool calls."""

from collections.abc import Mapping

from tokenport.formats.descriptions import ReasoningFormat
from tokenport.text.grammar.call_rules import CallRules
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.spellings import GAP, SpellingWriter
from tokenport.text.json_schema import Schema
from tokenport.text.parsers.reply_parser import ReplyFormat

_NO_REASONING = ReasoningFormat((), (), ())


def chat_reply(
    writer: LarkWriter,
    reply: ReplyFormat,
    functions: Mapping[str, Schema],
    answer: str | None = None,
    or_text: bool = False,
    input_grammars: Mapping[str, str] = {},
) -> str:
    """Return an expression for calls of the functions, or else for the `answer` expression.

    With `or_text`, any text may come before the calls, or stand alone. A function that has one of
    the `input_grammars` takes just a string, `input`, that follows it.
    """
    spellings, form = SpellingWriter(writer, reply.spellings), reply.reasoning or _NO_REASONING
    calls = None
    if reply.tools and functions:
        calls = CallRules(spellings, reply.tools, functions, reply.parallel, input_grammars)
    bodies = _in_messages if form.message_start else _in_one_part
    body = writer.rule(" | ".join(bodies(spellings, reply, form, calls, answer, or_text)))
    if not reply.reasoning or reply.phase == "answering":
        return body
    start = spellings.spell(form.message_start)
    closed = " | ".join(spellings.through(each, *form.closings) for each in form.closings)
    thought = f"({closed}) {start or GAP}"
    if reply.phase == "thinking":
        return f"{thought} {body}"
    thought = f"{spellings.any_of(form.openings)} {thought}"
    if start:
        return f"({start})? ({thought})? {body}"
    # A model that skips its reasoning may write the closing marker alone.
    return f"({GAP} ({thought} | {spellings.any_of(form.closings)} {GAP}))? {body}"


def _in_one_part(
    spellings: SpellingWriter,
    reply: ReplyFormat,
    form: ReasoningFormat,
    calls: CallRules | None,
    answer: str | None,
    or_text: bool,
) -> list[str]:
    """Return the bodies of a reply whose answer has no markers, or ones that it may leave out."""
    before = f"({spellings.any_of(form.answer_openings)} {GAP})?" if form.answer_openings else ""
    after = " ".join(f"({GAP} {spellings.spell(each)})?" for each in form.answer_closings)
    bodies = [f"{before} ({answer}) {after}"] if answer else []
    if calls and or_text:
        closed = f"({calls.text} {spellings.any_of(form.answer_closings)})?" if after else ""
        bodies.append(f"{before} {closed} ({calls.text} | {calls.after_text()}) {after}")
    elif calls:
        bodies.append(f"{before} {after} {GAP} {calls.alone} {after}")
    return bodies


def _in_messages(
    spellings: SpellingWriter,
    reply: ReplyFormat,
    form: ReasoningFormat,
    calls: CallRules | None,
    answer: str | None,
    or_text: bool,
) -> list[str]:
    """Return the bodies of a reply that is a series of messages, each with a header."""
    header = "" if reply.phase == "answering" else spellings.any_of(form.answer_openings)
    closing, start = form.answer_closings[0], spellings.spell(form.message_start)
    end = f"({spellings.spell(closing)})?"
    bodies = [f"{header} ({answer}) {end}"] if answer else []
    if calls and or_text:
        avoided = closing, *calls.longest_words
        bodies.append(f"{header} {spellings.without(*avoided)}")
        bodies.append(f"{header} {spellings.through(*avoided)} ({start} {calls.alone} {end})?")
    if calls:
        empty_answer = f"({header} {spellings.spell(closing)} {start}){'?' if header else ''}"
        bodies.append(f"{empty_answer} {calls.alone} {end}")
    return bodies
