"""Turns what a caller wants scored into ids, and a mask over those that count."""

from dataclasses import dataclass

from tokenport.errors import ApiError
from tokenport.generation.inputs.conversations import ConversationEncoder
from tokenport.generation.inputs.prompts import (
    Prompt,
    chat_prompt,
    check_fits,
    check_size,
    encode,
    expand_media,
    id_prompt,
    start_token,
    text_prompt,
)
from tokenport.media.kinds import InputMedia
from tokenport.models.model import Model
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.protocol import Media

TextOrIds = str | list[int]


@dataclass(frozen=True, slots=True)
class ScoringInput:
    """Token ids to score, with a mask over those that count towards the sum."""

    ids: list[int]
    mask: list[int]
    start: int = 1
    """The first position to score, unless the caller names another."""
    encoder_length: int = 0
    """The number of leading ids that are an encoder's input."""
    media: tuple[Media, ...] = ()


@dataclass(frozen=True, slots=True)
class ScoringInputBuilder:
    model: Model
    add_special: bool

    def whole(self, context: TextOrIds | ChatInput, param: str) -> ScoringInput:
        if self.model.decoder_start is not None:
            return self._encoder_decoder_input(context, param, [])
        if isinstance(context, ChatInput):
            return self._conversation(context, param)
        ids = self._context_ids(context, param)
        check_fits(self.model, ids, param)
        return ScoringInput(ids, [1] * len(ids))

    def continued(
        self, context: TextOrIds | ChatInput, param: str, continuation: TextOrIds, own_param: str
    ) -> ScoringInput:
        both = f"{param} with {own_param}"
        has_encoder = self.model.decoder_start is not None
        before: list[int] = []
        if has_encoder:
            after = self._decoder_ids(continuation, own_param)
        elif isinstance(continuation, str) and not isinstance(context, list):
            before, after = self._tokenise_together(context, param, continuation, both)
        else:
            before = self._context_ids(context, param)
            after = self._continuation_ids(continuation, own_param)
        if not continuation or not after:
            raise ApiError(f"{own_param} is empty, so there is nothing to score.", own_param)
        self.model.check_ids(after, own_param)
        if has_encoder:
            check_fits(self.model, [0, *after], f"The decoder's start with {own_param}")
            return self._encoder_decoder_input(context, param, after)
        check_fits(self.model, before + after, both)
        return ScoringInput(before + after, [0] * len(before) + [1] * len(after), len(before))

    def with_media(
        self, scored: ScoringInput, media: list[InputMedia], param: str, is_continued: bool
    ) -> ScoringInput:
        """Expand the markers in an input's conversation. The media's tokens never count."""
        if not media:
            return scored
        split = scored.start if is_continued else len(scored.ids)
        prompt = expand_media(Prompt(scored.ids[:split], param), media)
        ids, mask = prompt.ids + scored.ids[split:], list(scored.mask)
        check_fits(self.model, ids, param)
        for each in prompt.media:
            mask[each.start : each.start + 1] = [0] * (each.end - each.start)
        start = len(prompt.ids) if is_continued else scored.start
        return ScoringInput(ids, mask, start, media=prompt.media)

    def _encoder_decoder_input(
        self, context: TextOrIds | ChatInput, param: str, output: list[int]
    ) -> ScoringInput:
        ids = self._context_ids(context, param)
        check_fits(self.model, ids, param)
        return ScoringInput(ids + output, [0] * len(ids) + [1] * len(output), len(ids), len(ids))

    def _decoder_ids(self, output: TextOrIds, param: str) -> list[int]:
        """Encode a decoder's output, which is a text of its own and continues nothing."""
        if isinstance(output, list):
            return output
        return encode(self.model, Text(output), param, spans=False, must_fit=True).ids

    def _conversation(self, conversation: ChatInput, param: str) -> ScoringInput:
        tokens = self._encoder(conversation, param).tokens("closed", masked=True)
        if not tokens.ids:
            raise ApiError(f"The model's chat template writes nothing for {param}.", param)
        before = self._prefix_ids(tokens.ids)
        check_fits(self.model, before + tokens.ids, param)
        return ScoringInput(before + tokens.ids, [0] * len(before) + tokens.mask)

    def _encoder(self, conversation: ChatInput, param: str) -> ConversationEncoder:
        return ConversationEncoder(self.model, conversation, param, must_fit=True)

    def _context_ids(self, context: TextOrIds | ChatInput, param: str) -> list[int]:
        if isinstance(context, list):
            return id_prompt(self.model, context, param).ids
        if isinstance(context, ChatInput):
            ids = self._encoder(context, param).tokens("prompt").ids
            return chat_prompt(self.model, ids, param, self.add_special).ids
        return text_prompt(
            self.model, Text(context), param, self.add_special, offsets=False, must_fit=True
        ).ids

    def _continuation_ids(self, continuation: TextOrIds, param: str) -> list[int]:
        if isinstance(continuation, list):
            return continuation
        check_size(self.model, continuation, param, must_fit=True)
        return self.model.tokenizer.encode_continuation(continuation)

    def _tokenise_together(
        self, context: str | ChatInput, param: str, continuation: str, both: str
    ) -> tuple[list[int], list[int]]:
        if isinstance(context, str):
            text = Text(context + continuation)
            encoding = encode(self.model, text, both, spans=True, must_fit=True)
            # A space belongs to the word after it, so one that ends the prompt is scored.
            boundary = len(context.rstrip())
            ids, split = encoding.ids, encoding.first_token_past(boundary) if boundary else 0
        else:
            tokens = self._encoder(context, param).continued(continuation)
            ids, split = tokens.ids, tokens.mask.count(0)
        before = self._prefix_ids(ids[:split]) + ids[:split]
        return before or [start_token(self.model, both)], ids[split:]

    def _prefix_ids(self, ids: list[int]) -> list[int]:
        return self.model.tokenizer.missing_prefix_ids(ids) if self.add_special else []
