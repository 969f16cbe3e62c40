"""LoRA adapters in llama.cpp, where one applies to a whole context."""

import ctypes
import os
from typing import Any

import llama_cpp

from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp import native


class LlamaCppLoras:
    def __init__(self, model: Any, context: Any, scale: float = 1.0) -> None:
        self._model, self._context, self._scale = model, context, scale
        self._adapters: dict[str, Any] = {}

    def add(self, key: str, path: str) -> None:
        adapter = llama_cpp.llama_adapter_lora_init(self._model, os.fsencode(path))
        if not adapter:
            raise LoadError(f"llama.cpp could not load '{path}': {native.recent_errors()}")
        if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(adapter):
            llama_cpp.llama_adapter_lora_free(adapter)
            raise LoadError(f"'{path}' is an activated LoRA, and those are not served")
        self._adapters[key] = adapter

    def remove(self, key: str) -> None:
        llama_cpp.llama_adapter_lora_free(self._adapters.pop(key))

    def use(self, key: str) -> None:
        chosen = [self._adapters[key]] if key else []
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
        scales = (ctypes.c_float * 1)(self._scale)
        if status := llama_cpp.llama_set_adapters_lora(
            self._context, adapters, len(chosen), scales
        ):
            raise RuntimeError(f"llama_set_adapters_lora returned {status}")
