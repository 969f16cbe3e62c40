"""A child process that asks a model's processor which tokens and frames it takes for an input.

It runs outside the gateway's process because transformers imports torch.
"""

import json
import os
import sys
from collections import Counter
from contextlib import suppress
from io import BytesIO
from typing import Any, get_args

from PIL import Image

from tokenport_adapters._common.child_process import Channel
from tokenport_adapters._common.frozen_imports import frozen_imports
from tokenport_adapters._common.media_processor import MediaProcessor
from tokenport_adapters._common.media_questions import (
    Expansion,
    FramesQuestion,
    MediaQuestion,
    ProcessorCall,
    ProcessorFacts,
    ProcessorRefusal,
    TokensQuestion,
)
from tokenport_adapters.protocol import Media, MediaKind


def main() -> None:
    channel, processor = Channel.to_parent(), None
    channel.send(None)
    while True:
        call = channel.receive(ProcessorCall)
        try:
            if processor is None:
                processor = _load(call)
            answer = _answer(processor, call.question)
        except Exception as error:
            print(f"the model's processor failed: {error!r}", file=sys.stderr)
            answer = ProcessorRefusal(str(error), is_of_input=processor is not None)
        channel.send(answer)


def _load(call: ProcessorCall) -> MediaProcessor:
    # transformers imports its parts only as the processor needs them.
    with frozen_imports():
        return MediaProcessor(call.source, call.options, revision=call.revision)


def _answer(processor: MediaProcessor, question: MediaQuestion) -> object:
    if isinstance(question, FramesQuestion):
        return processor.choose_frames(question.video)
    if isinstance(question, TokensQuestion):
        return _expansion(processor, question)
    kinds = tuple(kind for kind in get_args(MediaKind) if processor.token(kind))
    if "audio" not in kinds:
        return ProcessorFacts(kinds)
    rate = processor.features.sampling_rate  # type: ignore[union-attr]
    return ProcessorFacts(kinds, rate, _max_samples(processor))


def _max_samples(processor: MediaProcessor) -> int | None:
    """Return the length of the processor's window, if it silently drops what comes after."""
    if not (window := getattr(processor.features, "n_samples", None)):
        return None
    once, twice = (_output(processor, TokensQuestion("audio", samples=window * n)) for n in (1, 2))
    return window if len(once["input_ids"][0]) == len(twice["input_ids"][0]) else None


def _expansion(processor: MediaProcessor, question: TokensQuestion) -> Expansion:
    changes = processor.low_detail_options() if question.is_low_detail else {}
    options, tokenizer = json.dumps(changes) if changes else "", processor.tokenizer
    output, added = _output(processor, question, options), tokenizer.added_tokens_decoder
    ids = list(map(int, output["input_ids"][0]))
    own = tokenizer.get_vocab().get(processor.token(question.kind))
    controls = [at for at, x in enumerate(ids) if x == own or (x in added and added[x].special)]
    # Qwen2-Audio takes a lone token for a placeholder that has yet to be expanded.
    if len(controls) < (2 if question.kind == "audio" else 1):
        raise ValueError("it is too short")
    start, end = controls[0], controls[-1] + 1
    soft = _soft_token([ids[at] for at in controls], own)
    placeholder = processor.placeholder(question.kind)
    written = [soft] if own is None else tokenizer.encode(placeholder, add_special_tokens=False)
    return Expansion(
        placeholder,
        tuple(written),
        soft if own is None else own,
        tokenizer.decode(ids[:start], clean_up_tokenization_spaces=False),
        tuple(ids[start:end]),
        tokenizer.decode(ids[end:], clean_up_tokenization_spaces=False),
        soft,
        options,
        needs_gap="mm_token_type_ids" in output and ids[0] == soft,
    )


def _soft_token(controls: list[int], own: int | None) -> int:
    counts = Counter(controls)
    return max(counts, key=lambda token: (counts[token], token == own))


def _output(processor: MediaProcessor, question: TokensQuestion, options: str = "") -> Any:
    """Return what the processor makes of a blank input of the question's size."""
    if video := question.video:
        data = bytes(len(video.indices) * video.height * video.width * 3)
    elif question.kind == "audio":
        data = bytes(4 * question.samples)
    else:
        Image.new("RGB", question.size).save(buffer := BytesIO(), "BMP")
        data = buffer.getvalue()
    blank = Media(question.kind, "", data, "", 0, 0, 0, video=video, options=options)
    return processor([blank])


if __name__ == "__main__":
    with suppress(ConnectionError):
        main()
    os._exit(0)
