"""Prompts and messages in the forms that several routes accept."""

from typing import cast

from tokenport.api.requests import Prompts, TemplateFields
from tokenport.config import Limits
from tokenport.generation.limits import check_sequences
from tokenport.generation.model import Model
from tokenport.text.chat import Conversation
from tokenport.text.tokenizer import Text


def each_prompt(
    prompts: Prompts, limits: Limits, field: str = "prompt"
) -> dict[str, str | list[int]]:
    """The prompts, each under its name in the request."""
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        return {field: prompts}
    check_sequences(len(prompts), limits, field)
    several = cast(list[str | list[int]], prompts)
    return {f"{field}[{index}]": prompt for index, prompt in enumerate(several)}


def chat_text(model: Model, conversation: Conversation, fields: TemplateFields) -> Text:
    if fields.continue_final_message:
        return model.text.chat.render_unfinished(conversation)
    return model.text.chat.render(conversation, fields.add_generation_prompt is not False)
