"""The schema of the config. `yaml_file.py` reads it from YAML."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tokenport.config.reply_formats import ReasoningParser, ToolParser
from tokenport.config.value_types import (
    Host,
    ImportPath,
    Label,
    LoraName,
    Origin,
    Secret,
    StoreUrl,
    Text,
)
from tokenport.params.field_types import TokenIds
from tokenport.params.sampling_fields import SamplingFields
from tokenport.params.validation import Fields, refusal
from tokenport_adapters.protocol import PoolingMode, Task
from tokenport_adapters.registry import default_engine


class Limits(Fields):
    """The gateway's limits on the size and duration of requests. Times are in seconds."""

    max_header_bytes: int = Field(2**16, ge=1024)
    max_body_bytes: PositiveInt = 32 * 2**20
    request_read_timeout: PositiveFloat = 60.0
    """How long a client may take to send a request's headers, and then each MiB of its body."""
    max_json_depth: int = Field(64, ge=8, le=256)
    max_json_values: PositiveInt = 4_000_000
    max_json_objects: PositiveInt = 300_000
    """The most objects, arrays and strings in a body, keys included."""
    max_text_chars: PositiveInt = 4_000_000
    max_text_tokens: PositiveInt = 500_000
    """The most tokens in a text that need not fit the context, unless the context is longer."""
    max_request_tokens: PositiveInt = 4_000_000
    max_preprocess_seconds: PositiveFloat = 10.0
    """The most CPU time for templating and tokenising one request."""
    max_turns_with_ids: PositiveInt = 256
    """The most messages with `token_ids` in a conversation. The template runs once for each."""
    max_grammar_chars: PositiveInt = 200_000
    max_images: PositiveInt = 16
    max_image_bytes: PositiveInt = 20 * 2**20
    max_image_pixels: int = Field(25_000_000, gt=0, le=150_000_000)
    image_timeout: PositiveFloat = 10.0
    max_audios: PositiveInt = 16
    max_audio_bytes: PositiveInt = 25 * 2**20
    max_audio_seconds: PositiveFloat = 1800.0
    audio_timeout: PositiveFloat = 30.0
    max_videos: PositiveInt = 4
    max_video_bytes: PositiveInt = 100 * 2**20
    max_video_seconds: PositiveFloat = 1800.0
    max_video_frames: PositiveInt = 768
    """The most frames that the model's processor may take of one video."""
    max_video_pixels: int = Field(150_000_000, gt=0, le=1_000_000_000)
    """The most pixels in all the frames that are taken of a request's videos."""
    video_timeout: PositiveFloat = 60.0
    max_sequences: PositiveInt = 2048
    """The most sequences in a request: its prompts times `n`, `best_of` or `num_beams`."""
    max_beams: PositiveInt = 64
    max_queued_sequences: PositiveInt = 16_384
    max_queued_audio_seconds: PositiveInt = 36_000
    """The most sequences that may wait for one model."""
    max_top_logprobs: PositiveInt = 20
    max_logprob_entries: PositiveInt = 4_000_000
    """The most logprobs that a request could return, alternatives included."""
    max_tensor_bytes: PositiveInt = 2**28
    max_sessions: PositiveInt = 10_000
    max_session_tokens: PositiveInt = 2_000_000
    """The most tokens that one session may hold before a call."""
    max_recorded_tokens: PositiveInt = 100_000_000
    """The most tokens of all sessions that one gateway process holds."""
    max_session_reply_tokens: PositiveInt = 32_000_000
    """The most tokens in one reply of traces or trajectories."""
    max_session_ttl: PositiveFloat = 86_400.0
    first_token_timeout: PositiveFloat = 600.0
    next_token_timeout: PositiveFloat = 300.0
    max_failovers: NonNegativeInt = 3
    """How many times one sequence may move to another replica."""
    drain_timeout: PositiveFloat = 600.0
    """How long a weight update waits for a replica's sequences, before it evicts them."""
    max_event_loop_lag: PositiveFloat = 2.0
    """How far the gateway may fall behind for lack of CPU, before it refuses new requests."""
    stalled_client_timeout: PositiveFloat = 60.0
    """How long a client may leave its reply unread."""
    max_stream_delay: float = Field(0.05, ge=0, le=0.1)
    """How long a busy gateway may gather a stream's tokens into one chunk."""


