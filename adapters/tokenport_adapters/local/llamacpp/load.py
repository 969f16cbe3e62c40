"""The loader of a GGUF file, which also fits its runner to the model and the device."""

from pathlib import Path
from typing import Any

import llama_cpp
from msgspec.structs import replace
from tqdm import tqdm

from tokenport_adapters._common.hub import gguf_parts
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp import devices, native, tf32
from tokenport_adapters.local.llamacpp.adapter import LlamaCppOptions
from tokenport_adapters.local.llamacpp.encoder import LlamaCppEncoder
from tokenport_adapters.local.llamacpp.gelu import ExactGelu
from tokenport_adapters.local.llamacpp.ggml import Gpu, has_any_tensor
from tokenport_adapters.local.llamacpp.gguf_files import find_gguf, locate
from tokenport_adapters.local.llamacpp.params import context_params, model_params, numa_strategy
from tokenport_adapters.local.llamacpp.recurrent import LlamaCppRecurrentRunner
from tokenport_adapters.local.llamacpp.runner import LlamaCppRunner
from tokenport_adapters.local.runner import Capacity, LoadedModel, TokenChunk
from tokenport_adapters.protocol import EngineInfo
from tokenport_adapters.registry import ReplicaSpec

__all__ = ["describe", "load", "locate"]

# llama.cpp allocates its whole KV cache at once, which for 128k tokens can outweigh the model.
# An input to embed takes one pass, whose memory grows with the square of its length.
_LONGEST_DEFAULT_CONTEXT = {"generate": 32_768, "embed": 2048}
_MOST_SEQUENCE_IDS = 256
_DENSE_TENSORS = (b"dense_2.weight", b"dense_3.weight")


def load(spec: ReplicaSpec) -> LoadedModel[LlamaCppRunner]:
    options = LlamaCppOptions.model_validate(spec.options)
    path = find_gguf(
        spec.source, options.filename, options.revision or spec.revision, options.local_dir
    )
    native.use_numa(numa_strategy(options))
    model = _load_weights(path, options)
    runner = _runner(model, path, options, spec)
    runner.owns_model = True
    runner.scale_loras(options.lora_scale)
    if isinstance(runner, LlamaCppRecurrentRunner):
        runner.allow_snapshots(options.snapshot_limit())
    return LoadedModel(runner, options.use_mmap, runner.check_device)


def _runner(model: Any, path: Path, options: LlamaCppOptions, spec: ReplicaSpec) -> LlamaCppRunner:
    if spec.task == "generate":
        _check_causal(model, path)
    gpus = devices.gpus_in_use(options.n_gpu_layers)
    info = describe(model, path, _context_length(model, options, spec))
    info = replace(info, device=devices.describe_devices(model, gpus, options.n_gpu_layers))
    if spec.task == "embed":
        has_dense = any(has_any_tensor(part, _DENSE_TENSORS) for part in gguf_parts(path))
        info = replace(info, has_dense=has_dense)
    capacity = _capacity(model, info, options, spec, gpus)
    generator = LlamaCppRecurrentRunner if native.is_recurrent(model) else LlamaCppRunner
    kind = LlamaCppEncoder if spec.task == "embed" else generator
    exact = info.precision == "f32"
    params = context_params(options, capacity, exact)
    if exact and not gpus:
        # A GPU build would still hand large batches to the GPU.
        params.op_offload = False
        return _with_exact_gelu(kind, model, params, info, capacity)
    if exact and any(gpu.name.startswith("CUDA") for gpu in gpus):
        if not tf32.can_be_padded(model):
            return kind(model, params, replace(info, precision="tf32"), capacity)
        capacity = _make_room_for_padding(params, capacity, can_cut=spec.task == "generate")
    return kind(model, params, info, capacity)


def _capacity(
    model: Any, info: EngineInfo, options: LlamaCppOptions, spec: ReplicaSpec, gpus: list[Gpu]
) -> Capacity:
    def with_cache(tokens: int) -> Capacity:
        batch_tokens = tokens if spec.task == "embed" else min(options.n_batch, tokens)
        return Capacity(min(options.max_sequences, batch_tokens), tokens, batch_tokens)

    length = info.context_length
    if spec.task == "embed":
        return with_cache(max(options.n_batch, length))
    usual = options.cache_size(length)
    if options.cache_tokens or not gpus:
        return with_cache(usual)
    trial = context_params(options, with_cache(length), info.precision == "f32")
    fitted = options.cache_size(length, devices.tokens_in_free_memory(model, trial, gpus))
    # LongRoPE's factors go by the cache's size, and the numbers must not go by the free memory.
    key = f"{native.architecture(model)}.rope.scaling.original_context_length"
    original = int(native.metadata(model, key) or 0)
    return with_cache(fitted if (fitted > original) == (usual > original) else usual)


