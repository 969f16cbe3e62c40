"""A loaded model, as the code that turns requests into jobs sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tokenport.config.schema import Limits, ModelConfig, ModelDefaults
from tokenport.errors import ApiError
from tokenport.media.processor_client import ProcessorClient
from tokenport.text.chat.turn_cache import TurnCache
from tokenport.text.grammar.output_schemas import OutputSchema
from tokenport.text.load import ModelText
from tokenport.text.lru_cache import LruCache
from tokenport.text.tokenizer.base import Tokenizer
from tokenport.text.tokenizer.encoding_cache import EncodingCache
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import EngineInfo, Grammar

_GRAMMAR_CHARS = 2**21


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """A model's tokenizer, template, defaults and sizes. Its replicas are in its `Deployment`."""

    name: str
    config: ModelConfig
    limits: Limits
    text: ModelText
    processor: ProcessorClient
    defaults: ModelDefaults
    engine_infos: Callable[[], list[EngineInfo]]
    """A function that returns what the engines report now, which changes as servers attach."""
    turns: TurnCache = field(default_factory=TurnCache)
    encodings: EncodingCache = field(init=False)
    grammars: LruCache[tuple[Grammar, list[OutputSchema]]] = field(
        default_factory=lambda: LruCache(_GRAMMAR_CHARS)
    )
    """The grammars written lately, since each turn of an agent repeats its tools' schemas."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "encodings", EncodingCache(self.text.tokenizer))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self.text.tokenizer.vocabulary

    @property
    def context_length(self) -> int:
        """The config's `context_length`, or else the shortest among the engines."""
        if self.config.context_length:
            return self.config.context_length
        shortest = min(info.context_length for info in self.engine_infos())
        return min(shortest, (self.text.embedding and self.text.embedding.max_length) or shortest)

    @property
    def vocab_size(self) -> int:
        return min(info.vocab_size for info in self.engine_infos())

    @property
    def decoder_start(self) -> int | None:
        """The decoder's start token of an encoder-decoder model, and None for any other model."""
        starts = (info.decoder_start for info in self.engine_infos())
        return next((start for start in starts if start is not None), None)

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        """Raise `ApiError`, naming the request field `param`, if an id is past the vocabulary."""
        if (highest := max(ids, default=0)) and highest >= (size := self.vocab_size):
            message = f"{param} holds token id {highest}, but this model's ids end at {size - 1}."
            raise ApiError(message, param)
