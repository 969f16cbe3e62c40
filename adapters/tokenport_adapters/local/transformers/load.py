"""The loader of a transformers model, which also picks the runner that suits the model."""

import logging
import os
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from tqdm import tqdm
from transformers import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)
from transformers.quantizers import AutoQuantizationConfig

from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.options import usable_cores
from tokenport_adapters.local.runner import Capacity, Encoder, LoadedModel, Runner, TokenChunk
from tokenport_adapters.local.transformers import torch_devices
from tokenport_adapters.local.transformers.adapter import TransformersOptions
from tokenport_adapters.local.transformers.batching.batched import BatchedRunner
from tokenport_adapters.local.transformers.batching.trials import batch_rules, masks_a_window
from tokenport_adapters.local.transformers.cache_layers import CacheLayout, CannotBatch
from tokenport_adapters.local.transformers.capacity import causal_capacity
from tokenport_adapters.local.transformers.causal_lm import CausalLM
from tokenport_adapters.local.transformers.checkpoint_search import locate
from tokenport_adapters.local.transformers.encoder import TransformersEncoder
from tokenport_adapters.local.transformers.multimodal import MediaReader, media_kinds
from tokenport_adapters.local.transformers.onednn import prefer_onednn
from tokenport_adapters.local.transformers.seq2seq import Seq2SeqRunner, trial_cache
from tokenport_adapters.local.transformers.unbatched import UnbatchedRunner
from tokenport_adapters.local.transformers.whisper import WhisperRunner
from tokenport_adapters.local.worker.out_of_memory import is_out_of_memory
from tokenport_adapters.protocol import EngineInfo
from tokenport_adapters.registry import ReplicaSpec

__all__ = ["load", "locate"]

log = logging.getLogger(__name__)

# Models without positions, such as recurrent ones, get this if the config has no context_length.
_DEFAULT_CONTEXT = 8192


def load(spec: ReplicaSpec) -> LoadedModel[Runner | Encoder]:
    options = TransformersOptions.model_validate(spec.options)
    if options.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(options.threads or usable_cores())
    origin = {
        "revision": options.revision or spec.revision,
        "trust_remote_code": options.trust_remote_code,
    }
    if spec.is_update and torch.accelerator.is_available():
        # Otherwise device_map would plan around the memory that the old weights had.
        torch.accelerator.empty_cache()
    torch_devices.keep_float32()
    module = _load_weights(spec, options, origin)
    reads_files = not torch_devices.copy_out_of_files(module)
    if options.onednn and not options.compile:
        prefer_onednn(module)
    runner = _runner(module, spec, options, origin)
    runner.info = replace(runner.info, device=torch_devices.describe_devices(module))
    return LoadedModel(runner, reads_files, partial(torch_devices.check_devices, module))


def _runner(
    module: Any, spec: ReplicaSpec, options: TransformersOptions, origin: dict[str, Any]
) -> Runner | Encoder:
    if spec.task == "embed":
        return _encoder(module, spec, options)
    if module.config.model_type == "whisper":
        return _whisper(module, spec, options)
    if module.config.is_encoder_decoder:
        return _seq2seq(module, spec, options)
    model = CausalLM(module, MediaReader(module, spec, origin) if media_kinds(module) else None)
    runner = _causal(module, model, spec, options)
    if options.compile:
        model.compile({} if options.compile is True else options.compile)
        _warm_up(runner)
    return runner


def _causal(
    module: Any, model: CausalLM, spec: ReplicaSpec, options: TransformersOptions
) -> Runner:
    logits, cache = model.forward([[0, 1, 2]], None, last=1, with_experts=True)
    info = EngineInfo(_context_length(model.config, spec), logits.shape[-1], _precision(module))
    # A hook would have a compiled model compiled again.
    info = replace(info, routes_experts=model.experts is not None and not options.compile)
    if not options.compile:
        info = model.layers.described(info, lambda: model.forward([[0, 1, 2]], None, last=1))
    try:
        has_window = masks_a_window(model)
        layout = CacheLayout(cache, 3, has_window)
        rules = batch_rules(model, layout, info, has_window)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.warning(
            "'%s' runs one sequence a pass and shares no prefixes, which is slower, since %s",
            spec.source,
            error if isinstance(error, CannotBatch) else f"a trial of its cache raised {error!r}",
        )
        capacity = causal_capacity(module, model, None, info.context_length, options)
        return UnbatchedRunner(model, info, capacity)
    kinds = model.read_media.kinds if model.read_media else []
    info = replace(info, takes_images="image" in kinds, takes_video="video" in kinds)
    info = replace(info, takes_audio="audio" in kinds)
    capacity = causal_capacity(module, model, layout, info.context_length, options)
    return BatchedRunner(model, layout, rules, info, capacity)


