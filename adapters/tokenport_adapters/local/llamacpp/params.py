"""The conversion of a replica's options into llama.cpp's parameters."""

import ctypes
from typing import Any

import llama_cpp

from tokenport_adapters.local.llamacpp.adapter import LlamaCppOptions
from tokenport_adapters.local.options import usable_cores
from tokenport_adapters.local.runner import Capacity

_PASSED_AS_THEY_ARE = (
    *("rope_freq_base", "rope_freq_scale", "offload_kqv", "yarn_orig_ctx"),
    *("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"),
)


def model_params(options: LlamaCppOptions) -> Any:
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = options.n_gpu_layers
    modes = [mode for mode, on in (("mmap", options.use_mmap), ("mlock", options.use_mlock)) if on]
    params.load_mode = _constant("LLAMA_LOAD_MODE", "_".join(modes) or "none")
    if not options.use_mmap:
        # Otherwise a tensor of over 4 GB is mapped all the same.
        params.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_OFF
    if options.split_mode:
        params.split_mode = _constant("LLAMA_SPLIT_MODE", options.split_mode)
    if options.main_gpu is not None:
        params.main_gpu = options.main_gpu
    if options.tensor_split:
        shares = ctypes.c_float * llama_cpp.llama_max_devices()
        params.tensor_split = shares(*options.tensor_split)
    return params


def numa_strategy(options: LlamaCppOptions) -> int:
    """Return ggml's number for the strategy. True is 1, which is `distribute`."""
    numa = options.numa
    return _constant("GGML_NUMA_STRATEGY", numa) if isinstance(numa, str) else int(numa)


def context_params(options: LlamaCppOptions, capacity: Capacity, exact: bool) -> Any:
    """Return llama.cpp's context parameters for these options.

    With `exact`, the defaults keep float32 throughout. llama.cpp's own defaults would move logprobs
    by 5e-3.
    """
    params = llama_cpp.llama_context_default_params()
    # Sequences can share a prefix only in a unified KV cache.
    params.kv_unified = params.swa_full = True
    params.n_ctx, params.n_seq_max = capacity.cache_tokens, capacity.slots
    params.n_batch = capacity.batch_tokens
    params.n_ubatch = options.n_ubatch or params.n_ubatch
    params.n_threads = options.n_threads or usable_cores()
    params.n_threads_batch = options.n_threads_batch or params.n_threads
    default_type = "f32" if exact and not options.flash_attn else "f16"
    params.type_k = _constant("GGML_TYPE", options.type_k or default_type)
    params.type_v = _constant("GGML_TYPE", options.type_v or default_type)
    flash = options.flash_attn
    if flash is None and exact and options.type_v in (None, "f32", "f16"):
        flash = False
    flash_type = {None: "auto", True: "enabled", False: "disabled"}[flash]
    params.flash_attn_type = _constant("LLAMA_FLASH_ATTN_TYPE", flash_type)
    if options.rope_scaling_type:
        params.rope_scaling_type = _constant("LLAMA_ROPE_SCALING_TYPE", options.rope_scaling_type)
    for name in _PASSED_AS_THEY_ARE:
        if (value := getattr(options, name)) is not None:
            setattr(params, name, value)
    return params


def _constant(family: str, name: str) -> int:
    return int(getattr(llama_cpp, f"{family}_{name.upper()}"))