def _with_exact_gelu(
    kind: type[LlamaCppRunner], model: Any, params: Any, info: EngineInfo, capacity: Capacity
) -> LlamaCppRunner:
    plain = type(params).from_buffer_copy(params)
    gelu = ExactGelu(erf=native.architecture(model) == "bert")
    runner = kind(model, params, info, capacity, gelu.callback)
    runner.forward([TokenChunk(0, 0, [0], 1)])
    runner.truncate(0, 0)
    if gelu.was_needed:
        return runner
    # The callback slows every pass, and only a new context can be rid of it.
    runner.close()
    return kind(model, plain, info, capacity)


def _make_room_for_padding(params: Any, capacity: Capacity, can_cut: bool) -> Capacity:
    """Give the context a sequence id and tokens for `tf32.padding`, and make each step one pass."""
    batch_tokens = min(capacity.batch_tokens, params.n_ubatch) if can_cut else capacity.batch_tokens
    slots = min(capacity.slots, batch_tokens, _MOST_SEQUENCE_IDS - 1)
    params.n_seq_max, params.n_ctx = slots + 1, params.n_ctx + tf32.MOST_PADDING
    params.n_batch = params.n_ubatch = batch_tokens + tf32.MOST_PADDING
    return Capacity(slots, capacity.cache_tokens, batch_tokens)


def _load_weights(path: Path, options: LlamaCppOptions) -> Any:
    if options.n_gpu_layers > 0 and not llama_cpp.llama_supports_gpu_offload():
        raise LoadError(
            f"n_gpu_layers is {options.n_gpu_layers}, but llama-cpp-python finds no GPU. Remove "
            "the option, or rebuild it for yours, as with CMAKE_ARGS=-DGGML_CUDA=on"
        )
    params = model_params(options)
    layout = "{l_bar}{bar}| {elapsed}"
    with tqdm(desc=f"Loading {path.name}", total=100, bar_format=layout) as bar:

        def show(fraction: float, _: Any) -> bool:
            bar.update(round(100 * fraction) - bar.n)
            return True

        params.progress_callback = llama_cpp.llama_progress_callback(show)
        return native.open_model(path, params, options.kv_overrides)


def _check_causal(model: Any, path: Path) -> None:
    architecture = native.architecture(model)
    bidirectional = native.metadata(model, f"{architecture}.attention.causal") == "false"
    if bidirectional or llama_cpp.llama_model_has_encoder(model):
        raise LoadError(f"'{path}' is not a causal language model; for embeddings, set task: embed")


def _context_length(model: Any, options: LlamaCppOptions, spec: ReplicaSpec) -> int:
    trained = int(llama_cpp.llama_model_n_ctx_train(model))
    if options.n_ctx is None:
        return min(trained, spec.context_length or _LONGEST_DEFAULT_CONTEXT[spec.task])
    has_rope = llama_cpp.llama_model_rope_type(model) != llama_cpp.LLAMA_ROPE_TYPE_NONE
    if options.n_ctx > trained and not has_rope:
        raise LoadError(f"n_ctx is {options.n_ctx}, but this model has only {trained} positions")
    return options.n_ctx


def describe(model: Any, path: Path, context_length: int) -> EngineInfo:
    vocab = llama_cpp.llama_model_get_vocab(model)
    size = llama_cpp.llama_vocab_n_tokens(vocab)
    samples = tuple(
        (token, native.piece(vocab, token))
        for token in range(0, size, max(1, size // 256))
        if llama_cpp.llama_vocab_get_attr(vocab, token) == llama_cpp.LLAMA_TOKEN_ATTR_NORMAL
    )
    return EngineInfo(
        context_length,
        size,
        _precision(model),
        sample_pieces=samples,
        vocabulary_file=str(path),
        architecture=_architecture(model),
    )


def _architecture(model: Any) -> str:
    layers, width = llama_cpp.llama_model_n_layer(model), llama_cpp.llama_model_n_embd(model)
    return f"{native.architecture(model)} of {layers} layers, {width} wide"


def _precision(model: Any) -> str:
    file_type = llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
    for name, value in vars(llama_cpp).items():
        if name.startswith("LLAMA_FTYPE_") and value == file_type:
            return str(name.split("_", 3)[3].lower())
    return "unknown"
