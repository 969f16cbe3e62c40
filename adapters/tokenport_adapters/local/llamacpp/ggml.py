"""The functions of ggml that llama-cpp-python has no bindings for.

This is the only module that imports the private `llama_cpp._ggml`. The bindings' version is pinned
exactly.
"""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_cpp._ggml import libggml

_GPU_TYPES = (1, 2)


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


tensor_name = _bind("ggml_get_name", c_char_p, c_void_p)
tensor_size = _bind("ggml_nelements", c_int64, c_void_p)
tensor_data = _bind("ggml_get_data_f32", POINTER(c_float), c_void_p)

_device_count = _bind("ggml_backend_dev_count", c_size_t)
_device = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
_device_type = _bind("ggml_backend_dev_type", c_int, c_void_p)
_device_name = _bind("ggml_backend_dev_name", c_char_p, c_void_p)
_device_description = _bind("ggml_backend_dev_description", c_char_p, c_void_p)
_device_memory = _bind("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)

_gguf_open = _bind("gguf_init_from_file", c_void_p, c_char_p, _GgufParams)
_gguf_empty = _bind("gguf_init_empty", c_void_p)
_gguf_copy_keys = _bind("gguf_set_kv", None, c_void_p, c_void_p)
_gguf_remove_key = _bind("gguf_remove_key", c_int64, c_void_p, c_char_p)
_gguf_size = _bind("gguf_get_meta_size", c_size_t, c_void_p)
_gguf_write = _bind("gguf_get_meta_data", None, c_void_p, c_void_p)
_gguf_find_tensor = _bind("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_gguf_free = _bind("gguf_free", None, c_void_p)


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    """ggml's name for the device, such as CUDA0."""
    description: str
    handle: int

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        _device_memory(self.handle, free, total)
        return free.value


def gpus() -> list[Gpu]:
    return [
        Gpu(_device_name(each).decode(), _device_description(each).decode(), each)
        for each in map(_device, range(_device_count()))
        if _device_type(each) in _GPU_TYPES
    ]


def has_any_tensor(path: Path, names: tuple[bytes, ...]) -> bool:
    if not (file := _gguf_open(os.fsencode(path), _GgufParams(True, None))):
        return False
    found = any(_gguf_find_tensor(file, name) >= 0 for name in names)
    _gguf_free(file)
    return found


def without_tensors(path: Path) -> bytes | None:
    """Return a GGUF file of only this one's metadata and vocabulary, or None if it is invalid."""
    if not (whole := _gguf_open(os.fsencode(path), _GgufParams(True, None))):
        return None
    bare = _gguf_empty()
    _gguf_copy_keys(bare, whole)
    _gguf_remove_key(bare, b"split.count")
    _gguf_write(bare, buffer := ctypes.create_string_buffer(_gguf_size(bare)))
    _gguf_free(bare)
    _gguf_free(whole)
    return buffer.raw
