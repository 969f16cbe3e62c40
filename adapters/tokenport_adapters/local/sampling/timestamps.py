"""Whisper's rules for timestamp tokens. They depend only on the output, so a job can resume."""

import math

from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.protocol import TimestampRules


def apply_timestamp_rules(
    scores: Array, rules: TimestampRules, text_ids: int, output: list[int]
) -> None:
    """Ban, in place, whatever would not give segments of the form: start time, text, end time.

    The ids below `text_ids` are text.
    """
    zero = rules.first_id
    scores[zero - 1] = -math.inf
    if not output:
        scores[:zero] = -math.inf
        if rules.latest_start is not None:
            scores[zero + rules.latest_start + 1 :] = -math.inf
    elif output[-1] < zero:
        # A segment ends later than it starts.
        start = next(token for token in reversed(output) if token >= zero)
        scores[zero : start + 1] = -math.inf
    elif len(output) > 1 and output[-2] < zero:
        # A segment has ended. The next may start at that very time.
        scores[:text_ids] = -math.inf
        scores[zero : output[-1]] = -math.inf
    else:
        scores[zero:] = -math.inf
    # A time's probability is spread over its neighbours, so the times compete with text as one.
    xp = array_module(scores)
    if (best := float(scores.max())) > -math.inf:
        weights = xp.exp(scores - best)
        if weights[zero:].sum() > weights[:zero].max():
            scores[:zero] = -math.inf
