"""Grammar expressions for a string that is not escaped, and so ends at a marker."""

import re

from tokenport.text.grammar.marker_regex import class_without, escape, none_of
from tokenport.text.grammar.spellings import SpellingWriter
from tokenport.text.json_schema import Schema, UnreadableSchema

_ATOM = re.compile(r"\[(?:\\.|[^\]\\])+\]|\\.|\.")


def bare_string(
    spellings: SpellingWriter, schema: Schema, marker: str, pad: str = "", not_first: str = ""
) -> str:
    """Return an expression for a string of the schema, its `pad` and the marker that ends it.

    A string that is otherwise free does not begin with one of the characters `not_first`.
    """
    writer, (lead, token) = spellings.writer, spellings.split_at_control(marker)
    end = pad + lead
    if "enum" in schema:
        if any(marker in each for each in schema["enum"]):
            raise UnreadableSchema(f"a value of an enum holds the marker {marker}")
        return f"({' | '.join(writer.text(each + end) for each in schema['enum'])}) {token}"
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    shapes = [writer.regex(each) for each in _shapes(schema, marker[0])]
    if most is not None or (shapes and least):
        shapes.append(f"/{_of_length(marker, least, most)}/")
    if not shapes:
        start = none_of(not_first + marker[0]) if not_first else ""
        start += f"{_step(marker)}{{{least + len(pad)}}}" if least else ""
        text = spellings.through(marker, start=start)
        is_empty_left_out = not_first and not least
        return (
            f"({text} | {writer.text(end) if end else ''} {token})" if is_empty_left_out else text
        )
    if len(shapes) > 1:
        writer.note_schema(schema)
    text = writer.terminal(" & ".join(shapes))
    return f"{writer.terminal(f'{text} {writer.text(end)}') if end else text} {token}"


def _shapes(schema: Schema, stop: str) -> list[str]:
    """Return the regexes of a string's patterns, kept from running past `stop`."""
    shapes, free = [], f"{none_of(stop)}*"
    for pattern in filter(None, schema.get("allPatterns", [schema.get("pattern")])):
        body = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
        body = _ATOM.sub(lambda atom: class_without(atom[0], stop), body)
        before, after = "" if pattern[0] == "^" else free, "" if pattern[-1] == "$" else free
        shapes.append(f"{before}({body}){after}")
    return shapes


def _step(marker: str) -> str:
    """Return a regex for up to three characters, after which no part of the marker is open."""
    sizes = range(min(3, len(marker)))
    return f"({'|'.join(escape(marker[:n]) + none_of(marker[0] + marker[n]) for n in sizes)})"


def _of_length(marker: str, least: int, most: int | None) -> str:
    if most is None:
        return f"{_step(marker)}{{{least},}}"
    if most < least:
        raise UnreadableSchema("its minLength is more than its maxLength")
    plain = f"{none_of(marker[0])}{{{least},{most}}}"
    return f"({plain}|{_step(marker)}{{{least},{most // 3}}})" if most // 3 > least else plain
