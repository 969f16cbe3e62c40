"""Small wrappers over llama.cpp's C interface, for the runner and for the vocabulary."""

import ctypes
import logging
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import llama_cpp

from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)

_errors: deque[str] = deque(maxlen=4)
_buffers: deque[tuple[str, str, float]] = deque(maxlen=256)
_BUFFER = re.compile(rb"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
# This is ggml's own numbering. The bindings' comment on it is out of date.
_LOG_LEVEL_ERROR = 4


def _on_log(level: int, text: bytes, _: Any) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())
        # llama.cpp aborts the process right after such a line, so nobody could ask for it.
        if text.startswith((b"CUDA error", b"ROCm error")):
            log.error("%s", _errors[-1])
    elif found := _BUFFER.search(text):
        _buffers.append((found[1].decode(), found[2].decode(), float(found[3]) * 2**20))


_log_callback = llama_cpp.llama_log_callback(_on_log)


def recent_errors() -> str:
    """Return the errors that llama.cpp last logged. Its functions return only a null or a code."""
    return "; ".join(_errors) or "it gave no reason"


def recent_buffers() -> list[tuple[str, str, float]]:
    """Return the name, purpose and bytes of each buffer of the latest model or context."""
    return list(_buffers)


def prepare_to_read(path: Path) -> None:
    if not path.is_file():
        raise LoadError(f"'{path}' does not exist")
    _errors.clear()
    _buffers.clear()
    llama_cpp.llama_log_set(_log_callback, None)


def unreadable(path: Path | str) -> LoadError:
    return LoadError(f"llama.cpp could not load '{path}': {recent_errors()}")


def open_model(path: Path, params: Any) -> Any:
    prepare_to_read(path)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise unreadable(path)
    return model


def open_context(model: Any, params: Any) -> Any:
    _buffers.clear()
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise LoadError(f"llama.cpp could not create a context: {recent_errors()}")
    return context


def metadata(model: Any, key: str) -> str | None:
    length = llama_cpp.llama_model_meta_val_str(model, key.encode(), None, 0)
    if length < 0:
        return None
    buffer = ctypes.create_string_buffer(length + 1)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def architecture(model: Any) -> str | None:
    return metadata(model, "general.architecture")


def is_recurrent(model: Any) -> bool:
    """Return whether any of the model's layers has a recurrent state."""
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def piece(vocab: Any, token: int) -> bytes:
    """Return the token's bytes, or for a control token its name."""
    length = -llama_cpp.llama_token_to_piece(vocab, token, None, 0, 0, True)
    buffer = ctypes.create_string_buffer(length)
    llama_cpp.llama_token_to_piece(vocab, token, buffer, length, 0, True)
    return buffer.raw
