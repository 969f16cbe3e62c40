"""Remembers which prefixes a replica was sent, since its cache probably still holds them."""

from bisect import bisect_left
from collections import OrderedDict

from tokenport_adapters.protocol import Job

_BLOCK_TOKENS = 16
_LONGEST_PREFIX = 1024 * _BLOCK_TOKENS
_MOST_BLOCKS = 32_768


def block_hashes(job: Job) -> list[int]:
    """One for each whole block, covering all before it. A collision costs only a cache miss."""
    hashes, chain = [], hash(job.cache_key)
    tokens = iter(job.prompt[:_LONGEST_PREFIX])
    for block in zip(*[tokens] * _BLOCK_TOKENS, strict=False):
        hashes.append(chain := hash((chain, block)))
    return hashes


class PrefixIndex:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, hashes: list[int]) -> int:
        """How many leading blocks it has."""
        return bisect_left(hashes, True, key=lambda block: block not in self._blocks)

    def add(self, hashes: list[int]) -> None:
        # Backwards, so that a prefix is forgotten from its end, as `match` relies on.
        for block in reversed(hashes):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
