"""Prefix affinity: remembers the prompts that a replica's prefix cache probably still holds."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import accumulate, count
from operator import xor

from tokenport_adapters.protocol import Job

_BLOCK_TOKENS = 16
_LONGEST_PREFIX = 1024 * _BLOCK_TOKENS
_MOST_BLOCKS = 32_768


def block_hashes(job: Job) -> list[int]:
    """Hash each whole block of a prompt with all before it. A collision costs only a cache miss."""
    tokens = iter(job.prompt[:_LONGEST_PREFIX])
    # With no loop in Python, this is as quick as finding the same blocks in a cache would be.
    blocks = zip(count(), *[tokens] * _BLOCK_TOKENS)
    return list(accumulate(map(hash, blocks), xor, initial=hash(job.cache_key)))[1:]


class PrefixIndex:
    """The block hashes last sent to one replica. The least recently used are evicted."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, hashes: list[int]) -> int:
        """Return how many of a prompt's leading blocks are in the index."""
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