class TlsConfig(Fields):
    """The PEM files for TLS to a remote engine. `cert` and `key` are for mutual TLS."""

    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None

    @model_validator(mode="after")
    def _cert_goes_with_key(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("cert and key go together")
        return self


class ReplicaConfig(Fields):
    """One engine that serves a model."""

    name: Label = ""
    engine: str = ""
    source: Text | None = None
    """The replica's own weights, if they are not the model's."""
    url: Text | None = None
    model: Text | None = None
    """The model's name on the remote server."""
    api_key: Secret | None = Field(None, repr=False)
    tls: TlsConfig | None = None
    options: dict[str, Any] = Field(default={})
    loras: dict[LoraName, Text] = Field(default={})
    """The replica's own files for some of the model's LoRA adapters."""
    tags: list[Label] = Field(default=[])
    """Further names for `model@tag`, which replicas can share."""
    approximate: list[str] = Field(default=[])
    """Capabilities that the replica lacks, but whose requests it may be sent anyway."""
    weight: PositiveFloat = 1.0
    """The replica's share of the load."""
    max_concurrency: PositiveInt | None = None
    discover: Literal["dns"] | None = None
    """With `dns`, each address of the URL's host becomes a replica."""


class ModelDefaults(SamplingFields):
    """What a model's requests get for the fields that they leave out."""

    stream_tool_calls: bool = False
    return_sampling_mask: bool | None = None
    return_routed_experts: bool = False
    return_token_ids: bool = False
    logprobs: bool | NonNegativeInt = False
    """True, or a number of alternatives."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """A request's own go on top of these."""

    @property
    def alternatives(self) -> int | None:
        """The number of alternatives for each token, or None for no logprobs."""
        return (0 if self.logprobs else None) if isinstance(self.logprobs, bool) else self.logprobs


class ModelConfig(Fields):
    """A served model: its files, its request defaults and its replicas."""

    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ModelDefaults.model_fields, "It goes under defaults."
    )

    source: Text
    """The weights: a hub id, a folder or a .gguf file."""
    task: Task = "generate"
    aliases: list[Text] = Field(default=[])
    """Further names that requests may use. `*` stands for any text without `:` or `@`."""
    tokenizer: Text | None = None
    chat_template: Text | None = None
    """A Jinja file, the template itself, or the name of a built-in template."""
    revision: Text | None = None
    tokenizer_revision: Text | None = None
    """The tokenizer's branch, tag or commit. Default: `revision`, if it comes from `source`."""
    defaults: ModelDefaults = Field(default_factory=ModelDefaults)
    use_generation_config: bool = False
    """Whether the model's own sampling defaults apply where `defaults` has none."""
    context_length: PositiveInt | None = None
    eos_token_ids: TokenIds | None = None
    allow_control_tokens: bool = False
    """Whether control tokens typed in chat messages act as control tokens."""
    allow_dropped_messages: bool = False
    """Whether a chat is served although its template leaves some of its messages out."""
    tool_parser: ToolParser | None = None
    """The name or the description of the format of tool calls. Default: the template's."""
    reasoning_parser: ReasoningParser | None = None
    """The name or the description of the format of reasoning. Default: the template's."""
    processor_options: dict[str, Any] = Field(default={})
    """Options for the model's processor of images, sound and video."""
    loras: dict[LoraName, Text] = Field(default={})
    logits_processors: dict[Text, ImportPath] = Field(default={})
    pooling: PoolingMode | None = None
    normalize: bool | None = None
    accept_token_ids: bool = False
    replicas: list[ReplicaConfig] = Field(default_factory=lambda: [ReplicaConfig()], min_length=1)

    @model_validator(mode="after")
    def _keys_suit_the_task(self) -> Self:
        given = self.model_fields_set & {"pooling", "normalize", "accept_token_ids"}
        if given and self.task != "embed":
            raise refusal(min(given), "is only for a model with task: embed")
        if self.loras and self.task != "generate":
            raise refusal("loras", "is only for a model with task: generate")
        return self

    @model_validator(mode="after")
    def _name_replicas(self) -> Self:
        for replica in self.replicas:
            source = replica.source or self.source
            replica.engine = replica.engine or default_engine(source, replica.options)
            replica.name = replica.name or replica.engine
        return self


class KeyConfig(Fields):
    """An API key, with the models that it may use and its rate limits."""

    name: Text
    key: Secret = Field(repr=False)
    models: Annotated[list[Text], Field(min_length=1)] | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None


class SharedLimitsConfig(Fields):
    """The Redis or Valkey server through which gateways share limits, sessions and state."""

    url: StoreUrl = Field(repr=False)
    prefix: Text = "tokenport"
    when_down: Literal["local", "refuse"] = "local"
    """Whether to count in this process or to refuse requests while the server is down."""


class ShutdownConfig(Fields):
    """The timing of a graceful shutdown, in seconds."""

    delay: NonNegativeFloat = 0.0
    grace: NonNegativeFloat = 30.0


class Config(Fields):
    """The gateway's whole configuration."""

    hints = dict.fromkeys(Limits.model_fields, "It belongs under limits.")

    models: dict[Text, ModelConfig] = Field(min_length=1)
    limits: Limits = Field(default_factory=Limits)
    unknown_fields: Literal["refuse", "ignore"] = "refuse"
    api_keys: list[KeyConfig] = Field(default=[])
    admin_key: Secret | None = Field(None, repr=False)
    shared_limits: SharedLimitsConfig | None = None
    state_dir: Text | None = None
    """A folder for weight versions, adapters, drains and pauses, so that they outlive a restart."""
    cors_origins: list[Origin] = Field(default=[])
    image_hosts: list[Host] = Field(default=[])
    shutdown: ShutdownConfig = Field(default_factory=ShutdownConfig)


def is_inline_template(chat_template: str) -> bool:
    """Return whether a `chat_template` setting is Jinja source rather than a file's path."""
    return "{{" in chat_template or "{%" in chat_template
