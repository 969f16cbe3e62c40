"""Joins a session's traces into sequences to train on."""

from itertools import pairwise

import numpy as np
from msgspec import Struct

from tokenport.sessions.records import ID_BYTES, Trace
from tokenport.sessions.session_log import SessionLog, unpack_ids


class SampledSpan(Struct):
    """Tokens in the loss that one call sampled from one version of the weights."""

    start: int
    end: int
    weight_version: str
    model: str
    trace: int
    """Its index among the session's traces."""


class Trajectory(Struct):
    token_ids: list[int]
    loss_mask: list[int]
    """1 for a sampled token that is in this trajectory's loss, and so in no other's."""
    logprobs: list[float]
    """0 where the mask is."""
    weight_versions: list[str]
    """The versions that sampled the tokens in the loss, in order."""
    spans: list[SampledSpan]
    finish_reason: str
    """That of its last trace."""
    model: str
    """The model whose vocabulary the ids are in. The spans name any adapters."""


def chains(session: SessionLog) -> list[list[int]]:
    """Return each trajectory's own traces. Only the first to extend a trace goes on with its."""
    result: list[list[int]] = []
    by_tip: dict[int, list[int]] = {}
    for index, trace in enumerate(session.traces):
        if (chain := by_tip.pop(trace.parent, None)) is None:
            result.append(chain := [])
        chain.append(index)
        by_tip[index] = chain
    return result


def trajectory(session: SessionLog, chain: list[int]) -> Trajectory:
    last = session.traces[chain[-1]]
    mask, logprobs, spans = np.zeros(last.length, int), np.zeros(last.length), []
    for index in chain:
        trace = session.traces[index]
        start = trace.length - len(trace.completion) // ID_BYTES
        mask[start : trace.length], logprobs[start : trace.length] = 1, logprobs_of(trace)
        spans += [
            SampledSpan(start + begin, start + end, version, trace.model, index)
            for (_, begin), (version, end) in pairwise([("", 0), *trace.versions])
            if begin < end
        ]
    ids = session.prompt_of(chain[-1]) + unpack_ids(last.completion)
    versions = list(dict.fromkeys(span.weight_version for span in spans))
    return Trajectory(
        ids, mask.tolist(), logprobs.tolist(), versions, spans, last.finish_reason, last.base_model
    )


def logprobs_of(trace: Trace) -> list[float]:
    values: list[float] = np.frombuffer(trace.logprobs, "<f8").tolist()
    return values
