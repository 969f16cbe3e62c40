"""The least that can be done around `llama_decode`: fill a batch, and take each row's argmax."""

from contextlib import closing, contextmanager, suppress
from pathlib import Path
from time import perf_counter

import llama_cpp
import numpy as np

from tests.support.parts import ROOT
from tokenport_adapters._common.child_process import Channel, spawn
from tokenport_adapters.local.llamacpp import native
from tokenport_adapters.local.llamacpp.adapter import LlamaCppOptions, worker_variables
from tokenport_adapters.local.llamacpp.params import context_params, model_params
from tokenport_adapters.local.runner import Capacity


class BareLoop:
    """A greedy decode loop, with the threads, KV cache and batch sizes of a default replica."""

    def __init__(self, file):
        options = LlamaCppOptions()
        self._model = native.open_model(file, model_params(options))
        cache_tokens = options.cache_size(llama_cpp.llama_model_n_ctx_train(self._model))
        capacity = Capacity(options.max_sequences, cache_tokens, options.n_batch)
        params = context_params(options, capacity, exact=False)
        self._context = native.open_context(self._model, params)
        self._batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)
        self._width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def tokens_per_second(self, prompts, count):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        started, length = perf_counter(), len(prompts[0])
        chosen = self._step(prompts, 0)
        for position in range(length, length + count - 1):
            chosen = self._step(chosen, position)
        return len(prompts) * count / (perf_counter() - started)

    def _step(self, sequences, start):
        batch, row = self._batch, 0
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset == len(tokens) - 1
                row += 1
        batch.n_tokens = row
        assert llama_cpp.llama_decode(self._context, batch) == 0
        shape = len(sequences), self._width
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return logits.argmax(axis=1, keepdims=True).tolist()


@contextmanager
def bare_loop(file):
    """Yields `tokens_per_second` of a loop in a process that is started as a worker is.

    With small pages, one copy of the weights can be several percent slower than the next.
    """
    process, connection = spawn(__name__, worker_variables() | {"PYTHONPATH": str(ROOT)})

    def tokens_per_second(prompts, count):
        channel.send((prompts, count))
        return channel.receive(float)

    with process, closing(Channel(connection)) as channel:
        channel.send(str(file))
        yield tokens_per_second


if __name__ == "__main__":
    parent = Channel.to_parent()
    loop = BareLoop(Path(parent.receive(str)))
    with suppress(ConnectionError):
        while True:
            parent.send(loop.tokens_per_second(*parent.receive(list)))
