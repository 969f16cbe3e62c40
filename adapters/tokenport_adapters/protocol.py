"""What passes between the gateway and an engine: token ids and numbers, never text."""

from collections.abc import AsyncGenerator, Sequence
from contextvars import ContextVar
from typing import Literal, Protocol

from msgspec import Struct

__all__ = [
    "Alternatives",
    "Codec",
    "Engine",
    "EngineInfo",
    "FinishReason",
    "Grammar",
    "Job",
    "Logprob",
    "LogprobsMode",
    "Media",
    "Pooling",
    "PoolingMode",
    "Sampling",
    "Scoring",
    "State",
    "Status",
    "Step",
    "Task",
    "trace_headers",
]

LogprobsMode = Literal["raw", "temperature", "processed"]
FinishReason = Literal["stop", "length"]
PoolingMode = Literal["mean", "cls", "last", "max"]
Task = Literal["generate", "embed"]
State = Literal["loading", "ready", "draining", "down"]
Alternatives = Sequence[tuple[int, float]]
"""Token ids with their logprobs, most likely first."""

trace_headers: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("trace_headers", default=())
"""The current request's `x-request-id` and trace context, for an engine to send to its server."""


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to choose a token, in the order applied. Each default is the neutral value."""

    guidance_scale: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    forced_decoder_ids: tuple[tuple[int, int], ...] = ()
    """Each a position, which counts the prompt, and its token."""
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    """Unlike one of `bad_words`, such a word may begin in the prompt."""
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    encoder_repetition_penalty: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    exponential_decay_length_penalty: tuple[int, float] | None = None
    logits_processors: tuple[tuple[str, str], ...] = ()
    """Each a name from the config, and its arguments as JSON."""
    penalty_alpha: float = 0.0
    """Above 0, contrastive search among `top_k` tokens takes the place of what follows."""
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
    ranks: bool = False
    """Whether every rank is wanted, and not only whether it is 1."""
    for_beam: bool = False
    """Whether the engine may give `Step.row` in place of `next`, if it has all the logprobs."""


class Grammar(Struct, frozen=True):
    """What the output must match. An end token is allowed just where it is complete."""

    lark: str
    """In llguidance's dialect, and known to compile."""
    field: str
    """The request field that it came from."""
    schemas: tuple[str, ...] | None = ()
    """The JSON schemas inside it, as text; None if they are not known."""


class Media(Struct, frozen=True):
    """An image, or in time another kind, for which the tokens `prompt[start:end]` stand."""

    kind: Literal["image"]
    content_type: str
    data: bytes
    digest: str
    placeholder: int
    """The one token that the chat template wrote there."""
    start: int
    end: int


class Pooling(Struct, frozen=True):
    """Asks for the prompt's embedding, not normalised, in place of any token."""

    mode: PoolingMode
    is_own: bool
    """Whether the model's own files say so too, and so a server would pool alike by itself."""


class Job(Struct, frozen=True, omit_defaults=True):
    """One sequence for an engine to run. Every value is already validated and resolved."""

    prompt: list[int]
    max_tokens: int
    """The whole output's limit, `output` included."""
    output: tuple[int, ...] = ()
    """Ids already delivered, when a sequence is resumed."""
    sampling: Sampling = Sampling()
    grammar: Grammar | None = None
    media: tuple[Media, ...] = ()
    pooling: Pooling | None = None
    encoder: tuple[int, ...] = ()
    """An encoder-decoder model's input. `prompt` is then the decoder's, from its start token."""
    negative_prompt: tuple[int, ...] = ()
    lora: str = ""
    """The key of an adapter that the engine was given."""
    seed: int = 0
    """64 bits, particular to this prompt and choice."""
    seeded: bool = False
    """Whether the caller chose the seed, and so expects the output to repeat."""
    eos_ids: tuple[int, ...] = ()
    has_own_eos: bool = True
    """Whether `eos_ids` are the model's, at which a server might stop by itself."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Alternatives for each sampled token; None when not even its own logprob is wanted."""
    logprobs_mode: LogprobsMode = "raw"
    scoring: Scoring | None = None
    cache_salt: str = ""
    priority: int = 0
    needs_ids: bool = False
    """Whether steps must hold ids even without logprobs. If not, text and a count will do."""
    at_once: bool = False
    """A hint that one reply at the end is as good as a stream."""
    max_delay: float = 0.0
    """Seconds for which tokens after the first may be held under load, to come together."""

    @property
    def cache_key(self) -> str:
        """Jobs may share a cached prefix only if these are equal: two images have the same ids."""
        images = "".join(each.digest for each in self.media)
        return f"{self.lora}:{images}:{self.encoder}:{self.cache_salt}"

    @property
    def prompt_tokens(self) -> int:
        """As usage counts them, without a decoder's start token."""
        return len(self.prompt) + max(len(self.encoder) - 1, 0)

    @property
    def end_ids(self) -> frozenset[int]:
        return frozenset(self.stop_token_ids).union(() if self.ignore_eos else self.eos_ids)


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """One token's place in the distribution at its position. Rank 1 is the likeliest, 0 unknown."""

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
    cached: int | None = None
    """Tokens that were found in the prefix cache. Only a job's first report counts."""
    text: str = ""
    """In place of ids, from an engine that has none: the text of `count` tokens."""
    count: int = 0
    embedding: bytes = b""
    """Little-endian float32, with `finish`."""
    row: bytes = b""
    """The next token's logprobs over the whole vocabulary, in the same form."""


class EngineInfo(Struct, frozen=True):
    """What an engine knows once it has its model."""

    context_length: int
    vocab_size: int
    precision: str
    weight_version: str = "0"
    sample_pieces: tuple[tuple[int, bytes], ...] = ()
    """Some ids with their bytes, so that the gateway can notice another vocabulary."""
    vocabulary_file: str | None = None
    """A GGUF file that can stand in when the model has no tokenizer files."""
    max_concurrency: int | None = None
    """The most sequences that it should be given at once, unless the config says otherwise."""
    takes_images: bool = False
    decoder_start: int | None = None
    """For an encoder-decoder model, the token with which its decoder begins."""
    cache_slots: int | None = None
    """For how many sequences it can keep a prefix, if that is few."""
    architecture: str = ""
    """Equal for all weights of one model."""


class Status(Struct, frozen=True):
    state: State
    reason: str | None = None


class Codec(Protocol):
    """The gateway's vocabulary, for checking a server's, and for a server that takes only text."""

    vocab_size: int
    context_length: int | None
    """What the model's own files say, for a server that does not."""
    has_vision: bool

    def piece(self, token: int) -> bytes: ...

    def is_control(self, token: int) -> bool: ...

    def encode(self, text: str) -> list[int]: ...

    def prompt_text(self, ids: list[int]) -> str | None:
        """A text that the tokenizer, with its special tokens, turns into exactly these ids."""


class Engine(Protocol):
    """One replica of a model."""

    local: bool
    """Whether the gateway owns it, and so is not ready without it."""
    status: Status
    capabilities: frozenset[str]
    """What it does exactly. Until it has been up, the most that it may turn out to do."""
    info: EngineInfo | None
    """None until the engine was ready once; kept while it is down."""

    async def start(self, codec: Codec | None) -> None:
        """Loads the model, or raises `LoadError` if waiting would not help.

        Only a local engine can be started without a codec, when its file holds the vocabulary.
        This is then called again, with the codec.
        """

    def out_of_range(self, job: Job) -> dict[str, str]:
        """The fields that it has, but not for this job's values, each with the reason."""

    async def close(self) -> None: ...

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yields steps up to one with `finish`, or raises `EngineError`. Closing it cancels."""
