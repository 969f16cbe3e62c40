"""Hands the batched sampler those of a step's sequences whose logits are on a GPU."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

import numpy as np

from tokenport_adapters.errors import JobRefused
from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.local.sampling.batch_sampler import Sampled, SampleRequest, sample_batch
from tokenport_adapters.local.worker.sequence import Sequence


def sample_together(
    chunks: Mapping[Sequence, TokenChunk],
    outputs: list[Array],
    drafts: Mapping[Sequence, list[int]],
) -> dict[Sequence, list[Sampled]]:
    """Return a result for each row of logits, for the sequences that need nothing else of them."""
    requests: dict[Sequence, list[SampleRequest]] = {}
    rows = []
    for (sequence, chunk), logits in zip(chunks.items(), outputs, strict=True):
        draft = drafts.get(sequence, [])
        if isinstance(logits, np.ndarray) or chunk.num_logits != len(draft) + 1:
            continue
        # A grammar that cannot go on fails again, for that sequence alone.
        with suppress(JobRefused):
            end = chunk.start + len(chunk.tokens) - len(draft)
            if own := sequence.sample_requests(end, draft, logits.shape[1]):
                requests[sequence] = own
                rows.append(logits)
    if not rows:
        return {}
    joined = [each for own in requests.values() for each in own]
    results = iter(sample_batch(array_module(rows[0]).cat(rows), joined))
    return {sequence: list(islice(results, len(own))) for sequence, own in requests.items()}
