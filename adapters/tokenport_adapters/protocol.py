"""The types that pass between the gateway and an engine: token ids and numbers, never text."""

from collections.abc import AsyncGenerator, Sequence
from contextvars import ContextVar
from functools import lru_cache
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
    "MediaKind",
    "Pooling",
    "PoolingMode",
    "RoutedExperts",
    "Sampling",
    "Scoring",
    "Speech",
    "State",
    "Status",
    "Step",
    "Task",
    "TensorName",
    "TensorPart",
    "TensorRequest",
    "TimestampRules",
    "VideoFrames",
    "trace_headers",
]

LogprobsMode = Literal["raw", "temperature", "processed"]
MediaKind = Literal["image", "audio", "video"]
FinishReason = Literal["stop", "length"]
PoolingMode = Literal["mean", "cls", "last", "max"]
Task = Literal["generate", "embed", "transcribe"]
State = Literal["loading", "ready", "draining", "down"]
TensorName = Literal["scores", "logits", "hidden_states", "attentions"]
Alternatives = Sequence[tuple[int, float]]
"""Token ids with their logprobs, most likely first."""

trace_headers: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("trace_headers", default=())
"""The current request's `x-request-id` and trace context, for an engine to send to its server."""


class Sampling(Struct, frozen=True, omit_defaults=True, weakref=True):
    """A job's sampling parameters, in the order applied. Each default is the neutral value."""

    guidance_scale: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    forced_decoder_ids: tuple[tuple[int, int], ...] = ()
    """Pairs of a position, which counts the prompt, and the token forced there."""
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    """Banned token sequences which, unlike `bad_words`, may begin in the prompt."""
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
    """Pairs of a logits processor's name in the config and its arguments as JSON."""
    penalty_alpha: float = 0.0
    """The degeneration penalty of contrastive search.

    Above 0, contrastive search among the `top_k` tokens replaces the temperature and the filters.
    """
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    remove_invalid_values: bool = False
    """Whether NaN and infinite logits are made finite. That comes before all the rest."""


class Scoring(Struct, frozen=True):
    """A request for prompt logprobs, from position `start` (1 or more) on."""

    start: int = 1
    top: int = 0
    """How many top logprobs to report at each prompt position."""
    temperature: float = 1.0
    next: int = 0
    """How many of the likeliest tokens after the prompt to report."""
    ranks: bool = False
    """Whether each token's exact rank is wanted, and not only whether it is 1."""
    for_beam: bool = False
    """Whether an engine that has all the logprobs may give `Step.row` in place of `Step.next`."""
    chosen: tuple[tuple[int, ...], ...] = ()
    """Further ids to score: a row for each position from `start` on, or one row for them all."""
    search_id: int = 0
    """A number that the calls of one beam search share, by which an engine may keep their cache."""

    def chosen_between(self, first: int, end: int) -> Sequence[tuple[int, ...]]:
        """Return a row of chosen ids for each of these prompt positions, or no rows."""
        if len(self.chosen) > 1:
            return self.chosen[first - self.start : end - self.start]
        return self.chosen * (end - first)


class Grammar(Struct, frozen=True):
    """A structured-output constraint. An end token is allowed only where it is complete."""

    lark: str
    """The grammar in llguidance's Lark dialect, already known to compile."""
    field: str
    """The request field that the grammar came from."""
    schemas: tuple[str, ...] | None = ()
    """The JSON schemas inside the grammar, as text; None if they are not known."""


class VideoFrames(Struct, frozen=True):
    """A video's length and frame size, and the frames that were taken of it."""

    total: int
    fps: float
    seconds: float
    width: int
    height: int
    indices: tuple[int, ...] = ()


class Media(Struct, frozen=True):
    """A multimodal input, for which `prompt[start:end]` stands."""

    kind: MediaKind
    content_type: str
    data: bytes
    """An image's file, a sound's mono samples as little-endian float32, or a video's RGB frames."""
    digest: str
    placeholder: int
    """The single token that the chat template wrote for this input."""
    start: int
    end: int
    video: VideoFrames | None = None
    options: str = ""
    """Any settings of the model's processor that differ for this input, as JSON."""
    adds_text: bool = False
    """Whether the processor also wrote text for it, before `start` or after `end`."""


class Pooling(Struct, frozen=True):
    """A request for the prompt's embedding, not normalised, in place of generated tokens."""

    mode: PoolingMode
    is_own: bool
    """Whether the model's own files name this mode, so that a server would use it by default."""
    skip: int = 0
    """How many leading tokens, those of an instruction, are left out of the pooling."""
    before_dense: bool = False
    """Whether Dense layers follow, of which a vector's width cannot tell if it has been through."""


