"""The search for what a chat template writes after an assistant turn, even one it rewrites."""

import re
from typing import Any

from tokenport.errors import ApiError
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.chat.template import Message
from tokenport.text.load import ModelText
from tokenport.text.parsers.written_calls import calls_around
from tokenport.text.tokenizer.base import Text
from tokenport.text.tokenizer.control_tokens import new_mark


class TurnPlaceholder:
    """A stand-in for one assistant message, with a mark that shows where its turn is."""

    def __init__(self, model_text: ModelText, conversation: ChatInput, index: int) -> None:
        self.index, self._mark, self._model_text = index, new_mark(), model_text
        names = map(model_text.tokenizer.vocabulary.token_string, model_text.end_of_turn_ids)
        self._end = re.compile("|".join(map(re.escape, names)) or "(?!)")
        # Keep the tool calls if possible, since a template may look them up for their results.
        given = conversation.messages[index].get("tool_calls", [])
        self._calls: list[dict[str, Any]] = [
            {**call, "function": {**call["function"], "arguments": {"mark": self._mark}}}
            for call in given
        ]
        if given:
            alone = model_text.chat.render(self.put_into(conversation.before(index + 1)), False)
            if (end := self._after_turn(alone.string)) is None:
                self._calls = []
            elif self._mark in alone.string[end:]:
                # The template gives each call a turn, so the others are written again as they were.
                self._calls[1:] = given[1:]

    def put_into(self, conversation: ChatInput) -> ChatInput:
        """Return the conversation with this placeholder instead of its message."""
        message: Message = {"role": "assistant", "content": self._mark}
        if self._calls:
            message |= {"content": "", "tool_calls": self._calls}
        return conversation.with_message(self.index, message)

    def what_follows(self, text: Text, has_ended: bool) -> Text:
        """Return the rendered text from where the template closes this turn.

        A turn that the model has ended has the markers that follow an answer already.
        """
        if (start := self._after_turn(text.string)) is None:
            raise ApiError(
                f"The model's chat template drops messages[{self.index}], so its token_ids have "
                "no place. Remove them.",
                "messages",
                code="chat_template_error",
            )
        if has_ended and (form := self._model_text.reasoning_format):
            start = form.past_answer_closings(text.string, start)
        return text.part_from(start)

    def _after_turn(self, string: str) -> int | None:
        if (at := string.find(self._mark) if self._calls else string.rfind(self._mark)) < 0:
            return None
        if not self._calls:
            return at + len(self._mark)
        functions = {call["function"]["name"]: _MARK_SCHEMA for call in self._calls}
        form = self._model_text.tool_format
        if form and (written := calls_around(string, at, form, functions)):
            return written.end
        end = self._end.search(string, at)
        return end.start() if end else None


_MARK_SCHEMA = {"properties": {"mark": {"type": "string"}}}
