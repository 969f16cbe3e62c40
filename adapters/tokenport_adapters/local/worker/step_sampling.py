"""Samples for those of a step's sequences that need nothing of their logits but a token."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np

from tokenport_adapters.errors import JobRefused
from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.local.sampling.batch_sampler import Sampled, SampleRequest, sample_batch
from tokenport_adapters.local.sampling.host_sampler import can_sample_on_host, sample_on_host
from tokenport_adapters.local.worker.sequence import Sequence


def sample_together(
    chunks: Mapping[Sequence, TokenChunk],
    outputs: list[Array],
    drafts: Mapping[Sequence, list[int]],
) -> dict[Sequence, Iterator[Sampled]]:
    """Return a result for each row of logits. Rows on the host are sampled only when asked for."""
    results: dict[Sequence, Iterator[Sampled]] = {}
    requests: dict[Sequence, list[SampleRequest]] = {}
    rows = []
    for (sequence, chunk), logits in zip(chunks.items(), outputs, strict=True):
        draft, is_on_host = drafts.get(sequence, []), isinstance(logits, np.ndarray)
        if chunk.num_logits != len(draft) + 1 or (
            is_on_host and not can_sample_on_host(sequence.job)
        ):
            continue
        # A grammar that cannot go on fails again, for that sequence alone.
        with suppress(JobRefused):
            end = chunk.start + len(chunk.tokens) - len(draft)
            own = sequence.sample_requests(end, draft, logits.shape[1])
            if own and is_on_host:
                results[sequence] = map(sample_on_host, logits, own)
            elif own:
                requests[sequence] = own
                rows.append(logits)
    if rows:
        joined = [each for own in requests.values() for each in own]
        sampled = iter(sample_batch(array_module(rows[0]).cat(rows), joined))
        results |= {each: iter(list(islice(sampled, len(own)))) for each, own in requests.items()}
    return results
