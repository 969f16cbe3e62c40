"""Rendering of a conversation into a prompt with the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenport.errors import ApiError, shorten
from tokenport.formats.descriptions import ToolFormat
from tokenport.text.chat.history import HistoryAdapter
from tokenport.text.chat.media_parts import render_with_media
from tokenport.text.chat.skeleton import Skeleton, shape_of
from tokenport.text.chat.template import ChatTemplate, Message
from tokenport.text.tokenizer.base import Text
from tokenport.text.tokenizer.control_tokens import ControlTokenEscaper, new_mark
from tokenport.text.tokenizer.vocabulary import Vocabulary

_REMEMBERED_SHAPES = 4096


class ChatInput(Struct, frozen=True):
    """The input of a chat template: messages, tools and further variables."""

    messages: list[Message]
    """The messages. Each has `role` and `content`: a string, or parts if it has media."""
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    """The request's `chat_template_kwargs`."""
    sampled: Mapping[int, list[int]] = {}
    """The token ids that were sent with assistant messages, by the message's index."""
    mark: str = ""
    """The mark that the control tokens are escaped with.

    It is empty if they are not escaped yet.
    """
    places: Sequence[str] = ()
    """Each message's place in the request, for a dialect that lists them in another way."""
    unweighted: frozenset[int] = frozenset()
    """The indexes of the messages that are left out of a scored conversation's mask."""
    has_media: bool = False
    """Whether the messages' images, sounds and videos have their `MediaStandIn`s."""

    def place(self, index: int, param: str) -> str:
        return self.places[index] if self.places else f"{param}[{index}]"

    def before(self, index: int) -> "ChatInput":
        """Return a copy with only the messages before `index`."""
        return replace(self, messages=self.messages[:index])

    def with_content(self, index: int, content: str) -> "ChatInput":
        return self.with_message(index, {**self.messages[index], "content": content})

    def with_message(self, index: int, message: Message) -> "ChatInput":
        messages = list(self.messages)
        messages[index] = message
        return replace(self, messages=messages)


