"""Prefix reuse for llama.cpp's recurrent and hybrid models, whose state cannot be cut back."""

import ctypes
from dataclasses import replace

import llama_cpp

from tokenport_adapters.local.llamacpp import native
from tokenport_adapters.local.llamacpp.runner import LlamaCppRunner
from tokenport_adapters.local.runner import TokenChunk

_STATE_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
# These have a plain KV cache beside their state. Others pool or compress the keys of several
# tokens, so a copy that is cut back could write into what it shares with its source.
_PLAIN_HYBRIDS = (
    *("falcon-h1", "granitehybrid", "jamba", "kimi-linear", "lfm2", "lfm2moe", "nemotron_h"),
    *("nemotron_h_moe", "plamo2", "qwen3next", "qwen35", "qwen35moe"),
)


class LlamaCppRecurrentRunner(LlamaCppRunner):
    """A `RecurrentRunner` whose snapshots are in the host's memory."""

    def allow_snapshots(self, count: int) -> None:
        """Set the capacity for snapshots, which is 0 if this model's slots cannot be forked."""
        self.capacity = replace(self.capacity, can_truncate=False)
        if self._can_fork():
            self.forward([TokenChunk(0, 0, [0], 1)])
            size = len(self.snapshot(0))
            self.truncate(0, 0)
            self.capacity = replace(self.capacity, snapshots=count, snapshot_bytes=size)

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        if not self._can_fork():
            return 0
        # llama.cpp copies a state whole, whatever range it is given.
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        return self.truncate(target, length)

    def truncate(self, slot: int, length: int) -> int:
        if length and llama_cpp.llama_memory_seq_pos_max(self._memory, slot) == length - 1:
            return length
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        return 0

    def snapshot(self, slot: int) -> "ctypes.Array[ctypes.c_uint8]":
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, slot, _STATE_ONLY)
        state: ctypes.Array[ctypes.c_uint8] = (ctypes.c_uint8 * size)()
        if not llama_cpp.llama_state_seq_get_data_ext(
            self._context, state, size, slot, _STATE_ONLY
        ):
            raise RuntimeError(f"llama.cpp could not save a state: {native.recent_errors()}")
        return state

    def restore(self, source: int, target: int, length: int, snapshot: object) -> int:
        assert isinstance(snapshot, ctypes.Array)
        if source != target:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        # The later keys and values can be removed only once the state is back before them.
        is_restored = llama_cpp.llama_state_seq_set_data_ext(
            self._context, snapshot, len(snapshot), target, _STATE_ONLY
        ) and llama_cpp.llama_memory_seq_rm(self._memory, target, length, -1)
        return self.truncate(target, length if is_restored else 0)

    def _can_fork(self) -> bool:
        if llama_cpp.llama_model_is_recurrent(self._model):
            return True
        return native.architecture(self._model) in _PLAIN_HYBRIDS and not self._window
