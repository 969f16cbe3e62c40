"""Float32 matrix products for llama.cpp on CUDA.

llama.cpp multiplies float32 in TF32, with 10 bits of mantissa, in two places. One is cuBLAS, where
the worker turns that off. The other is a kernel of its own for 4 to 16 tokens, which has no switch,
so a batch of that size is padded until cuBLAS gets it.
"""

from itertools import count
from typing import Any

from tokenport_adapters.local.llamacpp import native

MOST_PADDING = 17
_TF32_KERNEL_TOKENS = range(4, 17)


def padding(tokens: int, outputs: int) -> int:
    """Return how many tokens, each with an output, a batch needs to stay clear of that kernel.

    The last layer and the output head multiply only the tokens whose outputs are wanted.
    """
    return next(
        extra
        for extra in count()
        if tokens + extra not in _TF32_KERNEL_TOKENS and outputs + extra not in _TF32_KERNEL_TOKENS
    )


def can_be_padded(model: Any) -> bool:
    """Return False for a model whose batches llama.cpp cuts up, by sequence or by expert."""
    experts = native.metadata(model, f"{native.architecture(model)}.expert_count")
    return not native.is_recurrent(model) and experts in (None, "0")
