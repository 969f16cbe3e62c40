"""The assistant mask: which of a rendered conversation's tokens the assistant wrote."""

from collections.abc import Collection, Iterable

from tokenport.errors import ApiError
from tokenport.text.chat.renderer import ChatInput, ChatRenderer
from tokenport.text.tokenizer.base import Encoding
from tokenport.text.tokenizer.control_tokens import new_mark


class AssistantTurns:
    """Locates assistant turns in a tokenized conversation, by rendering parts of it again."""

    def __init__(
        self,
        renderer: ChatRenderer,
        conversation: ChatInput,
        text: str,
        encoding: Encoding,
        end_ids: Collection[int],
        prompted: bool = False,
    ) -> None:
        """Set `prompted` if `text` ends with the generation prompt."""
        self._prompted = prompted
        self._renderer, self._conversation = renderer, conversation
        self._text, self._encoding, self._end_ids = text, encoding, end_ids

    def mask(self, turns: Iterable[int]) -> list[int]:
        """Return a mask with 1 for each token of these messages, end-of-turn tokens included."""
        mask = [0] * len(self._encoding.ids)
        for first, last in map(self._tokens_of, turns):
            mask[first:last] = [1] * (last - first)
        return mask

    def _tokens_of(self, index: int) -> tuple[int, int]:
        """Return the start and end of a message's turn, as token indices."""
        message = self._conversation.messages[index]
        content = self._content_span(index)
        # The turn begins where the model would have begun to write.
        start = self._length_if_prefix(self._conversation.before(index), True)
        if start is None or (content and start > content[0]):
            if content is None or message.keys() & {"tool_calls", "reasoning_content"}:
                raise self._refusal(index)
            start = content[0]
        limit = self._length_if_prefix(self._conversation.before(index + 1), False)
        past = self._encoding.first_token_past
        search = range(
            past(content[1] if content else start), past(limit or self._next_turn(index))
        )
        end = next((at + 1 for at in search if self._encoding.ids[at] in self._end_ids), None)
        if end is None and limit is None:
            raise self._refusal(index)
        return past(start), end or search.stop

    def _length_if_prefix(self, part: ChatInput, add_generation_prompt: bool) -> int | None:
        """Return the length of the rendered `part`, or None if it is no prefix of the text."""
        text = self._render(part, add_generation_prompt) if part.messages else None
        return len(text) if text is not None and self._text.startswith(text) else None

    def _content_span(self, index: int) -> tuple[int, int] | None:
        """Return where a message's content is in the text.

        Return None unless the template copies it there once, unchanged.
        """
        content, mark = self._conversation.messages[index]["content"], new_mark()
        if not isinstance(content, str):
            return None
        core = content.strip()
        marked = content.replace(core, f"{mark}{core}{mark}", 1)
        text = self._render(self._conversation.with_content(index, marked), self._prompted)
        parts = (text or "").split(mark)
        if len(parts) != 3 or "".join(parts) != self._text or parts[1] != core:
            return None
        return len(parts[0]), len(parts[0]) + len(core)

    def _next_turn(self, index: int) -> int:
        """Return where the next message's content starts.

        This bounds the turn, so that another speaker's end token is never taken for its own.
        """
        following = range(index + 1, len(self._conversation.messages))
        spans = (self._content_span(at) for at in following)
        return next((span[0] for span in spans if span), len(self._text))

    def _render(self, conversation: ChatInput, add_generation_prompt: bool) -> str | None:
        try:
            return self._renderer.render(conversation, add_generation_prompt).string
        except ApiError:
            return None

    def _refusal(self, index: int) -> ApiError:
        return ApiError(
            f"The model's chat template rewrites messages[{index}], so its tokens cannot be "
            "marked. Send the messages before it, with its text in continuations.",
            "messages",
            code="chat_template_error",
        )
