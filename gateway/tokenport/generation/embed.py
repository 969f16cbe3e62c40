"""Embeds inputs. Engines only pool; all the rest is done here, alike for every engine."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenport.errors import ApiError, shorten
from tokenport.generation.inputs.prompts import check_fits, encode
from tokenport.generation.merge import gather_or_cancel
from tokenport.models.model import Model
from tokenport.routing.failover import SequenceRun
from tokenport.routing.lease import Lease
from tokenport.text.dense_layers import DenseLayer
from tokenport.text.embedding_settings import EmbeddingSettings
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.protocol import Job, Pooling


@dataclass(frozen=True, slots=True)
class Embedding:
    """An input's pooled state, as little-endian float32, and the replica that made it."""

    pooled: bytes
    replica: str
    is_final: bool
    """Whether its server pooled by itself, and so has also applied any Dense layers."""

    def vector(self, dimensions: int | None, normalize: bool) -> NDArray[np.float32]:
        whole = np.frombuffer(self.pooled, "<f4")
        check_dimensions(dimensions, len(whole))
        cut = whole[:dimensions]
        length = float(np.linalg.norm(cut.astype(np.float64))) if normalize else 1.0
        return np.asarray(cut / (length or 1.0), dtype="<f4")


def check_dimensions(dimensions: int | None, size: int | None) -> None:
    if dimensions and size and dimensions > size:
        raise ApiError(f"dimensions is {dimensions}, but the model gives {size}.", "dimensions")


def choose_prompt(settings: EmbeddingSettings, prompt: str | None, name: str | None) -> str:
    """Return the text that goes before each input, by a request's `prompt` or `prompt_name`."""
    if name is not None:
        if prompt is not None:
            raise ApiError("prompt_name cannot go with prompt.", "prompt_name")
        if (prompt := settings.prompts.get(name)) is None:
            message = f"This model has no prompt '{shorten(name)}'"
            raise ApiError(f"{message}. It has: {', '.join(settings.prompts)}.", "prompt_name")
    if prompt and settings.takes_messages:
        message = "This model's prompts go through a chat template, which is not done here."
        raise ApiError(message, "prompt_name" if name else "prompt", code="unsupported_parameter")
    return settings.default_prompt if prompt is None else prompt


def pooling_after(model: Model, prompt: str) -> Pooling:
    """Return the pooling of a text that begins with the prompt."""
    settings = model.text.embedding
    assert settings
    if settings.include_prompt or not prompt:
        return settings.pooling
    # sentence-transformers tokenises the prompt alone, and takes off a special token at its end.
    ids = input_ids(model, prompt, "prompt", None)
    skip = len(ids) - (ids[-1] in model.vocabulary.control_ids)
    return msgspec.structs.replace(settings.pooling, skip=skip)


def input_ids(model: Model, given: str | list[int], param: str, keep: int | None) -> list[int]:
    """Return an input's ids. Truncating to `keep` cuts a text, but not its special tokens."""
    assert model.text.embedding
    keep = model.context_length if keep == -1 else keep
    if isinstance(given, list):
        if not model.config.accept_token_ids:
            raise ApiError(
                f"{param} is token ids, which clients such as LangChain make with another model's "
                "tokenizer. Send text (there, set check_embedding_ctx_length=False), or set the "
                "model's accept_token_ids in the server's config.",
                param,
            )
        ids = given[:keep]
    else:
        tokenizer = model.tokenizer
        text = Text(given.lower() if model.text.embedding.lower_case else given)
        own = encode(model, text, param, spans=False, must_fit=keep is None).ids
        before, after = tokenizer.prefix_ids, tokenizer.suffix_ids
        room = None if keep is None else keep - len(before) - len(after)
        if room is not None and room < 1:
            message = (
                f"truncate_prompt_tokens is {keep}, which the special tokens alone would fill."
            )
            raise ApiError(message, "truncate_prompt_tokens")
        ids = before + own[:room] + after
    if not ids:
        raise ApiError(f"{param} has no tokens, so there is nothing to embed.", param)
    check_fits(model, ids, param)
    return ids


async def embed(jobs: list[Job], lease: Lease, dense: tuple[DenseLayer, ...]) -> list[Embedding]:
    results = await gather_or_cancel([_embed_one(job, lease) for job in jobs])
    return await asyncio.to_thread(_through_dense, results, dense) if dense else results


def _through_dense(results: list[Embedding], layers: tuple[DenseLayer, ...]) -> list[Embedding]:
    for each in results:
        wanted = layers[-1].out_features if each.is_final else layers[0].in_features
        if (width := len(each.pooled) // 4) != wanted:
            raise ApiError(
                f"Replica '{each.replica}' gave a vector of {width} values, but the model's Dense "
                f"layers {'give' if each.is_final else 'take'} {wanted}.",
                code="engine_error",
                status=502,
            )
    pooled = b"".join(each.pooled for each in results if not each.is_final)
    rows = np.frombuffer(pooled, "<f4").reshape(-1, layers[0].in_features)
    for layer in layers:
        rows = layer.apply(rows)
    vectors = (row.tobytes() for row in rows.astype("<f4"))
    return [each if each.is_final else replace(each, pooled=next(vectors)) for each in results]


async def _embed_one(job: Job, lease: Lease) -> Embedding:
    run = SequenceRun(lease, job)
    async with aclosing(run.steps()) as steps:
        pooled = b"".join([step.embedding async for step in steps])
    return Embedding(pooled, run.finish(), "dense" not in run.replica.engine.capabilities)
