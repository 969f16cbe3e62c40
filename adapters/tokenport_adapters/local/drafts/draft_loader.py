"""Sets up the speculative decoding that a replica's options ask for."""

from typing import cast

from msgspec.structs import replace

from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.drafts.draft_model import ModelDrafter
from tokenport_adapters.local.drafts.ngram import NgramDrafter
from tokenport_adapters.local.drafts.speculator import Speculator
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.local.runner import Loader, Runner
from tokenport_adapters.protocol import EngineInfo
from tokenport_adapters.registry import ReplicaSpec

# The options that say where and how any model runs, and not what this one is.
_INHERITED = (
    *("device", "dtype", "threads", "batch_tokens", "n_gpu_layers", "main_gpu", "n_batch"),
    *("n_ubatch", "n_threads", "n_threads_batch"),
)
_MOST_PADDING = 512


def load_speculator(loader: Loader, spec: ReplicaSpec, served: Runner) -> Speculator | None:
    own = {name: value for name, value in spec.options.items() if name in LocalOptions.model_fields}
    options = LocalOptions.model_validate(own)
    if not (options.draft or options.draft_model):
        return None
    if served.info.speech_features:
        raise LoadError("draft and draft_model need task: generate")
    _check_can_go_back(served, "this model")
    if not options.draft_model:
        return Speculator(NgramDrafter(), options.draft_tokens)
    inherited = {name: value for name, value in spec.options.items() if name in _INHERITED}
    sizes = {"max_sequences": served.capacity.slots, "cache_tokens": served.capacity.cache_tokens}
    draft = replace(
        spec,
        source=options.draft_model,
        options=inherited | options.draft_options | sizes,
        revision=None,
        context_length=served.info.context_length,
        is_update=False,
    )
    try:
        runner = cast(Runner, loader.load(loader.locate(draft)[0]).runner)
    except (LoadError, OSError, ValueError) as error:
        raise LoadError(f"draft_model cannot be loaded: {error}") from error
    _check_can_go_back(runner, "draft_model")
    _check_alike(served.info, runner.info)
    return Speculator(ModelDrafter(runner, served.info.vocab_size), options.draft_tokens)


def _check_can_go_back(runner: Runner, name: str) -> None:
    if not runner.capacity.can_truncate:
        raise LoadError(
            f"{name} has a recurrent or unknown kind of cache, from which a rejected draft cannot "
            "be removed. Leave out draft and draft_model"
        )


def _check_alike(served: EngineInfo, draft: EngineInfo) -> None:
    pieces = dict(served.sample_pieces)
    differs = any(pieces.get(token, piece) != piece for token, piece in draft.sample_pieces)
    if differs or abs(served.vocab_size - draft.vocab_size) > _MOST_PADDING:
        sizes = f"{draft.vocab_size} tokens, and the model's {served.vocab_size}"
        raise LoadError(f"draft_model has another vocabulary, with {sizes}")
    if served.decoder_start != draft.decoder_start:
        raise LoadError("draft_model must be an encoder-decoder model exactly if the model is one")
