"""Loads a model's tokenizer and chat template, and reuses what a reload has not changed."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenport.config.schema import ModelConfig, is_inline_template
from tokenport.text.load import ModelText, load_text
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import EngineInfo


class TextLoader:
    """The `ModelText` of one deployment, with the source and the settings that it came from."""

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._settings = config, _text_settings(config)
        self._source = config.tokenizer or config.source
        self._text: ModelText | None = None

    async def load(self, previous: "TextLoader | None") -> ModelText | None:
        """Load the text handling, or return None if the source has no tokenizer files."""
        reused = previous._text if previous else None
        if previous:
            self._source, self._text = previous._source, reused
            if previous._settings == self._settings:
                return reused
        text = await asyncio.to_thread(load_text, self._config, self._source)
        if text and reused:
            # The engines that stay hold the earlier tokenizer, which is of the same files.
            text.tokenizer.close()
            text = replace(text, tokenizer=reused.tokenizer)
            if text.embedding and reused.embedding:
                # They hold the earlier weights too, of which the Dense layers are a part.
                kept = replace(reused.embedding, normalize=text.embedding.normalize)
                text = replace(text, embedding=kept)
        self._text = text or self._text
        return text

    async def load_from_engines(self, infos: list[EngineInfo]) -> ModelText:
        """Load the text handling from the GGUF file that a local engine has opened."""
        named = self._source
        files = [info.vocabulary_file for info in infos if info.vocabulary_file]
        is_chosen = self._config.tokenizer or self._config.tokenizer_revision
        if files and not is_chosen and not self._text:
            self._source = files[0]
            if text := await self.load(None):
                return text
        raise LoadError(f"'{named}' has no tokenizer. Set tokenizer to where one is.")

    def close(self) -> None:
        if self._text:
            self._text.tokenizer.close()


def _text_settings(config: ModelConfig) -> object:
    template: str | bytes | None = config.chat_template
    if config.chat_template and not is_inline_template(config.chat_template):
        with suppress(OSError):
            template = Path(config.chat_template).read_bytes()
    parsers = config.tool_parser, config.reasoning_parser
    return template, parsers, config.normalize, config.eos_token_ids, config.allow_control_tokens
