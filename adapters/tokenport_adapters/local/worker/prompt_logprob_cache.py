"""A cache of prompt logprobs, so that a later prompt with the same prefix need not compute them."""

from collections.abc import Iterable

from tokenport_adapters.protocol import Job, Logprob, Scoring

# The config can allow the whole vocabulary for each token, which would outweigh the cache.
_MAX_TOP_LOGPROBS = 20


def common_prefix(first: list[int], second: list[int]) -> int:
    """Return the length of the lists' common prefix, by binary search."""
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        if first[same:middle] == second[same:middle]:
            same = middle
        else:
            most = middle - 1
    return same


class PromptLogprobCache:
    """The logprobs computed so far for one prompt.

    It records all that its entries depend on, so no change to the KV cache can make it stale.
    """

    def __init__(self, job: Job) -> None:
        scoring = job.scoring or Scoring(start=len(job.prompt))
        self.entries: list[Logprob] = []
        self._prompt, self._start = job.prompt, scoring.start
        self._conditions = job.cache_key, scoring.temperature, job.sampling.remove_invalid_values
        self._top_requested, self._top_stored = scoring.top, min(scoring.top, _MAX_TOP_LOGPROBS)
        # Logits and the logprobs of chosen ids are not kept, so no cache can answer for them.
        self._can_reuse = not (scoring.chosen or (job.tensors and job.tensors.prompt_rows))

    @property
    def end(self) -> int:
        """The first prompt position that has no logprob yet."""
        return self._start + len(self.entries)

    def add(self, entries: list[Logprob]) -> None:
        self.entries += _with_alternatives(entries, self._top_stored)

    def expected_end_from(self, other: "PromptLogprobCache") -> int:
        """Return the `end` that this cache could reach from `other`, once that is complete."""
        suits = other._conditions == self._conditions and other._top_stored >= self._top_requested
        if not (suits and self._can_reuse) or not other._start <= self.end < len(self._prompt):
            return self.end
        return max(self.end, common_prefix(self._prompt, other._prompt))

    def available_end(self, others: Iterable["PromptLogprobCache"]) -> int:
        """Return the `end` that this cache can reach now, from the best of `others`."""
        return max([self.end, *map(self._available_end_from, others)])

    def fill_from(self, others: Iterable["PromptLogprobCache"]) -> list[Logprob]:
        """Copy entries from the best of `others`, and return the new ones."""
        best = max(others, key=self._available_end_from, default=self)
        if (end := self._available_end_from(best)) <= self.end:
            return []
        found = best.entries[self.end - best._start : end - best._start]
        self.entries += (found := _with_alternatives(found, self._top_requested))
        return found

    def _available_end_from(self, other: "PromptLogprobCache") -> int:
        return min(self.expected_end_from(other), other.end)


def _with_alternatives(entries: list[Logprob], count: int) -> list[Logprob]:
    return [
        Logprob(each.value, each.rank, each.top[:count])
        if each.chosen or len(each.top) > count
        else each
        for each in entries
    ]
