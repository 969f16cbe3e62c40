"""A GGUF file's own tokenizer, in a child process.

llama.cpp's tokenizer overflows the stack on some texts, such as a long run of punctuation. In the
gateway's process, one such request would end every other.
"""

import subprocess
from pathlib import Path
from threading import Lock
from typing import Any

from msgspec import Struct

from tokenport_adapters.child import Channel, describe_exit, spawn
from tokenport_adapters.errors import JobRefused, LoadError
from tokenport_adapters.registry import require_extra


class GgufVocabulary(Struct):
    pieces: list[bytes]
    control_ids: list[int]
    named_ids: dict[str, int]
    """`bos`, `eos` and the like, where the file has them."""
    adds_bos: bool
    adds_eos: bool
    metadata: dict[str, str]


class Encode(Struct):
    text: str
    parse_control: bool


class GgufTokenizerProcess:
    def __init__(self, path: Path) -> None:
        require_extra("llamacpp", "llama_cpp")
        self._path = path
        self._lock = Lock()
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self.vocabulary = self._start()

    def encode(self, text: str, parse_control: bool) -> list[int]:
        with self._lock:
            if self._child is None or self._child[0].poll() is not None:
                self._start()
            try:
                ids: list[int] = self._ask(Encode(text, parse_control), list[int])
            except ConnectionError:
                raise JobRefused(
                    "llama.cpp's tokenizer crashed on this text; "
                    "a very long run of one kind of character is the usual cause"
                ) from None
        return ids

    def close(self) -> None:
        if self._child:
            process, channel = self._child
            process.kill()
            process.wait()
            channel.close()

    def _start(self) -> GgufVocabulary:
        self.close()
        process, connection = spawn(f"{__package__}.vocabulary_worker")
        self._child = process, Channel(connection)
        try:
            reply: GgufVocabulary | str = self._ask(str(self._path), GgufVocabulary | str)
        except ConnectionError:
            reply = f"llama.cpp {describe_exit(process)} while it read '{self._path}'"
        if isinstance(reply, str):
            self.close()
            raise LoadError(reply)
        return reply

    def _ask(self, message: object, kind: Any) -> Any:
        assert self._child
        channel = self._child[1]
        try:
            channel.send(message)
            return channel.receive(kind)
        except ConnectionError:
            self.close()
            raise
