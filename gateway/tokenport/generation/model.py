"""A served model: its text handling, its pool of replicas, and its defaults."""

import asyncio
import logging
from collections.abc import Iterable

from pydantic import ValidationError

from tokenport.config import Limits, ModelConfig
from tokenport.errors import ApiError
from tokenport.routing.pool import Pool
from tokenport.routing.replica import Replica
from tokenport.sampling import SamplingFields
from tokenport.text.codec import TextCodec
from tokenport.text.load import ModelText, load_text
from tokenport.validation import first_problem
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import EngineInfo

log = logging.getLogger(__name__)


class Model:
    text: ModelText
    """There once the model is `loaded`."""

    def __init__(self, name: str, config: ModelConfig, limits: Limits) -> None:
        self.name, self.config, self.limits = name, config, limits
        self.pool = Pool(
            name, [Replica.create(each, config, name) for each in config.replicas], limits
        )
        self.defaults = config.defaults
        self.loaded = False

    @property
    def described(self) -> bool:
        """Whether a replica has ever been up, so that `context_length` and `vocab_size` exist."""
        return self.loaded and bool(self._infos())

    @property
    def context_length(self) -> int:
        return self.config.context_length or min(info.context_length for info in self._infos())

    @property
    def vocab_size(self) -> int:
        return min(info.vocab_size for info in self._infos())

    async def load(self) -> None:
        # The tokenizer first: it is small, and so a wrong name is found at once.
        source = self.config.tokenizer or self.config.source
        local = [replica for replica in self.pool.replicas if replica.engine.local]
        if await self._load_text(source):
            await self._start(self.pool.replicas, TextCodec(self.text))
        else:
            await self._start(local, None)
            files = [info.vocabulary_file for info in self._infos() if info.vocabulary_file]
            if self.config.tokenizer or not files or not await self._load_text(files[0]):
                raise LoadError(f"'{source}' has no tokenizer. Set tokenizer to where one is.")
            others = [replica for replica in self.pool.replicas if replica not in local]
            await self._start(others, TextCodec(self.text))
        for replica in local:
            if replica.engine.info and (mismatch := self._mismatch(replica.engine.info)):
                raise LoadError(f"replica '{replica.name}': {mismatch}")
        self._settle_defaults()
        self.loaded = True

    async def close(self) -> None:
        await asyncio.gather(*(replica.engine.close() for replica in self.pool.replicas))
        if hasattr(self, "text"):
            self.text.tokenizer.close()

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        if (highest := max(ids, default=0)) >= (size := self.vocab_size):
            message = f"{param} holds token id {highest}, but this model's ids end at {size - 1}."
            raise ApiError(message, param)

    def _infos(self) -> list[EngineInfo]:
        return [replica.engine.info for replica in self.pool.replicas if replica.engine.info]

    async def _load_text(self, source: str) -> bool:
        if text := await asyncio.to_thread(load_text, self.config, source):
            self.text = text
        return text is not None

    async def _start(self, replicas: list[Replica], codec: TextCodec | None) -> None:
        async def start(replica: Replica) -> None:
            log.info("%s: starting '%s' (%s)", self.name, replica.name, replica.config.engine)
            try:
                await replica.engine.start(codec)
            except LoadError as error:
                raise LoadError(f"replica '{replica.name}': {error}") from error

        async with asyncio.TaskGroup() as group:
            for replica in replicas:
                group.create_task(start(replica))

    def _mismatch(self, info: EngineInfo) -> str | None:
        if info.context_length < (wanted := self.context_length):
            return f"its context holds {info.context_length} tokens, but context_length is {wanted}"
        vocabulary = self.text.tokenizer.vocabulary
        if info.vocab_size < len(vocabulary) - len(vocabulary.control_ids):
            return f"it has {info.vocab_size} token ids, but the tokenizer has {len(vocabulary)}"
        for token, piece in info.sample_pieces:
            if token < len(vocabulary) and (ours := vocabulary.piece(token)) != piece:
                return (
                    f"its vocabulary is not the tokenizer's: id {token} is {piece!r} there, and "
                    f"{ours!r} here"
                )
        return None

    def _settle_defaults(self) -> None:
        if self.config.use_generation_config:
            stated = self.text.generation_config
            try:
                self.defaults = self.defaults.over(SamplingFields.model_validate(stated))
            except ValidationError as error:
                problem = first_problem(error, stated)
                message = f"its generation config's {problem.where} {problem.message}"
                raise LoadError(message) from None
        named: dict[str, Iterable[int]] = {
            "eos_token_ids": self.text.eos_ids,
            "defaults.logit_bias": map(int, self.defaults.logit_bias),
            "defaults.stop_token_ids": self.defaults.stop_token_ids,
            "defaults.allowed_token_ids": self.defaults.allowed_token_ids or (),
        }
        for key, ids in named.items():
            if (highest := max(ids, default=0)) >= len(self.text.tokenizer.vocabulary):
                raise LoadError(f"{key} holds token id {highest}, which the tokenizer lacks")
