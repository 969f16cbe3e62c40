"""Checks and gathers what a trainer asks for beside logprobs: sampling masks and routed experts."""

from typing import Self

from msgspec.structs import replace

from tokenport.config.schema import Limits
from tokenport.errors import ApiError, over_limit
from tokenport.generation.delta import Delta
from tokenport_adapters.protocol import Job, RoutedExperts, Step

_INT_BYTES = 4


class TrainingExtras:
    """The extras of one sequence."""

    def __init__(self, job: Job, limits: Limits) -> None:
        self._job, self._limit = job, limits.max_logprob_entries
        self._mask_ids = self._tokens = 0
        self._first: RoutedExperts | None = None
        self._rows = bytearray()

    @classmethod
    def of(cls, job: Job, limits: Limits) -> Self | None:
        return cls(job, limits) if job.with_masks or job.experts_from is not None else None

    def add(self, step: Step, delta: Delta) -> None:
        self._tokens += delta.count
        self._mask_ids += sum(map(len, delta.masks)) // _INT_BYTES
        if self._mask_ids > self._limit:
            what = f"The sampling masks of one choice have {self._mask_ids} ids or more"
            raise over_limit(what, "max_logprob_entries", self._limit, "return_sampling_mask")
        if (new := step.experts) and self._job.experts_from is not None:
            self._first = self._first or new
            # An engine that reads tokens again gives their experts again. The first ones count.
            known = len(self._rows) + (self._job.experts_from - new.start) * _row_bytes(new)
            if known < 0:
                raise _incomplete()
            self._rows += new.data[known:]

    def experts(self) -> RoutedExperts | None:
        """Return a row for each token but the last, which no pass has read."""
        if not (self._first and self._tokens) or (start := self._job.experts_from) is None:
            return None
        size = (len(self._job.prompt) + self._tokens - 1 - start) * _row_bytes(self._first)
        if len(self._rows) < size:
            raise _incomplete()
        return replace(self._first, start=start, data=bytes(self._rows[:size]))


def _row_bytes(experts: RoutedExperts) -> int:
    return experts.layers * experts.per_token * _INT_BYTES


def _incomplete() -> ApiError:
    return ApiError("The engine left out some tokens' experts.", code="engine_error", status=502)
