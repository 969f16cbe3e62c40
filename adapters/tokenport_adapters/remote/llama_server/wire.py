"""The replies of llama-server."""

import math

from msgspec import Struct

from tokenport_adapters.protocol import Alternatives, Logprob


class _Candidate(Struct):
    id: int
    logprob: float


class Position(_Candidate):
    top_logprobs: list[_Candidate]

    @property
    def top(self) -> Alternatives:
        return [(each.id, _exact(each.logprob)) for each in self.top_logprobs]


class _Timings(Struct, frozen=True):
    cache_n: int | None = None


class Completion(Struct):
    tokens: list[int]
    timings: _Timings = _Timings()
    completion_probabilities: list[Position] = []


class _Settings(Struct):
    n_ctx: int


class Properties(Struct):
    default_generation_settings: _Settings
    total_slots: int
    model_path: str = ""


def logprob(position: Position, count: int) -> Logprob:
    top = position.top
    rank = next((at for at, (_, value) in enumerate(top, 1) if value == position.logprob), 0)
    return Logprob(_exact(position.logprob), rank, top[:count])


def _exact(logprob: float) -> float:
    """The server takes the logarithm of a float32, and writes the lowest float where that is 0."""
    return -math.inf if logprob < -1e38 else logprob
