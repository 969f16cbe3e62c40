"""The llama.cpp engine's options, under llama-cpp-python's names."""

import os
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tokenport_adapters._common.hub import is_gguf_file
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.engine import EngineLibrary, LocalEngine
from tokenport_adapters.local.llamacpp.gguf_checks import inspect_adapter, inspect_model
from tokenport_adapters.local.llamacpp.kv_overrides import KvOverrides
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.registry import Adapter, ReplicaSpec, require_extra
from tokenport_adapters.remote.llama_server import engine as llama_server

_CAPABILITIES = CAPABILITIES - {
    *("image_url", "input_audio", "video_url"),
    "penalty_alpha",
    "encoder_decoder",
    "transcriptions",
    "return_routed_experts",
    "output_hidden_states",
    "output_attentions",
}

CacheType = Literal["f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


class LlamaCppOptions(LocalOptions):
    max_sequences: int = Field(16, ge=1, le=256)
    filename: str | None = None
    revision: str | None = None
    local_dir: str | None = Field(None, min_length=1)
    n_gpu_layers: int = Field(-1, ge=-1)
    split_mode: Literal["none", "layer", "row", "tensor"] | None = None
    main_gpu: NonNegativeInt | None = None
    tensor_split: list[NonNegativeFloat] | None = Field(None, max_length=16)
    use_mmap: bool = False
    use_mlock: bool = False
    n_ctx: PositiveInt | None = None
    n_batch: PositiveInt = 512
    n_ubatch: PositiveInt | None = None
    n_threads: PositiveInt | None = None
    n_threads_batch: PositiveInt | None = None
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] | None = None
    rope_freq_base: PositiveFloat | None = None
    rope_freq_scale: PositiveFloat | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    yarn_orig_ctx: PositiveInt | None = None
    type_k: CacheType | None = None
    type_v: CacheType | None = None
    flash_attn: bool | None = None
    offload_kqv: bool | None = None
    lora_scale: float = 1.0
    kv_overrides: KvOverrides = Field(default={})
    numa: bool | Literal[0, 1, 2, 3, "distribute", "isolate", "numactl"] = False


def worker_variables() -> dict[str, str]:
    """Have glibc ask for huge pages, since every step reads all the weights.

    The operator's own tunables come last, and so win.
    """
    tunables = "glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def _create(spec: ReplicaSpec) -> LocalEngine:
    # The path is checked first, since the extra takes minutes to build.
    if is_gguf_file(spec.source) and not Path(spec.source).exists():
        raise LoadError(f"'{spec.source}' does not exist. Check the path")
    require_extra("llamacpp", "llama_cpp", "joblib")
    options = LlamaCppOptions.model_validate(spec.options)
    if options.local_dir and Path(spec.source).exists():
        raise LoadError(
            f"local_dir is where to download from the hub, but '{spec.source}' is a path"
        )
    inspect = partial(inspect_model, kv_overrides=options.kv_overrides)
    library = EngineLibrary(
        f"{__package__}.load", _CAPABILITIES, inspect, inspect_adapter, worker_variables
    )
    return LocalEngine(library, spec, options)


ADAPTER = Adapter(
    _create,
    LlamaCppOptions,
    with_url=llama_server.ADAPTER,
    variants={"llama.cpp": _CAPABILITIES},
)
