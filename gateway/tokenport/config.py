"""The settings. `config_file` reads them from YAML."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from tokenport.config_values import (
    Host,
    ImportPath,
    Label,
    LoraName,
    Origin,
    Secret,
    StoreUrl,
    Text,
)
from tokenport.field_types import TokenIds
from tokenport.sampling import SamplingFields
from tokenport.validation import Fields, Path, Problem, first_problem, refusal, suggestion
from tokenport_adapters.capabilities import CAPABILITIES, NEVER_APPROXIMATE
from tokenport_adapters.protocol import PoolingMode, Task
from tokenport_adapters.registry import default_engine, engine_names, find_adapter


class Limits(Fields):
    max_body_bytes: PositiveInt = 32 * 2**20
    max_json_depth: int = Field(64, ge=8, le=256)
    max_text_chars: PositiveInt = 4_000_000
    max_turns_with_ids: PositiveInt = 256
    max_grammar_chars: PositiveInt = 200_000
    max_images: PositiveInt = 16
    max_image_bytes: PositiveInt = 20 * 2**20
    max_image_pixels: int = Field(25_000_000, gt=0, le=150_000_000)
    image_timeout: PositiveFloat = 10.0
    max_sequences: PositiveInt = 2048
    max_beams: PositiveInt = 64
    max_queued_sequences: PositiveInt = 16_384
    max_top_logprobs: PositiveInt = 20
    max_logprob_entries: PositiveInt = 4_000_000
    first_token_timeout: PositiveFloat = 600.0
    next_token_timeout: PositiveFloat = 300.0
    max_failovers: NonNegativeInt = 3
    stalled_client_timeout: PositiveFloat = 60.0
    max_stream_delay: float = Field(0.05, ge=0, le=0.1)


class TlsConfig(Fields):
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None

    @model_validator(mode="after")
    def _cert_goes_with_key(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("cert and key go together")
        return self


class ReplicaConfig(Fields):
    name: Label = ""
    engine: str = ""
    source: Text | None = None
    url: Text | None = None
    model: Text | None = None
    api_key: Secret | None = Field(None, repr=False)
    tls: TlsConfig | None = None
    options: dict[str, Any] = Field(default={})
    loras: dict[LoraName, Text] = Field(default={})
    tags: list[Label] = Field(default=[])
    approximate: list[str] = Field(default=[])
    weight: PositiveFloat = 1.0
    max_concurrency: PositiveInt | None = None
    discover: Literal["dns"] | None = None


class ModelConfig(Fields):
    source: Text
    task: Task = "generate"
    tokenizer: Text | None = None
    chat_template: Text | None = None
    revision: Text | None = None
    defaults: SamplingFields = Field(default_factory=SamplingFields)
    use_generation_config: bool = False
    context_length: PositiveInt | None = None
    eos_token_ids: TokenIds | None = None
    allow_control_tokens: bool = False
    tool_parser: Literal["hermes", "llama3_json", "mistral", "none"] | None = None
    reasoning_parser: Literal["deepseek_r1", "qwen3", "mistral", "none"] | None = None
    processor_options: dict[str, Any] = Field(default={})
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
    name: Text
    key: Secret = Field(repr=False)
    models: Annotated[list[Text], Field(min_length=1)] | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None


class SharedLimitsConfig(Fields):
    url: StoreUrl = Field(repr=False)
    prefix: Text = "tokenport"
    when_down: Literal["local", "refuse"] = "local"


class ShutdownConfig(Fields):
    delay: NonNegativeFloat = 0.0
    grace: NonNegativeFloat = 30.0


class Config(Fields):
    models: dict[Text, ModelConfig] = Field(min_length=1)
    limits: Limits = Field(default_factory=Limits)
    unknown_fields: Literal["refuse", "ignore"] = "refuse"
    api_keys: list[KeyConfig] = Field(default=[])
    admin_key: Secret | None = Field(None, repr=False)
    shared_limits: SharedLimitsConfig | None = None
    cors_origins: list[Origin] = Field(default=[])
    image_hosts: list[Host] = Field(default=[])
    shutdown: ShutdownConfig = Field(default_factory=ShutdownConfig)


class ConfigError(Exception):
    """A mistake in the settings, and the path of keys that leads to it."""

    def __init__(self, path: Path, message: str) -> None:
        where = Problem(path, message, "").where
        super().__init__(f"{where}: {message}" if where else message)
        self.path, self.message = path, message


def is_inline_template(chat_template: str) -> bool:
    """Whether the setting is Jinja source, and not the path of a file that holds it."""
    return "{{" in chat_template or "{%" in chat_template


def parse_config(data: Any) -> Config:
    try:
        # Not strict, because a value from an environment variable is always text.
        config = Config.model_validate(data, strict=False)
    except ValidationError as error:
        problem = first_problem(error, data)
        raise ConfigError(problem.path, problem.message) from None
    for name, model in config.models.items():
        for index, replica in enumerate(model.replicas):
            path = ("models", name, "replicas", index)
            if replica.name in [other.name for other in model.replicas[:index]]:
                message = f"two replicas are named '{replica.name}'; give each its own name."
                raise ConfigError((*path, "name"), message)
            if unknown := sorted(replica.loras.keys() - model.loras.keys()):
                message = (
                    "is not among the model's loras, for which a replica only has other files."
                )
                raise ConfigError((*path, "loras", unknown[0]), message)
            _check_replica(replica, path)
    _check_keys(config)
    return config


def _check_keys(config: Config) -> None:
    names, owners = set(), {config.admin_key: "admin_key"}
    for index, entry in enumerate(config.api_keys):
        path = ("api_keys", index)
        if entry.name in names:
            message = f"two keys are named '{entry.name}'; give each its own name."
            raise ConfigError((*path, "name"), message)
        if entry.key in owners:
            raise ConfigError((*path, "key"), f"is the same as {owners[entry.key]}.")
        names.add(entry.name)
        owners[entry.key] = f"the key of '{entry.name}'"
        for at, model in enumerate(entry.models or ()):
            if model not in config.models:
                message = f"no model is named '{model}'.{suggestion(model, config.models)}"
                raise ConfigError((*path, "models", at), message)


def _check_replica(replica: ReplicaConfig, path: Path) -> None:
    if replica.engine not in (engines := engine_names()):
        message = f"no engine is named '{replica.engine}'.{suggestion(replica.engine, engines)}"
        raise ConfigError((*path, "engine"), f"{message} Installed: {', '.join(engines)}.")
    adapter = find_adapter(replica.engine, bool(replica.url))
    _check_address(replica, adapter.url_schemes, path)
    for index, name in enumerate(replica.approximate):
        if name not in (fields := CAPABILITIES - NEVER_APPROXIMATE):
            message = f"'{name}' is no capability to approximate.{suggestion(name, sorted(fields))}"
            raise ConfigError((*path, "approximate", index), message)
    try:
        adapter.options.model_validate(replica.options)
    except ValidationError as error:
        problem = first_problem(error, replica.options)
        message = problem.message
        if problem.kind == "extra_forbidden":
            nearest = suggestion(str(problem.path[-1]), adapter.options.model_fields)
            when = " with a url" if replica.url else ""
            message = f"not an option of the {replica.engine} engine{when}.{nearest}"
        raise ConfigError((*path, "options", *problem.path), message) from None


def _check_address(replica: ReplicaConfig, schemes: tuple[str, ...], path: Path) -> None:
    if not schemes:
        if replica.url:
            message = f"the {replica.engine} engine takes no URL. Set engine to the server's kind."
            raise ConfigError((*path, "url"), message)
        for key in ("model", "api_key", "tls", "discover"):
            if getattr(replica, key):
                raise ConfigError((*path, key), "is only for a replica with a url.")
        return
    try:
        url = urlsplit(replica.url or "")
        is_valid = url.scheme in schemes and url.hostname and url.port != 0 and not url.username
    except ValueError:
        is_valid = False
    if not is_valid:
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        message = f"the {replica.engine} engine needs {forms}, with a valid port and no password."
        raise ConfigError((*path, "url"), message)
    if replica.tls and not url.scheme.endswith("s"):
        raise ConfigError((*path, "tls"), f"needs a {url.scheme}s:// url.")