def _encoder(module: Any, spec: ReplicaSpec, options: TransformersOptions) -> Encoder:
    length = _context_length(module.config, spec)
    # Models like RoBERTa number their positions from just after the padding index.
    positions = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
    if positions is not None and positions.padding_idx is not None:
        length = min(length, positions.num_embeddings - positions.padding_idx - 1)
    info = EngineInfo(length, module.get_input_embeddings().num_embeddings, _precision(module))
    if options.compile:
        module.compile(**{"dynamic": True, **({} if options.compile is True else options.compile)})
    return TransformersEncoder(
        module, info, Capacity(options.max_sequences, 0, options.batch_tokens)
    )


def _seq2seq(module: Any, spec: ReplicaSpec, options: TransformersOptions) -> Runner:
    config, stated = module.config, module.generation_config
    if module.main_input_name != "input_ids" or options.compile:
        raise LoadError("an encoder-decoder model must take text, and cannot have compile set")
    starts = stated.decoder_start_token_id, stated.bos_token_id
    if (start := next((each for each in starts if each is not None), None)) is None:
        raise LoadError(f"'{spec.source}' names no decoder_start_token_id in its config")
    # T5's positions are relative, so the length that it was trained at is only a default.
    trained = spec.context_length or getattr(config, "n_positions", None)
    length = _context_length(config, replace(spec, context_length=trained))
    size = module.get_output_embeddings().out_features
    info = EngineInfo(length, size, _precision(module), decoder_start=start)
    room = torch_devices.tokens_in_free_memory(module, partial(trial_cache, module))
    cache_tokens = options.cache_size(length, room)
    capacity = Capacity(options.max_sequences, cache_tokens, options.batch_tokens)
    return Seq2SeqRunner(module, info, capacity)


def _whisper(module: Any, spec: ReplicaSpec, options: TransformersOptions) -> Runner:
    if options.compile:
        raise LoadError("a Whisper model cannot have compile set")
    config, most = module.config, module.config.max_target_positions
    length = min(most, spec.context_length or most)
    # The encoder has a position for every two frames.
    features = config.num_mel_bins * 2 * config.max_source_positions
    info = EngineInfo(length, config.vocab_size, _precision(module), speech_features=features)
    capacity = Capacity(options.max_sequences, options.cache_size(length), options.batch_tokens)
    return WhisperRunner(module, info, capacity)


def _warm_up(runner: Runner) -> None:
    """Compile the usual shapes now, so that neither the wait nor a failure falls on a request."""
    for slots in tqdm([range(1), range(2)], desc="Compiling, which can take minutes"):
        for start, tokens in ((0, [1, 2, 3]), (3, [4])):
            runner.forward([TokenChunk(slot, start, tokens, 1) for slot in slots])
        for slot in slots:
            runner.truncate(slot, 0)


def _load_weights(spec: ReplicaSpec, options: TransformersOptions, origin: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(spec.source, **origin)
    if config.is_encoder_decoder and spec.task == "embed":
        raise LoadError(f"'{spec.source}' is an encoder-decoder model, and those do not embed")
    has_encoder = hasattr(config, "vision_config") or hasattr(config, "audio_config")
    is_multimodal = has_encoder and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    kind = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else kind
    kind = AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else kind
    module, report = (AutoModel if spec.task == "embed" else kind).from_pretrained(
        spec.source, output_loading_info=True, **origin, **_load_arguments(options)
    )
    # An encoder's pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        # transformers would fill them with random numbers, and every answer would be wrong.
        raise LoadError(f"'{spec.source}' lacks {len(missing)} weights, such as {missing[0]}")
    return module.eval()


def _load_arguments(options: TransformersOptions) -> dict[str, Any]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    placement = options.device_map or options.device or str(accelerator or "cpu")
    places = placement.values() if isinstance(placement, dict) else [placement]
    on_cpu = accelerator is None or all(place in ("cpu", "disk") for place in places)
    arguments: dict[str, Any] = {
        "device_map": placement,
        "dtype": options.dtype or ("float32" if on_cpu else "auto"),
    }
    if options.attn_implementation:
        arguments["attn_implementation"] = options.attn_implementation
    if options.max_memory:
        # JSON keys are strings, and accelerate wants a GPU's number as an integer.
        arguments["max_memory"] = {
            int(device) if str(device).isdigit() else device: size
            for device, size in options.max_memory.items()
        }
    if options.quantization_config:
        config = dict(options.quantization_config)
        arguments["quantization_config"] = AutoQuantizationConfig.from_dict(config)
    return arguments


def _context_length(config: Any, spec: ReplicaSpec) -> int:
    names = ("max_position_embeddings", "max_seq_len")
    limit = next((getattr(config, name) for name in names if getattr(config, name, 0)), 0)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, transformers rescales every position by the longest sequence in the batch.
        limit = rope.get("original_max_position_embeddings") or limit
    if limit <= 0:
        return spec.context_length or _DEFAULT_CONTEXT
    return int(min(limit, spec.context_length or limit))


def _precision(module: Any) -> str:
    dtype = str(module.dtype).removeprefix("torch.")
    if method := getattr(module, "quantization_method", None):
        return f"{getattr(method, 'value', method)}/{dtype}"
    return dtype
