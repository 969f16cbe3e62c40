"""A model's own tensors: which a request asks for, how large they get, and joining their parts."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import numpy as np
from msgspec import Struct

from tokenport.errors import ApiError, over_limit
from tokenport.models.model import Model
from tokenport.params.tensor_fields import TensorFields
from tokenport_adapters.protocol import Job, TensorName, TensorPart, TensorRequest

_FLOAT = np.dtype("<f4")


class Tensor(Struct):
    dtype: Literal["float32"]
    shape: tuple[int, ...]
    data: bytes
    """Little-endian, with the last axis running fastest."""


def tensor_request(
    model: Model, fields: TensorFields, prompt_rows: bool = False
) -> TensorRequest | None:
    hidden, attentions = fields.output_hidden_states, fields.output_attentions
    if not (fields.output_scores or fields.output_logits or hidden or attentions):
        return None
    return TensorRequest(
        fields.output_scores,
        fields.output_logits,
        _layers(hidden, _layer_shape(model, "hidden_shape")[0], "output_hidden_states"),
        _layers(attentions, _layer_shape(model, "attention_shape")[0], "output_attentions"),
        prompt_rows,
    )


def _layer_shape(model: Model, name: str) -> tuple[int, int]:
    return next(filter(None, (getattr(info, name) for info in model.engine_infos())), (0, 0))


def _layers(asked: bool | list[int], count: int, param: str) -> tuple[int, ...]:
    if asked and not count:
        message = f"No replica of this model gives {param}. That takes a decoder-only model that "
        message += "has such layers, on the transformers engine without compile."
        raise ApiError(message, param, code="unsupported_parameter")
    if isinstance(asked, bool):
        return tuple(range(count * asked))
    for layer in asked:
        if not -count <= layer < count:
            raise ApiError(f"{param} has layer {layer}, but the last is {count - 1}.", param)
    return tuple(layer % count for layer in asked)


def check_tensor_size(model: Model, jobs: list[Job]) -> None:
    """Refuse jobs whose tensors would be empty, or could have more than `max_tensor_bytes`."""
    sizes: dict[str, int] = defaultdict(int)
    for job in jobs:
        for name, (_, shape) in _layouts(model, job, job.max_tokens).items():
            if not shape[-2]:
                message = f"output_{name} is for sampled tokens, and max_tokens is 0. For the "
                raise ApiError(f"{message}prompt's own, use /v1/logprobs.", f"output_{name}")
            sizes[f"output_{name}"] += math.prod(shape) * _FLOAT.itemsize
    if (total := sum(sizes.values())) > (limit := model.limits.max_tensor_bytes):
        what, param = f"The tensors could have {total} bytes", max(sizes, key=sizes.__getitem__)
        error = over_limit(what, "max_tensor_bytes", limit, param)
        error.message += " Set a lower max_tokens, or ask for fewer layers or positions."
        raise error


def _layouts(model: Model, job: Job, sampled: int) -> dict[TensorName, tuple[int, tuple[int, ...]]]:
    """Return the first position and the shape of each tensor, after so many sampled tokens."""
    if not (asked := job.tensors):
        return {}
    first, rows = len(job.prompt) - 1, sampled
    if asked.prompt_rows and job.scoring:
        first, rows = job.scoring.start - 1, len(job.prompt) - job.scoring.start + 1
    # No pass reads the last sampled token.
    read, result = (
        len(job.prompt) + max(sampled - 1, 0),
        dict[TensorName, tuple[int, tuple[int, ...]]](),
    )
    if asked.scores:
        result["scores"] = first, (rows, model.vocab_size)
    if asked.logits:
        result["logits"] = first, (rows, model.vocab_size)
    if layers := len(asked.hidden_layers):
        result["hidden_states"] = 0, (layers, read, _layer_shape(model, "hidden_shape")[1])
    if layers := len(asked.attention_layers):
        result["attentions"] = 0, (layers, _layer_shape(model, "attention_shape")[1], read, read)
    return result


class TensorJoiner:
    """Gathers the parts of one sequence's tensors."""

    def __init__(self, model: Model, job: Job, renormalizes: bool = False) -> None:
        self._model, self._job, self._renormalizes = model, job, renormalizes
        self._parts: dict[TensorName, list[TensorPart]] = defaultdict(list)
        self._sampled = 0

    def add(self, parts: Iterable[TensorPart], sampled: int = 0) -> None:
        self._sampled += sampled
        for part in parts:
            # An engine that reads tokens again gives their parts again. The first ones count.
            if not (known := self._parts[part.name]) or part.end > known[-1].end:
                known.append(part)

    async def join(self) -> dict[str, Tensor]:
        """Return the tensors by name, or none if no pass has given any."""
        if not self._parts:
            return {}
        layouts = _layouts(self._model, self._job, self._sampled)
        return {
            name: await asyncio.to_thread(self._joined, name, *layout)
            for name, layout in layouts.items()
        }

    def _joined(self, name: TensorName, first: int, shape: tuple[int, ...]) -> Tensor:
        whole, end = np.zeros(shape, _FLOAT), first
        for part in self._parts.pop(name, ()):
            if part.start <= end < part.end:
                rows = np.frombuffer(part.data, _FLOAT).reshape(part.shape)
                rows = rows[..., end - part.start : first + shape[-2] - part.start, : shape[-1]]
                whole[..., end - first : end - first + rows.shape[-2], : rows.shape[-1]] = rows
                end += rows.shape[-2]
        if end < first + shape[-2]:
            raise ApiError(f"The engine left out some {name}.", code="engine_error", status=502)
        if name == "scores" and self._renormalizes:
            whole -= whole.max(axis=-1, keepdims=True)
            whole -= np.log(np.exp(whole).sum(axis=-1, keepdims=True))
        return Tensor("float32", shape, whole.tobytes())
