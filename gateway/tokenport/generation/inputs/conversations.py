"""A conversation's token ids, with the ids that were sampled for its turns kept as they are.

Each such turn follows the very prompt that it was sampled after. Only the segments between them
are written by the template, so one that rewrites earlier turns cannot change their tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tokenport.errors import ApiError, over_limit
from tokenport.generation.inputs.carried_ids import CarriedIds
from tokenport.generation.inputs.prompts import check_size, check_text_tokens, too_long
from tokenport.models.model import Model
from tokenport.text.budget import charge_budget
from tokenport.text.chat.assistant_mask import AssistantTurns
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.chat.rewrites import with_sampled_ids
from tokenport.text.chat.turn_cache import EncodedTurn, TurnKeys
from tokenport.text.chat.turn_placeholder import TurnPlaceholder
from tokenport.text.parsers.matching import ids_match_message
from tokenport.text.parsers.written_calls import id_pattern, written_ids
from tokenport.text.tokenizer.base import Encoding, Text

Ending = Literal["prompt", "closed", "open"]
"""How a chat's tokens end: in the generation prompt, after the last message, or inside it."""


class ConversationTokens(Struct, frozen=True):
    ids: list[int]
    mask: list[int]
    """A 1 for each of the assistant's tokens if they were asked for, or of the continuation."""
    last_text: str
    """The end of the text that the ids stand for."""


class KnownStart(Struct, frozen=True):
    """The tokens of a conversation up to the end of one of its assistant messages."""

    index: int
    prompt: list[int]
    turn: list[int]