class ChatRenderer:
    """Chooses and applies a model's chat template, and escapes control tokens in messages."""

    def __init__(
        self, templates: Mapping[str, str], vocabulary: Vocabulary, allow_control_tokens: bool
    ) -> None:
        """Compile `templates`, the Jinja sources named `default` and optionally `tool_use`."""
        names = {
            f"{name}_token": vocabulary.token_string(at)
            for name, at in vocabulary.named_ids.items()
        }
        self._templates = {name: ChatTemplate(source, names) for name, source in templates.items()}
        self.source = "\n".join(templates.values())
        self._controls = None if allow_control_tokens else ControlTokenEscaper(vocabulary)
        self._whole_shapes: set[int] = set()
        self.use_tool_format(None)

    def use_tool_format(self, form: ToolFormat | None) -> None:
        """Adapt histories to the format, which is found by rendering and so is known only later."""
        self._adapters = {each: HistoryAdapter(each, form) for each in self._templates.values()}

    def reads(self, variable: str) -> bool:
        """Return whether any of the model's chat templates uses the variable."""
        return any(variable in template.variables for template in self._templates.values())

    def render(self, conversation: ChatInput, add_generation_prompt: bool, then: str = "") -> Text:
        """Apply the chat template to the conversation, and append the caller's text `then`."""
        escaped = self.escaped(conversation)
        marked = self._render(escaped, add_generation_prompt) + self._escape(then, escaped.mark)
        return self._unescape(marked, escaped.mark)

    def render_trial(self, conversation: ChatInput, add_generation_prompt: bool) -> str:
        """Apply the chat template to the gateway's own messages, whatever it may drop of them."""
        return self._apply(self._template_for(conversation), conversation, add_generation_prompt)

    def check_nothing_is_dropped(
        self, conversation: ChatInput, add_generation_prompt: bool, param: str
    ) -> None:
        """Raise `ApiError` if the chat template would leave out a message's text or a call."""
        switches = bool(conversation.tools), add_generation_prompt, repr(conversation.variables)
        shape = hash((shape_of(conversation.messages), *conversation.sampled, *switches))
        if shape in self._whole_shapes:
            return
        skeleton = Skeleton(conversation.messages)
        text = self._render(
            replace(conversation, messages=skeleton.messages), add_generation_prompt
        )
        if part := next(skeleton.missing_from(text, conversation.sampled), None):
            role = conversation.messages[part.message]["role"]
            place = conversation.place(part.message, param)
            place += f" (its {part.name})" if conversation.places else f".{part.name}"
            raise ApiError(
                f"This model's chat template would drop {place}: it "
                f"writes none for a message of the role {role} in that place. Move or remove it, "
                "or set the model's chat_template in the server's config to one that writes it.",
                param,
                code="chat_template_error",
            )
        if len(self._whole_shapes) >= _REMEMBERED_SHAPES:
            self._whole_shapes.clear()
        self._whole_shapes.add(shape)

    def escaped(self, conversation: ChatInput) -> ChatInput:
        """Return the conversation with its control tokens escaped.

        `render` does this itself. Doing it first saves time if parts are rendered many times.
        """
        if conversation.mark:
            return conversation
        parts = [conversation.messages, conversation.tools, dict(conversation.variables)]
        messages, tools, variables = self._escape(parts, mark := new_mark())
        return replace(conversation, messages=messages, tools=tools, variables=variables, mark=mark)

    def render_unfinished(self, conversation: ChatInput) -> Text:
        """Render up to the end of the last message's content, for `continue_final_message`."""
        end = new_mark()
        content = conversation.messages[-1]["content"]
        if not isinstance(content, str):
            raise ApiError("A message with media cannot be continued.", "continue_final_message")
        # The space shows whether the template trims: if so, it would have trimmed the content.
        escaped = self.escaped(conversation.with_content(-1, f"{content}{end} "))
        marked, mark = self._render(escaped, False), escaped.mark
        before, found, after = marked.rpartition(end)
        if not found or end in before or content.strip() not in before.replace(mark, ""):
            message = "The model's chat template rewrites the last message, so it cannot go on."
            raise ApiError(message, "continue_final_message", code="chat_template_error")
        return self._unescape(before if after.startswith(" ") else before.rstrip(), mark)

    def _render(self, escaped: ChatInput, add_generation_prompt: bool) -> str:
        template = self._template_for(escaped)
        adapter = self._adapters[template]
        if escaped.tools and not adapter.writes_tools:
            raise _ignored("tools", "tools")
        if not adapter.writes_calls and any("tool_calls" in each for each in escaped.messages):
            raise _ignored("tool_calls", "messages")
        return self._apply(template, escaped, add_generation_prompt)

    def _apply(self, template: ChatTemplate, chat: ChatInput, add_generation_prompt: bool) -> str:
        messages = self._adapters[template].adapt(chat.messages, chat.tools, chat.sampled)
        variables = {**chat.variables, "tools": chat.tools}
        if chat.has_media:
            return render_with_media(template, messages, add_generation_prompt, variables)
        return template.render(messages, add_generation_prompt, variables)

    def _escape(self, value: Any, mark: str) -> Any:
        return self._controls.escape(value, mark) if self._controls else value

    def _unescape(self, marked: str, mark: str) -> Text:
        return self._controls.unescape(marked, mark) if self._controls else Text(marked)

    def _template_for(self, conversation: ChatInput) -> ChatTemplate:
        for_tools = self._templates.get("tool_use") if conversation.tools else None
        if (template := for_tools or self._templates.get("default")) is None:
            raise ApiError(
                "This model has no chat template. Send a prompt to /v1/completions, "
                "or give the server one with --chat-template, or chat_template in its config.",
                "messages",
                code="chat_template_error",
            )
        if reserved := template.reserved_names & conversation.variables.keys():
            message = f"chat_template_kwargs cannot set '{shorten(min(reserved))}'."
            raise ApiError(message, "chat_template_kwargs")
        return template


def _ignored(name: str, param: str) -> ApiError:
    return ApiError(
        f"This model's chat template would drop {name}. Leave them out, or set the model's "
        "chat_template in the server's config to one that writes them. For a ChatML model, "
        "chat_template: chatml-tools is built in.",
        param,
        code="chat_template_error",
    )