class TensorRequest(Struct, frozen=True):
    """A request for the model's own tensors. Layers are numbered as in transformers' outputs."""

    scores: bool = False
    logits: bool = False
    hidden_layers: tuple[int, ...] = ()
    attention_layers: tuple[int, ...] = ()
    prompt_rows: bool = False
    """Whether scores and logits are those of the scored prompt, and not of the sampled tokens."""

    @property
    def has_layers(self) -> bool:
        return bool(self.hidden_layers or self.attention_layers)


class TensorPart(Struct, frozen=True):
    """A tensor's rows for some tokens, from position `start` on. Tokens are the last axis but one.

    Scores and logits are (tokens, vocabulary), hidden states (layers, tokens, width), and
    attentions (layers, heads, tokens, all tokens so far).
    """

    name: TensorName
    start: int
    shape: tuple[int, ...]
    data: bytes
    """Little-endian float32."""

    @property
    def end(self) -> int:
        return self.start + self.shape[-2]


class TimestampRules(Struct, frozen=True):
    """Whisper's rules for where timestamp tokens, which end its vocabulary, may and must come."""

    first_id: int
    """The id of time 0. The token before it, which turns timestamps off, is banned."""
    latest_start: int | None = None
    """How many ids past `first_id` the first timestamp may be."""


class Speech(Struct, frozen=True):
    """A speech model's encoder input: one window of a recording."""

    features: bytes
    """The window's log-mel spectrogram, bins by frames, as little-endian float32."""
    digest: str
    """The hash of the whole recording."""
    start: int
    """The frame of the recording at which the window starts."""
    tokens: int
    """How many prompt tokens the whole recording counts as."""
    timestamps: TimestampRules | None = None


# Thousands of sequences have the same few end tokens.
_shared_set = lru_cache(maxsize=64)(frozenset[int])


class Job(Struct, frozen=True, omit_defaults=True):
    """One sequence for an engine to run. Every value is already validated and resolved."""

    prompt: list[int]
    max_tokens: int
    """The limit on the length of the whole output, `output` included."""
    output: tuple[int, ...] = ()
    """The output ids that were already delivered, when a sequence is resumed."""
    sampling: Sampling = Sampling()
    grammar: Grammar | None = None
    media: tuple[Media, ...] = ()
    pooling: Pooling | None = None
    encoder: tuple[int, ...] = ()
    """An encoder-decoder model's input. `prompt` is then the decoder's, from its start token."""
    speech: Speech | None = None
    """A speech model's input. `prompt` is then the decoder's."""
    negative_prompt: tuple[int, ...] = ()
    lora: str = ""
    """The key of a LoRA adapter that the engine was given; empty for the base model."""
    seed: int = 0
    """A 64-bit sampling seed, particular to this prompt and choice."""
    seeded: bool = False
    """Whether the caller chose the seed, and so expects the output to repeat."""
    eos_ids: tuple[int, ...] = ()
    has_own_eos: bool = True
    """Whether `eos_ids` are the model's, at which a server might stop by itself."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many top logprobs each sampled token gets; None if not even its own is wanted."""
    logprobs_mode: LogprobsMode = "raw"
    scoring: Scoring | None = None
    cache_salt: str = ""
    priority: int = 0
    needs_ids: bool = False
    """Whether steps must hold ids even without logprobs. If not, text and a count will do."""
    at_once: bool = False
    """A hint that the engine may reply once, at the end, instead of streaming."""
    max_delay: float = 0.0
    """Seconds for which tokens after the first may be held under load, to be sent together."""
    stop_hints: tuple[str, ...] = ()
    """Some of the stop strings, after which an engine that cannot stream may end its text."""
    chosen_ids: tuple[int, ...] = ()
    """Further ids whose logprobs each sampled token gets, in `logprobs_mode`."""
    with_masks: bool = False
    """Whether `Step.masks` is wanted."""
    experts_from: int | None = None
    """The first position whose routed experts are wanted, if any are."""
    tensors: TensorRequest | None = None

    @property
    def cache_key(self) -> str:
        """The prefix cache's key: jobs may share a cached prefix only if theirs are equal.

        Token ids alone are not enough. Two different images, for example, have the same ids.
        """
        if self.speech:
            return f"{self.lora}:{self.speech.digest}@{self.speech.start}:{self.cache_salt}"
        images = "".join(each.digest for each in self.media)
        return f"{self.lora}:{images}:{self.encoder}:{self.cache_salt}"

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length as usage counts it, without a decoder's start token."""
        if self.speech:
            return len(self.prompt) + self.speech.tokens
        return len(self.prompt) + max(len(self.encoder) - 1, 0)

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end this sequence."""
        return _shared_set((*self.stop_token_ids, *(() if self.ignore_eos else self.eos_ids)))


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """One token's logprob, rank and top alternatives. Rank 1 is the likeliest, 0 unknown."""

    value: float
    rank: int
    top: Alternatives
    chosen: Sequence[tuple[int, float]] = ()
    """The ids that the job chose for this position, in its order, with their logprobs."""


