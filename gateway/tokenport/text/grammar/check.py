"""Compiles a caller's grammar in a child process, before any engine sees it.

llguidance overflows its stack on a long chain of references, which would end the process that
compiles it. The child has a smaller stack than any engine, so what passes here is safe there.
"""

import os
import resource
import subprocess
import threading
from functools import lru_cache

from llguidance import LLMatcher

from tokenport.errors import ApiError, shorten
from tokenport_adapters.child import Channel, spawn
from tokenport_adapters.protocol import Grammar

_SECONDS = 5
_START_SECONDS = 60
_STACK_BYTES = 2**20
_MEMORY_BYTES = 2**31


class GrammarChecker:
    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._lock = threading.Lock()
        self._fault = lru_cache(maxsize=64)(self._ask)

    def check(self, grammar: Grammar) -> None:
        """Blocks, and so belongs off the event loop."""
        try:
            fault = self._fault(grammar.lark)
        except OSError:
            fault = f"it is too large or too deep to compile in {_SECONDS} seconds"
        if fault:
            message = f"{grammar.field} cannot be enforced: {fault.rstrip('.')}."
            raise ApiError(message, grammar.field, code="invalid_grammar")

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child[0].kill()
            child[0].wait()
            child[1].close()

    def _ask(self, lark: str) -> str:
        with self._lock:
            try:
                channel = self._channel()
                channel.send(lark)
                return str(channel.receive(str))
            except OSError:
                self.close()
                raise

    def _channel(self) -> Channel:
        if not self._child or self._child[0].poll() is not None:
            self.close()
            process, connection = spawn(__name__)
            self._child = process, Channel(connection)
            connection.settimeout(_START_SECONDS)
            self._child[1].receive(str)
            connection.settimeout(_SECONDS)
        return self._child[1]


def _answer(channel: Channel) -> None:
    try:
        channel.send("ready")
        while True:
            fault = LLMatcher.validate_grammar(channel.receive(str))
            # Less the position and the excerpt, which are of our Lark and not the caller's text.
            cause = fault.partition("\n")[0].split("): ", 1)[-1]
            channel.send(shorten(cause, 300))
    finally:
        os._exit(0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer, args=(Channel.to_parent(),)).start()
