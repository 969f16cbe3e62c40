"""Small wrappers over llama.cpp's C interface, for the runner and for the vocabulary."""

import ctypes
import logging
import os
import re
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp

from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp.kv_overrides import KvOverrides, override_array

log = logging.getLogger(__name__)

_errors: deque[str] = deque(maxlen=4)
_buffers: deque[tuple[str, str, float]] = deque(maxlen=256)
_BUFFER = re.compile(rb"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_OVERRIDE_USED = re.compile(rb"Using metadata override \(.*?\) '(.*)' =")
_OVERRIDE_MISTYPED = re.compile(rb"Bad metadata override type for key '(.*)', (.*)")
_override_problems: dict[str, str] = {}
"""Why each override of the latest model is without effect, until llama.cpp logs that it uses it."""
_overrides_by_model: dict[int, KvOverrides] = {}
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
    elif found := _OVERRIDE_USED.search(text):
        _override_problems.pop(found[1].decode(), None)
    elif found := _OVERRIDE_MISTYPED.search(text):
        _override_problems[found[1].decode()] = found[2].decode()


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


@cache
def use_numa(strategy: int) -> None:
    """Choose how threads are placed on NUMA nodes. ggml takes that only once in a process."""
    llama_cpp.llama_backend_init()
    llama_cpp.llama_numa_init(strategy)


def open_model(path: Path, params: Any, overrides: KvOverrides | None = None) -> Any:
    """Load a model. An override that llama.cpp would silently pass over raises `LoadError`."""
    prepare_to_read(path)
    llama_cpp.llama_backend_init()
    _override_problems.clear()
    if overrides:
        _override_problems.update(dict.fromkeys(overrides, "reads no such key for this model"))
        params.kv_overrides = override_array(overrides)
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise unreadable(path)
    if _override_problems:
        key, problem = min(_override_problems.items())
        llama_cpp.llama_model_free(model)
        raise LoadError(f"kv_overrides cannot set '{key}': llama.cpp {problem}")
    _overrides_by_model[model] = overrides or {}
    return model


def open_context(model: Any, params: Any) -> Any:
    _buffers.clear()
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise LoadError(f"llama.cpp could not create a context: {recent_errors()}")
    return context


def metadata(model: Any, key: str) -> str | None:
    """Return the value in force as text. llama.cpp's own function knows only the file's."""
    if (value := _overrides_by_model.get(model, {}).get(key)) is not None:
        return str(value).lower() if isinstance(value, bool) else str(value)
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
