"""The README and the docs, and the examples in them."""

import os
import re
import shlex
import subprocess

from tests.support.parts import ROOT

PAGES = {file.stem: file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    """Each with its language, in order."""
    return [each for each in FENCE.findall(PAGES[page].read_text()) if each[0] in languages]


def commands(script):
    """Each as it is written, with its words. A line goes on after a backslash, or inside quotes."""
    written = ""
    for line in script.splitlines(keepends=True):
        written += line
        try:
            words = shlex.split(written.replace("\\\n", " "), comments=True)
        except ValueError:
            continue
        if not line.endswith("\\\n"):
            if words:
                yield written, words
            written = ""


def last_step_of(make):
    """The words of the last command that it would run, whatever make is running the tests."""
    variables = {"PATH": os.environ["PATH"]}
    plan = subprocess.check_output([*make, "-n", "-s"], cwd=ROOT, env=variables, text=True)
    return shlex.split(plan.splitlines()[-1])


def file_name(block):
    """A block that is meant to be saved says where, in its first line."""
    named = re.match(r"# (\w+\.\w+)\n", block)
    return named and named[1]
