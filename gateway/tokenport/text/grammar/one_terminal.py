"""Rewrites a Lark grammar that has no recursion as one terminal, which matches the same texts.

llguidance's lexer never steps back. In a quoted string every escape begins with a backslash, so a
terminal that can go on with one escape cannot be followed by one that begins with another.
"""

import re
from graphlib import CycleError, TopologicalSorter

_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*+"i?|/(?:\\.|[^/\\\n])++/[imslux]*|%import[^\n]*|(?P<directive>%\w+)'
    r"|(?P<alias>->[ \t]*\w+)"
    r"|^[ \t]*+[?!]?(?P<defined>[\w-]++)(?:\.\d+)?[ \t]*+(?P<after>[:\[{])"
    r"|(?P<used>[A-Za-z_][\w-]*+)",
    re.MULTILINE,
)


def as_one_terminal(lark: str) -> str:
    """Return the rewritten grammar, or the same one if it needs a parser. It has no comments."""
    uses: dict[str, set[str]] = {}
    current: set[str] = set()
    for token in _TOKEN.finditer(lark):
        if token["directive"] or token["after"] in ("[", "{"):
            return lark
        if token["defined"]:
            current = uses.setdefault(token["defined"], set())
        elif token["used"]:
            current.add(token["used"])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return lark

    def terminal(name: str) -> str:
        return f"RULE_{name.upper()}" if name in uses and name.islower() else name

    def rewritten(token: re.Match[str]) -> str:
        if token["defined"]:
            return f"{terminal(token['defined'])}:"
        return "" if token["alias"] else terminal(token[0])

    return f"start: {terminal('start')}\n{_TOKEN.sub(rewritten, lark)}" if "start" in uses else lark
