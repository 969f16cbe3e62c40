"""What passes between the gateway and an engine: token ids and numbers, never text."""

from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from msgspec import Struct

LogprobsMode = Literal["raw", "temperature", "processed"]
FinishReason = Literal["stop", "length"]
State = Literal["loading", "ready", "draining", "down"]
Alternatives = list[tuple[int, float]]
"""Token ids with their logprobs, most likely first."""


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to choose a token, in the order applied. Each default is the neutral value."""

    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0


class Scoring(Struct, frozen=True):
    """Asks for the logprobs of the prompt's own tokens, from position `start` (1 or more) on."""

    start: int = 1
    top: int = 0
    temperature: float = 1.0
    next: int = 0
    """How many of the likeliest tokens after the prompt to report."""


class Job(Struct, frozen=True, omit_defaults=True):
    """One sequence for an engine to run. Every value is already validated and resolved."""

    prompt: list[int]
    max_tokens: int
    """The whole output's limit, `output` included."""
    output: tuple[int, ...] = ()
    """Ids already delivered, when a sequence is resumed."""
    sampling: Sampling = Sampling()
    seed: int = 0
    """64 bits, particular to this prompt and choice."""
    seeded: bool = False
    """Whether the caller chose the seed, and so expects the output to repeat."""
    eos_ids: tuple[int, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Alternatives for each sampled token; None when not even its own logprob is wanted."""
    logprobs_mode: LogprobsMode = "raw"
    scoring: Scoring | None = None
    cache_salt: str = ""
    priority: int = 0

    def ends_at(self, token: int) -> bool:
        return token in self.stop_token_ids or (token in self.eos_ids and not self.ignore_eos)


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """One token's place in the distribution at its position. Rank 1 is the likeliest."""

    value: float
    rank: int
    top: Alternatives


class Step(Struct, frozen=True, omit_defaults=True, gc=False):
    """A sequence's progress. All prompt scores come before, or with, the first sampled id."""

    ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    scores: tuple[Logprob, ...] = ()
    next: Alternatives | None = None
    finish: FinishReason | None = None
    queued: bool = False
    """The sequence waits inside the engine. Deadlines rest until its next step."""
    cached: int = 0
    """Tokens that were found in the prefix cache."""


class EngineInfo(Struct, frozen=True):
    """What an engine knows once it has its model."""

    context_length: int
    vocab_size: int
    precision: str
    capabilities: frozenset[str]
    weight_version: str = "0"
    sample_pieces: tuple[tuple[int, bytes], ...] = ()
    """Some ids with their bytes, so that the gateway can notice another vocabulary."""
    vocabulary_file: str | None = None
    """A GGUF file that can stand in when the model has no tokenizer files."""


class Status(Struct, frozen=True):
    state: State
    reason: str | None = None


class Engine(Protocol):
    """One replica of a model."""

    local: bool
    """Whether the gateway owns it, and so is not ready without it."""
    status: Status
    info: EngineInfo | None
    """None until the engine was ready once; kept while it is down."""

    async def start(self) -> None:
        """Loads the model, or raises `LoadError` if waiting would not help."""

    async def close(self) -> None: ...

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yields steps up to one with `finish`, or raises `EngineError`. Closing it cancels."""
