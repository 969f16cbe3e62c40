"""The forward pass through llama.cpp's batch interface. A slot is one of its sequence ids."""

import ctypes
import sys
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import llama_cpp
import numpy as np

from tokenport_adapters.local.llamacpp import native, tf32
from tokenport_adapters.local.llamacpp.loras import LlamaCppLoras
from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.protocol import EngineInfo

_ALLOCATION_FAILED, _COMPUTE_FAILED = -2, -3


class LlamaCppRunner:
    """A `Runner` over one llama.cpp context, whose KV cache all slots share.

    If the context has one more sequence id than there are slots, batches are padded against TF32.
    """

    owns_model = False

    def __init__(
        self, model: Any, params: Any, info: EngineInfo, capacity: Capacity, on_node: Any = None
    ) -> None:
        self.info, self.capacity = info, capacity
        if on_node:
            params.cb_eval = on_node
        # llama.cpp keeps only the callback's address, so this keeps the callback alive.
        self._params = params
        self._context = native.open_context(model, params)
        self._model = model
        self.states: dict[int, Array] = {}
        self.loras: RunnerLoras = LlamaCppLoras(model, self._context)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        self._pads = params.n_seq_max > capacity.slots
        self._fault: str | None = None
        self._window = llama_cpp.llama_model_n_swa(model)

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        outputs = [chunk.num_logits for chunk in chunks]
        tokens, spare_slot = sum(len(chunk.tokens) for chunk in chunks), self.capacity.slots
        if extra := self._pads and tf32.padding(tokens, sum(outputs)):
            chunks = [*chunks, TokenChunk(spare_slot, 0, [0] * extra, extra)]
        try:
            self._decode(chunks)
        finally:
            if extra and self._memory:
                self.truncate(spare_slot, 0)
        rows = self._outputs(sum(outputs))
        return [rows[start:end] for start, end in pairwise(accumulate(outputs, initial=0))]

    def scale_loras(self, scale: float) -> None:
        """Set the factor on every adapter's change to the weights, before any is added."""
        self.loras = LlamaCppLoras(self._model, self._context, scale)

    def check_device(self) -> None:
        """Raise if a backend has failed, as Metal's then does for good. CUDA's aborts instead."""
        if self._fault:
            raise RuntimeError(self._fault)

    def _decode(self, chunks: list[TokenChunk]) -> None:
        batch, row = self._batch, 0
        ids, positions, slots, wanted = batch.token, batch.pos, batch.seq_id, batch.logits
        for chunk in chunks:
            first_wanted = len(chunk.tokens) - chunk.num_logits
            for offset, token in enumerate(chunk.tokens):
                ids[row], positions[row] = token, chunk.start + offset
                batch.n_seq_id[row], slots[row][0] = 1, chunk.slot
                wanted[row] = offset >= first_wanted
                row += 1
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self._context, batch):
            message = f"llama_decode returned {status}: {native.recent_errors()}"
            if status == _COMPUTE_FAILED:
                self._fault = message
            raise (MemoryError if status == _ALLOCATION_FAILED else RuntimeError)(message)

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)
        return self._keep_if_whole(target, length)

    def truncate(self, slot: int, length: int) -> int:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1)
        return self._keep_if_whole(slot, length)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        if self.owns_model:
            self.owns_model = False
            llama_cpp.llama_model_free(self._model)

    def __del__(self) -> None:
        """Free the model when a worker drops this runner for one with newer weights."""
        if self.owns_model and not sys.is_finalizing():
            self.close()

    def _outputs(self, rows: int) -> Array:
        """Return a view of llama.cpp's logits buffer, whose rows follow the batch's order."""
        shape = (rows, self.info.vocab_size)
        if rows == 0:
            return np.empty(shape, dtype=np.float32)
        return _view(ctypes.addressof(llama_cpp.llama_get_logits(self._context).contents), shape)

    def _keep_if_whole(self, slot: int, length: int) -> int:
        """Return `length` if the slot can be continued from there. Otherwise empty it and return 0.

        The slot must end at `length`, and hold every position that the next token attends to.
        """
        first = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        last = llama_cpp.llama_memory_seq_pos_max(self._memory, slot)
        # A sliding window evicts old positions, which a shorter sequence would need again.
        slid_past = self._window and first > max(0, length - self._window)
        if length and last == length - 1 and not slid_past:
            return length
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        return 0


@lru_cache(maxsize=1)
def _view(address: int, shape: tuple[int, int]) -> Array:
    """Making a view costs as much as a greedy step's sampling, and the buffer seldom moves."""
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)
