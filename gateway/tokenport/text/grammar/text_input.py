"""The arguments of a tool that takes one text, `input`, in a grammar of the caller's.

Where a format writes that text as a quoted string, the grammar's terminals are rewritten to match
its escaped form.
"""

import json
import re
from contextlib import suppress

from tokenport.formats.descriptions import ToolFormat
from tokenport.text.budget import charge_budget
from tokenport.text.grammar.marker_regex import class_without, escape
from tokenport.text.grammar.one_terminal import as_one_terminal
from tokenport.text.grammar.spellings import GAP, SpellingWriter
from tokenport.text.json_schema import UnreadableSchema
from tokenport.text.parsers.call_syntax import ArgumentSpelling

INPUT = "input"

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_PART = re.compile(
    rf"(?P<comment>(?://|#)[^\n]*)|(?P<first>{_STRING})\s*\.\.\s*(?P<last>{_STRING})"
    rf"|(?P<string>{_STRING})|/(?P<regex>(?:\\.|[^/\\\n])++)/(?P<flags>[imslux]*)"
    r"|%import[ \t]+common(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\s*\((?P<names>[\w ,]*)\))"
    r"|(?P<other>%json|%regex|<[\[|])"
)
_ATOM = re.compile(
    r"(?P<syntax>\(\?P?<\w+>|\(\?[a-z-]*[:)]|\{[\d,]+\}|[()|*+?^$])"
    r"|\[\^?\]?(?:\\.|[^\]\\])*+\]|\\u\w{4}|\\x\w{2}|\\[pPxu]\{[^}]*\}|\\.|."
)
_ESCAPED = '"\\\n\r\t'
_NOT_PLAIN = '"\\' + "".join(map(chr, range(32)))
# Those of Lark's common terminals that can match a character that needs an escape.
_COMMON = {
    **{"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "WS": r"[ \t\r\n]+"},
    **{"WS_INLINE": r"[ \t]+", "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"', "SH_COMMENT": r"#[^\n]*"},
    **{"CPP_COMMENT": r"\/\/[^\n]*", "SQL_COMMENT": r"--[^\n]*"},
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def text_input(spellings: SpellingWriter, form: ToolFormat, lark: str) -> str:
    """Return an expression for the arguments, or raise `UnreadableSchema`."""
    writer = spellings.writer
    if form.syntax in ("json", "python"):
        text = writer.grammar(as_one_terminal(_PART.sub(_escaped_part, lark)))
        quote = writer.text('"')
        if form.syntax == "python":
            return f'"({INPUT}=" {quote} {text} {quote} ")"'
        return f'"{{" {writer.text(json.dumps(INPUT))} ":" " "? {quote} {text} {quote} "}}"'
    text = writer.grammar(lark)
    if form.quote:
        quote = spellings.spell(form.quote)
        return f'"{{{INPUT}:" {quote} {text} {quote} "}}"'
    spelling = ArgumentSpelling.of(form.arguments[0])
    slots = {"key": INPUT, "type": "string", "is_string": "true"}
    head, tail = (spellings.spell(x, slots) for x in (spelling.head, spelling.tail.rstrip()))
    before, after = (x and writer.text(x) for x in (spelling.pad_before, spelling.pad_after))
    return f"{head} {before} {text} {after} {tail} {GAP if form.arguments[0][-1].isspace() else ''}"


def _escaped_part(part: re.Match[str]) -> str:
    charge_budget()
    if part["other"]:
        raise UnreadableSchema(f"{part['other']} cannot stand in a quoted string")
    if part["string"]:
        return json.dumps(json.dumps(_text(part["string"]), ensure_ascii=False)[1:-1])
    if part["first"]:
        return _escaped_regex(f"[{escape(_text(part['first']))}-{escape(_text(part['last']))}]")
    if part["regex"]:
        return _escaped_regex(part["regex"], part["flags"])
    if part["comment"]:
        return ""
    names = [part["name"]] if part["name"] else part["names"].replace(",", " ").split()
    return "\n".join(_imported(name, part["alias"] or name) for name in names)


def _imported(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{alias}: {_escaped_regex(_COMMON[name])}"
    return f"%import common.{name}" + (f" -> {alias}" if alias != name else "")


def _text(string: str) -> str:
    try:
        return str(json.loads(re.sub(r"\\x(\w\w)|(\\.)", _as_unicode, string), strict=False))
    except ValueError:
        raise UnreadableSchema(f"its string {string[:80]} has an unknown escape") from None


def _as_unicode(found: re.Match[str]) -> str:
    return found[2] or rf"\u00{found[1]}"


def _escaped_regex(regex: str, flags: str = "") -> str:
    dot = r"[\s\S]" if "s" in flags or "(?s" in regex else "."

    def escaped(atom: re.Match[str]) -> str:
        return atom["syntax"] or _escaped_atom(dot if atom[0] == "." else atom[0])

    return f"/{_ATOM.sub(escaped, regex)}/{flags}"


def _escaped_atom(atom: str) -> str:
    """Return a regex for the JSON spellings of the characters that an atom matches."""
    with suppress(re.error):
        matches = re.compile(atom).fullmatch
        spelled = [escape(json.dumps(each)[1:-1]) for each in _ESCAPED if matches(each)]
        plain = class_without(atom, _NOT_PLAIN)
        if plain == atom and any(map(matches, _NOT_PLAIN)):
            return f"({'|'.join(spelled)})" if spelled else _refuse(atom)
        return f"({'|'.join([plain, *spelled])})" if spelled else plain
    return atom if re.fullmatch(r"\\p\{[LNM]\w*\}", atom) else _refuse(atom)


def _refuse(atom: str) -> str:
    raise UnreadableSchema(f"{atom[:80]} in a regex cannot be matched inside a quoted string")