class RoutedExperts(Struct, frozen=True):
    """The experts that a mixture-of-experts model sent some tokens to, from position `start` on."""

    start: int
    layers: int
    per_token: int
    data: bytes
    """Little-endian int32, shaped (tokens, layers, per_token). A dense layer has zeros."""


class Step(Struct, frozen=True, omit_defaults=True, gc=False):
    """An update on a sequence. All prompt logprobs come before, or with, the first sampled id."""

    ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    scores: tuple[Logprob, ...] = ()
    """Prompt logprobs, as `Job.scoring` asked for them."""
    next: Alternatives | None = None
    """The likeliest tokens after the prompt, as `Scoring.next` asked for them."""
    finish: FinishReason | None = None
    queued: bool = False
    """Whether the sequence is waiting inside the engine. Timeouts pause until its next step."""
    cached: int | None = None
    """How many tokens were found in the prefix cache. Only a job's first report counts."""
    text: str = ""
    """The text of `count` tokens, from an engine that cannot give their ids."""
    count: int = 0
    embedding: bytes = b""
    """The embedding as little-endian float32. It comes in the step that has `finish`."""
    row: bytes = b""
    """The next token's logprobs over the whole vocabulary, as little-endian float32."""
    masks: tuple[bytes, ...] = ()
    """For each id, all the ids that could have been sampled, ascending, as little-endian int32."""
    experts: RoutedExperts | None = None
    """The experts of the tokens read since the last step with ids. Some may come a second time."""
    tensors: tuple[TensorPart, ...] = ()
    """Parts of `Job.tensors`, in a step with ids or `finish`. Some may come a second time."""
    drafted: int = 0
    accepted: int = 0
    """How many draft tokens were checked since the last step, and how many of them were right."""


class EngineInfo(Struct, frozen=True):
    """Facts about an engine and its model, known once the model is loaded."""

    context_length: int
    vocab_size: int
    precision: str
    weight_version: str = "0"
    sample_pieces: tuple[tuple[int, bytes], ...] = ()
    """Some ids with their bytes, so that the gateway can notice another vocabulary."""
    vocabulary_file: str | None = None
    """A GGUF file that can stand in when the model has no tokenizer files."""
    max_concurrency: int | None = None
    """The most sequences to give the engine at once, unless the config says otherwise."""
    takes_images: bool = False
    decoder_start: int | None = None
    """For an encoder-decoder model, the token with which its decoder begins."""
    cache_slots: int | None = None
    """For how many sequences the engine can cache a prefix, if that number is small."""
    architecture: str = ""
    """A description of the model's shape, equal for all checkpoints of one model."""
    device: str | None = None
    """Where the model runs, such as "cpu" or "cuda:0 (NVIDIA L4)", if the engine knows."""
    routes_experts: bool = False
    """Whether it can tell which experts each token was routed to."""
    hidden_shape: tuple[int, int] | None = None
    """The number of hidden states and their width, if the engine can give them."""
    attention_shape: tuple[int, int] | None = None
    """The number of attention layers and their heads, if the engine can give their weights."""
    speech_features: int = 0
    """For a speech model, how many numbers one window's spectrogram has."""
    has_dense: bool = False
    """Whether an embedding model's file holds Dense layers, which its states have been through."""
    takes_audio: bool = False
    takes_video: bool = False


class Status(Struct, frozen=True):
    """An engine's state, and the reason for it."""

    state: State
    reason: str | None = None


class Codec(Protocol):
    """The gateway's vocabulary, for checking a server's, and for a server that takes only text."""

    vocab_size: int
    context_length: int | None
    """The context length in the model's own files, for a server that does not report one."""
    has_vision: bool

    def piece(self, token: int) -> bytes:
        """Return the token's bytes."""

    def is_control(self, token: int) -> bool: ...

    def encode(self, text: str) -> list[int]: ...

    def prompt_text(self, ids: list[int]) -> str | None:
        """Return a text that encodes, with special tokens, to exactly these ids, or None."""


class Engine(Protocol):
    """One replica of a model."""

    local: bool
    """Whether the gateway owns the engine, and so is not ready without it."""
    status: Status
    capabilities: frozenset[str]
    """The features that the engine implements exactly; until it has been up, all that it might."""
    info: EngineInfo | None
    """The loaded model's facts: None until the engine is first ready, and kept while it is down."""

    async def start(self, codec: Codec | None) -> None:
        """Load the model. Raise `LoadError` if waiting would not help.

        Only a local engine can be started without a codec, when its model file holds the
        vocabulary. `start` is then called again, with the codec.
        """

    def out_of_range(self, job: Job) -> dict[str, str]:
        """Return the supported fields whose values in this job it cannot take, with the reasons."""

    async def close(self) -> None: ...

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield steps up to one with `finish`, or raise `EngineError`.

        Closing the generator aborts the sequence.
        """
