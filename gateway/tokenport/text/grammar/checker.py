"""Validation of a caller's grammar in child processes, before any engine sees it.

Each grammar first gets a moment in one process. The few that need longer queue for another, so
they hold up neither ordinary grammars nor the threads that other requests use.
"""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

from tokenport.errors import ApiError
from tokenport.text.grammar import compiler
from tokenport.text.grammar.compiler import Action, GrammarTask, GrammarVerdict
from tokenport.text.grammar.output_schemas import OutputSchema
from tokenport.text.lru_cache import LruCache
from tokenport_adapters._common.child_process import HelperProcess
from tokenport_adapters.protocol import Grammar

_QUICK_SECONDS, _SLOW_SECONDS = 0.2, 5.0
_MOST_SLOW_GRAMMARS = 8
_HUNG_SECONDS = 300
_CACHED_VERDICTS, _CACHED_CHARS = 4096, 2**23


class _CompilerWorker:
    """A child process with a thread of its own, which gives each grammar so much CPU time."""

    def __init__(self, cpu_seconds: float) -> None:
        self.cpu_seconds, self.pending = cpu_seconds, 0
        self._helper = HelperProcess(compiler.__name__, _HUNG_SECONDS)
        self._thread = ThreadPoolExecutor(1, "grammar")

    async def run(self, action: Action, text: str) -> GrammarVerdict:
        task, loop = GrammarTask(action, text, self.cpu_seconds), asyncio.get_running_loop()
        self.pending += 1
        try:
            return await loop.run_in_executor(self._thread, self._ask, task)
        finally:
            self.pending -= 1

    def _ask(self, task: GrammarTask) -> GrammarVerdict:
        verdict: GrammarVerdict = self._helper.ask(task, GrammarVerdict)
        return verdict

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._helper.close()


class GrammarChecker:
    """Compiles grammars in child processes, and remembers each verdict, timeouts included."""

    def __init__(self, seconds: float = _SLOW_SECONDS) -> None:
        """`seconds` is the most CPU time that a grammar may take."""
        self._quick, self._slow = _CompilerWorker(_QUICK_SECONDS), _CompilerWorker(seconds)
        self._running: dict[bytes, asyncio.Task[GrammarVerdict | None]] = {}
        self._verdicts = LruCache[GrammarVerdict](_CACHED_CHARS)

    async def check(self, grammar: Grammar, schemas: Sequence[OutputSchema] = ()) -> None:
        """Raise `ApiError` if the grammar does not compile, or a schema could check no output."""
        verdict = await self._verdict("check", grammar.lark)
        for each in schemas:
            if verdict and verdict.outcome == "invalid":
                if fault := await self._fault("locate", each.enforced):
                    raise _unenforceable(each, fault, grammar.field)
            elif each.original and (fault := await self._fault("validate", [each.original, None])):
                raise _unenforceable(each, f": {fault}", grammar.field)
        _text_of(verdict, "check", grammar.field, self._slow.cpu_seconds)

    async def violation(self, schema: OutputSchema, text: str) -> str:
        """Return a sentence on how an output breaks its schema, or an empty string."""
        task = json.dumps([schema.original, text])
        verdict = await self._quick.run("validate", task)
        if verdict.outcome == "too_slow" and self._slow.pending < _MOST_SLOW_GRAMMARS:
            verdict = await self._slow.run("validate", task)
        if verdict.outcome == "valid":
            return ""
        return f"{schema.subject} is not met: {verdict.text or 'checking it took too long'}."

    async def _fault(self, action: Action, subject: object) -> str:
        verdict = await self._verdict(action, json.dumps(subject))
        return verdict.text if verdict else ""

    async def to_lark(self, text: str, field: str) -> str:
        """Return a Lark or GBNF grammar as Lark. Raise `ApiError` for bad GBNF."""
        verdict = await self._verdict("convert", text)
        return _text_of(verdict, "convert", field, self._slow.cpu_seconds)

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._quick.close()
        self._slow.close()

    async def _verdict(self, action: Action, text: str) -> GrammarVerdict | None:
        """Return the verdict on a grammar, or None if it is slow and too many such are waiting."""
        key = sha256(f"{action} {text}".encode()).digest()
        if verdict := self._verdicts.get(key):
            return verdict
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._compile(key, action, text))
        # It runs to its end though a client leaves, since that client's retry needs the verdict.
        return await asyncio.shield(self._running[key])

    async def _compile(self, key: bytes, action: Action, text: str) -> GrammarVerdict | None:
        try:
            verdict = await self._quick.run(action, text)
            if verdict.outcome == "too_slow":
                if self._slow.pending >= _MOST_SLOW_GRAMMARS:
                    return None
                verdict = await self._slow.run(action, text)
        finally:
            del self._running[key]
        self._verdicts.put(key, verdict, max(len(verdict.text), _CACHED_CHARS // _CACHED_VERDICTS))
        return verdict


def _text_of(verdict: GrammarVerdict | None, action: Action, field: str, seconds: float) -> str:
    if verdict is None:
        message = f"{field} is slow to compile, and {_MOST_SLOW_GRAMMARS} such grammars wait."
        raise ApiError(message, field, code="queue_full", status=429, retry_after=5)
    if verdict.outcome == "valid":
        return verdict.text
    cause = verdict.text.rstrip(".")
    if verdict.outcome != "invalid":
        cause = f"it is too large or too deep to compile in {seconds:g} seconds"
    message = f"{field} cannot be {'enforced' if action == 'check' else 'read'}: {cause}."
    raise ApiError(message, field, code="invalid_grammar")


def _unenforceable(schema: OutputSchema, fault: str, field: str) -> ApiError:
    message = f"{schema.subject} cannot be enforced{fault.rstrip('.')}."
    return ApiError(message, field if schema.tool is None else "tools", code="invalid_grammar")
