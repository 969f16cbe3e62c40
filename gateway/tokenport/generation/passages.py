"""Turns what a caller wants scored into ids, and a mask over those that count."""

from dataclasses import dataclass

from tokenport.errors import ApiError
from tokenport.generation.model import Model
from tokenport.generation.prompts import (
    check_fits,
    check_size,
    encode,
    id_prompt,
    start_token,
    text_prompt,
)
from tokenport.text.chat import Conversation
from tokenport.text.tokenizer import Text
from tokenport.text.turns import AssistantTurns

Piece = str | list[int]


@dataclass(frozen=True, slots=True)
class Passage:
    ids: list[int]
    mask: list[int]
    start: int = 1
    """The first position to score, unless the caller names another."""


@dataclass(frozen=True, slots=True)
class PassageBuilder:
    model: Model
    add_special: bool

    def whole(self, context: Piece | Conversation, param: str) -> Passage:
        if isinstance(context, Conversation):
            return self._conversation(context, param)
        ids = self._context_ids(context, param)
        check_fits(self.model, ids, param)
        return Passage(ids, [1] * len(ids))

    def continued(
        self, context: Piece | Conversation, param: str, continuation: Piece, own_param: str
    ) -> Passage:
        both = f"{param} with {own_param}"
        if isinstance(continuation, str) and not isinstance(context, list):
            before, after = self._tokenise_together(context, continuation, both)
        else:
            before = self._context_ids(context, param)
            after = self._continuation_ids(continuation, own_param)
        if not continuation or not after:
            raise ApiError(f"{own_param} is empty, so there is nothing to score.", own_param)
        self.model.check_ids(after, own_param)
        check_fits(self.model, before + after, both)
        return Passage(before + after, [0] * len(before) + [1] * len(after), len(before))

    def _conversation(self, conversation: Conversation, param: str) -> Passage:
        known = self.model.text
        text = known.chat.render(conversation, False)
        encoding = encode(self.model, text, param, spans=True, must_fit=True)
        if not encoding.ids:
            raise ApiError(f"The model's chat template writes nothing for {param}.", param)
        turns = AssistantTurns(
            known.chat, conversation, text.string, encoding, known.end_of_turn_ids
        )
        before = self._lead(encoding.ids)
        check_fits(self.model, before + encoding.ids, param)
        return Passage(before + encoding.ids, [0] * len(before) + turns.mask())

    def _context_ids(self, context: Piece | Conversation, param: str) -> list[int]:
        if isinstance(context, list):
            return id_prompt(self.model, context, param).ids
        text = (
            Text(context)
            if isinstance(context, str)
            else self.model.text.chat.render(context, True)
        )
        return text_prompt(
            self.model, text, param, self.add_special, offsets=False, must_fit=True
        ).ids

    def _continuation_ids(self, continuation: Piece, param: str) -> list[int]:
        if isinstance(continuation, list):
            return continuation
        check_size(self.model, continuation, param, must_fit=True)
        return self.model.text.tokenizer.encode_continuation(continuation)

    def _tokenise_together(
        self, context: str | Conversation, continuation: str, param: str
    ) -> tuple[list[int], list[int]]:
        if isinstance(context, str):
            # A space belongs to the word after it, so one that ends the prompt is scored.
            text, boundary = Text(context + continuation), len(context.rstrip())
        else:
            text = self.model.text.chat.render(context, True, then=continuation)
            boundary = len(text.string) - len(continuation)
        encoding = encode(self.model, text, param, spans=True, must_fit=True)
        split = encoding.first_token_past(boundary) if boundary else 0
        before = self._lead(encoding.ids[:split]) + encoding.ids[:split]
        return before or [start_token(self.model, param)], encoding.ids[split:]

    def _lead(self, ids: list[int]) -> list[int]:
        return self.model.text.tokenizer.lead_for(ids) if self.add_special else []