class ConversationEncoder:
    """A single-use encoder that applies the chat template and keeps the turns' sampled ids."""

    def __init__(
        self,
        model: Model,
        conversation: ChatInput,
        param: str,
        must_fit: bool,
        carried: Mapping[int, CarriedIds] = {},
        cache_salt: str | None = None,
    ) -> None:
        """`carried` has ids for further messages, which are used only where they still fit.

        With a `cache_salt`, even an empty one, the model's caches of turns and of ids are used.
        """
        self._model, self._conversation, self._carried = model, conversation, carried
        self._param, self._must_fit = param, must_fit
        self._salt, self._escaped = cache_salt, conversation
        self._ids: list[int] = []
        self._mask: list[int] = []
        self._last = -1
        self._placeholder: TurnPlaceholder | None = None
        self._characters = 0

    def start_from(self, known: KnownStart) -> None:
        """Take the known tokens in place of all the messages up to theirs."""
        self._ids, self._last, self._salt = known.prompt + known.turn, known.index, None
        self._mask = [0] * len(self._ids)
        self._carried = {at: each for at, each in self._carried.items() if at > known.index}
        self._conversation = replace(self._conversation, sampled={known.index: known.turn})

    def tokens(self, ending: Ending, masked: bool = False) -> ConversationTokens:
        self._check_nothing_is_dropped(ending == "prompt")
        self._encode_sampled_turns(masked)
        conversation, chat = self._conversation, self._model.text.chat
        if ending == "open" and len(conversation.messages) - 1 in conversation.sampled:
            return self._continue_last_turn()
        whole = self._after_previous(conversation)
        text = (
            chat.render_unfinished(whole)
            if ending == "open"
            else chat.render(whole, ending == "prompt")
        )
        segment = self._add_segment(text, len(whole.messages), ending == "prompt", masked)
        return ConversationTokens(self._ids, self._mask, segment.string)

    def continued(self, reply: str) -> ConversationTokens:
        """Return the prompt for a reply, tokenised together with that reply's text."""
        self._check_nothing_is_dropped(prompted=True)
        self._encode_sampled_turns(masked=False)
        text = self._model.text.chat.render(self._after_previous(self._conversation), True, reply)
        segment, encoding = self._encode(text, spans=True)
        boundary = len(segment.string) - len(reply)
        split = encoding.first_token_past(boundary) if boundary else 0
        mask = [0] * (len(self._ids) + split) + [1] * (len(encoding.ids) - split)
        return ConversationTokens(self._ids + encoding.ids, mask, segment.string)

    def _check_nothing_is_dropped(self, prompted: bool) -> None:
        if not self._model.config.allow_dropped_messages:
            self._model.text.chat.check_nothing_is_dropped(
                self._conversation, prompted, self._param
            )

    def _encode_sampled_turns(self, masked: bool) -> None:
        """Encode up to the end of the last turn that came with its ids."""
        if not ((given := self._conversation.sampled) or self._carried):
            return
        self._check_limits()
        # It grows by the carried ids that turn out to fit.
        sampled = dict(given)
        keys = None if self._salt is None else TurnKeys(self._conversation, self._salt)
        messages = list(self._conversation.messages)
        self._conversation = replace(self._conversation, messages=messages, sampled=sampled)
        self._escaped = self._model.text.chat.escaped(self._conversation)
        if self._last >= 0:
            self._use_sampled_call_ids(self._last, given[self._last])
        for index in sorted({*given, *self._carried} - {self._last}):
            charge_budget()
            key = keys.key_of(index, given.get(index, self._carried.get(index))) if keys else None
            # The first segment is left out, since templates write today's date there.
            if (ids := self._add_turn(index, masked, key if self._last >= 0 else None)) is not None:
                sampled[index] = ids
                self._ids += ids
                counts = masked and index not in self._conversation.unweighted
                self._mask += [int(counts)] * len(ids)
                self._last, self._placeholder = index, None
                self._use_sampled_call_ids(index, ids)

    def _use_sampled_call_ids(self, index: int, ids: list[int]) -> None:
        """Have a turn's results name its calls as its tokens do, since those cannot change."""
        messages, form = self._conversation.messages, self._model.text.tool_format
        if not (form and id_pattern(form) and (calls := messages[index].get("tool_calls"))):
            return
        own = written_ids(self._model.tokenizer.decode(ids)[0], form)[-len(calls) :]
        if len(own) == len(calls):
            later = range(index + 1, len(messages))
            turn = slice(index, next((at for at in later if messages[at]["role"] != "tool"), None))
            for each in (messages, self._escaped.messages):
                each[turn] = with_sampled_ids(own, each[turn])

    def _add_turn(self, index: int, masked: bool, key: bytes | None) -> list[int] | None:
        """Add the segment before a turn and return the turn's ids, if they fit its text."""
        if key and not masked and (known := self._model.turns.get(key)):
            self._count_characters(known.characters)
            self._add_ids(known.segment, masked)
            self._mask += [0] * len(known.segment)
            return None if known.ids is None else list(known.ids)
        start, characters = len(self._ids), self._characters
        text = self._model.text.chat.render(self._after_previous(self._escaped.before(index)), True)
        if (ids := self._checked_ids(index, text.string)) is not None:
            self._add_segment(text, index, True, masked)
        if key:
            turn = EncodedTurn(self._ids[start:], self._characters - characters, ids)
            self._model.turns.put(key, turn)
        return ids

    @property
    def _previous(self) -> TurnPlaceholder | None:
        """The placeholder of the last turn so far that has its ids."""
        if self._last >= 0 and not self._placeholder:
            self._placeholder = TurnPlaceholder(self._model.text, self._escaped, self._last)
        return self._placeholder

    def _checked_ids(self, index: int, prompt: str) -> list[int] | None:
        """Return a message's ids, or None if it was edited since they were carried with it."""
        conversation, model_text = self._conversation, self._model.text
        message = conversation.messages[index]
        if (ids := conversation.sampled.get(index)) is None:
            ids = self._carried[index].ids_for(message, self._model)
            return ids if ids and ids_match_message(ids, message, prompt, model_text) else None
        where = f"{conversation.place(index, self._param)}.token_ids"
        self._model.check_ids(ids, where)
        if not ids_match_message(ids, message, prompt, model_text):
            raise ApiError(
                f"{where} do not spell that message's text and tool calls. To send a message "
                "that was changed, or that another model wrote, remove its token_ids.",
                where,
                code="token_ids_mismatch",
            )
        return ids

    def _check_limits(self) -> None:
        model, sampled = self._model, self._conversation.sampled
        if len(sampled) > (limit := model.limits.max_turns_with_ids):
            what = f"{self._param} has {len(sampled)} messages with token_ids"
            error = over_limit(what, "max_turns_with_ids", limit, self._param)
            error.message += " Raise it, or leave token_ids out of the oldest messages."
            raise error
        if self._must_fit and (count := sum(map(len, sampled.values()))) > model.context_length:
            raise too_long(model, self._param, count)

    def _after_previous(self, conversation: ChatInput) -> ChatInput:
        return self._previous.put_into(conversation) if self._previous else conversation

    def _add_segment(self, text: Text, end: int, prompted: bool, masked: bool) -> Text:
        segment, encoding = self._encode(text, spans=masked)
        count = len(encoding.ids)
        self._add_ids(encoding.ids, masked)
        self._mask += self._assistant_mask(text, end, prompted, encoding) if masked else [0] * count
        return segment

    def _add_ids(self, ids: Sequence[int], masked: bool) -> None:
        self._ids += ids
        if not self._must_fit:
            check_text_tokens(self._model, len(self._ids), self._param)
        elif masked and len(self._ids) > self._model.context_length:
            # Now, since the mask takes far longer than the tokens did.
            raise too_long(self._model, self._param, len(self._ids))

    def _count_characters(self, count: int) -> None:
        self._characters += count
        if self._characters > (limit := self._model.limits.max_text_chars):
            what = f"{self._param} has {self._characters} characters or more"
            raise over_limit(what, "max_text_chars", limit, self._param)

    def _encode(self, text: Text, spans: bool) -> tuple[Text, Encoding]:
        """Encode the text after the previous turn, less an end token that the turn has."""
        model, model_text = self._model, self._model.text
        previous = self._previous
        segment = previous.what_follows(text, self._turn_has_ended()) if previous else text
        check_size(model, segment.string, self._param, self._must_fit)
        self._count_characters(len(segment.string))
        if not (previous or spans or self._salt is None):
            return segment, Encoding(model.encodings.encode(segment, self._salt), [])
        if not previous:
            return segment, model_text.tokenizer.encode(segment, spans)
        encoding = model_text.tokenizer.encode_following(segment, spans)
        piece, last = model.vocabulary.piece, self._conversation.sampled[previous.index]
        # A token that opens the next turn is needed, unless it is the one that the model wrote.
        ends = model_text.end_of_turn_ids - model_text.next_turn_ids.difference(last[-1:])
        first = next((at for at, token in enumerate(encoding.ids) if piece(token).strip()), None)
        if self._turn_has_ended() and first is not None and encoding.ids[first] in ends:
            encoding = Encoding(encoding.ids[first + 1 :], encoding.spans[first + 1 :])
        return segment, encoding

    def _turn_has_ended(self) -> bool:
        assert self._previous
        last = self._conversation.sampled[self._previous.index][-1:]
        return not self._model.text.end_of_turn_ids.isdisjoint(last)

    def _assistant_mask(self, text: Text, end: int, prompted: bool, segment: Encoding) -> list[int]:
        """Return the mask of a segment whose assistant turns came without ids."""
        model_text, start = self._model.text, self._previous.index + 1 if self._previous else 0
        messages, ids = self._conversation.messages, segment.ids
        turns = [index for index in range(start, end) if messages[index]["role"] == "assistant"]
        turns = [index for index in turns if index not in self._conversation.unweighted]
        if not (turns and ids):
            return [0] * len(ids)
        whole = model_text.tokenizer.encode(text, spans=True) if self._previous else segment
        if whole.ids[-len(ids) :] != ids:
            message = "With this chat template, give token_ids on every assistant message or none."
            raise ApiError(message, self._param, code="chat_template_error")
        part = self._after_previous(self._conversation.before(end))
        found = AssistantTurns(
            model_text.chat, part, text.string, whole, model_text.end_of_turn_ids, prompted
        )
        return found.mask(turns)[-len(ids) :]

    def _continue_last_turn(self) -> ConversationTokens:
        if self._turn_has_ended():
            message = "The last message's token_ids end its turn, so it cannot go on."
            raise ApiError(message, "continue_final_message")
        return ConversationTokens(self._ids, self._mask, self._model.tokenizer.decode(self._ids)[0])
