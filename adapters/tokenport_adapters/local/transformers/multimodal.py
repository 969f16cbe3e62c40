"""The conversion of a job's images, sounds and videos into what a model's `forward` takes."""

import inspect
import logging
from itertools import groupby
from typing import Any

import torch

from tokenport_adapters._common.media_processor import TILE_AXIS, MediaProcessor
from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Media, MediaKind
from tokenport_adapters.registry import ReplicaSpec

log = logging.getLogger(__name__)

# With these, an input also changes the positions or the attention of the text around it.
_TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}
_PER_TOKEN_INPUTS = {*_TOKEN_TYPES, "cross_attention_mask"}
# Of such models, these are known to need nothing but a shift of positions after their last input.
_CHECKED_MODELS = {
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"),
    "gemma3",
}
_FEATURES: dict[MediaKind, set[str]] = {
    "image": {"pixel_values"},
    "audio": {"input_features"},
    "video": {"pixel_values", "pixel_values_videos"},
}


def media_kinds(module: Any) -> list[MediaKind]:
    """Return the kinds of input that the model takes in a way that is supported."""
    parameters = {*inspect.signature(module.forward).parameters}
    is_special = hasattr(module.base_model, "get_rope_index") or _PER_TOKEN_INPUTS & parameters
    if is_special and module.config.model_type not in _CHECKED_MODELS:
        return []
    return [kind for kind, names in _FEATURES.items() if names & parameters]


class MediaReader:
    """Runs the model's processor on a job's media, and places them among the prompt's tokens."""

    def __init__(self, module: Any, spec: ReplicaSpec, origin: dict[str, Any]) -> None:
        """Load the processor now, since its files may later be another checkpoint's."""
        self.kinds, self._processor = media_kinds(module), None
        self._rope_index = getattr(module.base_model, "get_rope_index", None)
        try:
            processor = MediaProcessor(spec.source, spec.processor_options, **origin)
        except Exception as error:
            # Some need extra libraries, without which the model still serves text.
            log.warning("media will fail, as the processor cannot be loaded: %s", error)
        else:
            self._processor, self.kinds = processor, list(filter(processor.token, self.kinds))

    def __call__(self, media: tuple[Media, ...], ids: list[int]) -> tuple[dict[str, Any], int]:
        """Return the further inputs for a pass over `ids`, which end with the last of the media.

        The number is how far each later token's position is from its index.
        """
        output = self._process(media)
        own_ids = output.pop("input_ids")[0].tolist()
        output.pop("attention_mask", None)
        for name in _TOKEN_TYPES & output.keys():
            types = dict(zip(own_ids, output[name][0].tolist(), strict=True))
            output[name] = torch.zeros(1, len(ids), dtype=torch.long)
            for each in media:
                marked = [types.get(token, 0) for token in ids[each.start : each.end]]
                output[name][0, each.start : each.end] = torch.tensor(marked)
        if not self._rope_index:
            return output, 0
        # One more token of text shows where the positions go on.
        longer = {name: _padded(output[name]) for name in _TOKEN_TYPES & output.keys()}
        positions, _ = self._rope_index(_padded(torch.tensor([ids])), **output | longer)
        return output | {"position_ids": positions[..., :-1]}, int(positions[0, 0, -1]) - len(ids)

    def _process(self, media: tuple[Media, ...]) -> dict[str, Any]:
        if self._processor is None:
            raise EngineError("its processor could not be loaded")
        runs = groupby(media, key=lambda each: each.options)
        first, *rest = (dict(self._processor(list(run), return_tensors="pt")) for _, run in runs)
        if not rest:
            return first
        return {name: torch.cat([x[name] for x in (first, *rest)], TILE_AXIS) for name in first}


def _padded(row: Any) -> Any:
    return torch.nn.functional.pad(row, (0, 1))
