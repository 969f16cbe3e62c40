"""The child process behind `GrammarChecker`, which compiles callers' grammars.

llguidance overflows its stack on a long chain of references, which would end the process that
compiles it. This one has a smaller stack than any engine, so what passes here is safe there.

The work is done by a fork, which dies if it overflows or runs out of CPU time. Forking another
takes milliseconds, while starting Python again would make the next grammar wait.
"""

import json
import mmap
import os
import re
import resource
import signal
import threading
from contextlib import suppress
from typing import Literal

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Struct

from tokenport.errors import shorten
from tokenport.text.grammar import output_schemas
from tokenport_adapters._common.child_process import Channel

_STACK_BYTES = 2**20
_MEMORY_BYTES = 2**31


Action = Literal["check", "convert", "locate", "validate"]
"""To compile a Lark grammar; to convert one from GBNF; to find the fault in a JSON schema; or to
hold an output against a schema, which without an output checks the schema alone."""
# The advice that llguidance gives is about options that no request can set.
_ADVICE = re.compile(r"\.? *(Enable|Use|Set) '?(coerce_one_of|lenient).*")


class GrammarTask(Struct, frozen=True):
    action: Action
    text: str
    cpu_seconds: float


class GrammarVerdict(Struct, frozen=True):
    outcome: Literal["valid", "invalid", "too_slow", "crashed"]
    text: str = ""
    """The converted grammar, or why a grammar is invalid."""


def _compile(task: GrammarTask) -> GrammarVerdict:
    if task.action == "check":
        error = LLMatcher.validate_grammar(task.text)
        return GrammarVerdict("invalid" if error else "valid", shorten(_cause(error), 300))
    if task.action == "locate":
        if (place := output_schemas.place_of_fault(schema := json.loads(task.text))) is None:
            return GrammarVerdict("valid")
        cause = shorten(_cause(output_schemas.compile_error(schema)), 300)
        return GrammarVerdict("invalid", f"{f' at {shorten(place, 200)}' * bool(place)}: {cause}")
    if task.action == "validate":
        schema, text = json.loads(task.text)
        is_alone = text is None
        error = (
            output_schemas.schema_mistake(schema)
            if is_alone
            else output_schemas.violation(schema, text)
        )
        return GrammarVerdict("invalid" if error else "valid", error)
    try:
        return GrammarVerdict("valid", any_to_lark(task.text).replace("%llguidance {}\n", "", 1))
    except Exception as error:
        return GrammarVerdict("invalid", shorten(str(error), 300))


def _cause(compile_error: str) -> str:
    """Return llguidance's message without its position and excerpt.

    Those refer to the generated Lark, not to the caller's text.
    """
    first, *lines = compile_error.split("\n")
    reasons = [line.removeprefix("error:") for line in lines if line.startswith("error:")]
    return _ADVICE.sub("", first.split("): ", 1)[-1]) + "".join(reasons[:1])


def _serve(channel: Channel, is_busy: mmap.mmap) -> None:
    try:
        while True:
            task = channel.receive(GrammarTask)
            is_busy[0] = True
            # CPU time, so that a busy machine does not make a grammar seem slow.
            signal.setitimer(signal.ITIMER_PROF, task.cpu_seconds)
            verdict = _compile(task)
            signal.setitimer(signal.ITIMER_PROF, 0)
            is_busy[0] = False
            channel.send(verdict)
    finally:
        os._exit(0)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    channel, is_busy = Channel.to_parent(), mmap.mmap(-1, 1)
    channel.send(None)
    while True:
        if not (fork := os.fork()):
            (thread := threading.Thread(target=_serve, args=(channel, is_busy))).start()
            thread.join()
        code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        # An idle fork ends with the gateway. One that someone killed says nothing of its grammar.
        if not is_busy[0] or code == -signal.SIGKILL:
            return
        is_busy[0] = False
        channel.send(GrammarVerdict("too_slow" if code == -signal.SIGPROF else "crashed"))


if __name__ == "__main__":
    with suppress(ConnectionError):
        main()
