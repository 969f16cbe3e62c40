"""A chat request in the form that every dialect translates to, and its way to a plan."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenport.api.common.constraints import (
    ReplyConstraints,
    check_grammar,
    convert_gbnf,
    reply_format,
    with_grammar,
)
from tokenport.api.common.media_inputs import check_fields, read_media
from tokenport.api.common.messages import Message, conversation, new_call_id
from tokenport.api.http.context import RequestContext
from tokenport.errors import ApiError
from tokenport.generation.inputs.carried_ids import CarriedIds
from tokenport.generation.inputs.conversations import ConversationEncoder, Ending
from tokenport.generation.inputs.prompts import Prompt, chat_prompt, chat_with_media, expand_media
from tokenport.generation.limits import check_alternatives, check_sequences
from tokenport.generation.plan import OutputOptions, Plan
from tokenport.generation.prepare import prepare
from tokenport.media.kinds import InputMedia, MediaSource
from tokenport.models.model import Model
from tokenport.models.target import Target
from tokenport.params.sampling_fields import GenerationFields
from tokenport.sessions.session_call import SessionCall
from tokenport.text.chat.renderer import ChatInput


class NeutralChat(Struct, frozen=True):
    fields: GenerationFields
    constraints: ReplyConstraints
    messages: list[Message]
    media: list[MediaSource]
    """The messages' images, sounds and videos, in order."""
    variables: dict[str, Any]
    """Further variables for the chat template."""
    ending: Ending
    output: OutputOptions
    streams_calls: bool
    add_special_tokens: bool = False
    param: str = "messages"
    places: Sequence[str] = ()
    """Each message's place in the request, unless that is its index in `param`."""
    carried: Mapping[int, CarriedIds] = {}
    """The ids that came with the reasoning of assistant messages, by the message's index."""


async def plan_chat(context: RequestContext, target: Target, chat: NeutralChat) -> Plan:
    model, grammars = target.model, context.state.grammars
    media = await _media(context, model, chat) if chat.media else []
    await convert_gbnf(model, chat.constraints, grammars)
    blocks = bool(chat.constraints.constrained_by or media)
    work = partial(_plan, target, chat, media, context.resources.session)
    plan = await context.preprocess(model, work, chat.fields.candidates, blocks)
    return await check_grammar(plan, grammars)


async def count_prompt_tokens(context: RequestContext, model: Model, chat: NeutralChat) -> int:
    """Return the length of the chat's prompt, which need not fit the context."""
    media = await _media(context, model, chat)
    work = partial(_prompt, model, chat, media, context.resources.session, must_fit=False)
    prompt, _ = await context.preprocess(model, work, blocks=bool(media))
    return len(prompt.ids)


async def _media(context: RequestContext, model: Model, chat: NeutralChat) -> list[InputMedia]:
    check_fields(chat.fields, chat.media)
    prompts = [(chat.media, chat.fields.candidates)]
    return (await read_media(model, prompts, context.state.config, chat.param))[0]


def _plan(
    target: Target, chat: NeutralChat, media: list[InputMedia], session: SessionCall | None
) -> Plan:
    model, fields, constraints = target.model, chat.fields, chat.constraints
    check_alternatives(chat.output.logprobs, model.limits, "top_logprobs")
    check_alternatives(chat.output.prompt_logprobs, model.limits, "prompt_logprobs")
    check_sequences(fields.candidates, model.limits, "n")
    prompt, last_text = _prompt(model, chat, media, session, fields.truncate_prompt_tokens is None)
    continued = chat.messages[-1].for_template(False)["content"] if chat.ending == "open" else None
    reply = reply_format(model, constraints, last_text, continued, chat.streams_calls)
    is_thinking = reply and reply.phase == "thinking"
    if (field := constraints.constrained_by) and continued and not is_thinking:
        message = f"{field} holds for a whole message, so it cannot go on with one that has begun."
        raise ApiError(message, chat.places[-1] if chat.places else "continue_final_message")
    output = replace(chat.output, reply=reply, lora=target.lora_key, is_recorded=bool(session))
    output = with_grammar(output, model, constraints)
    plan = prepare(model, [prompt], fields, output, model.context_length)
    return session.recorded(target, plan, partial(new_call_id, model)) if session else plan


def _prompt(
    model: Model,
    chat: NeutralChat,
    media: list[InputMedia],
    session: SessionCall | None,
    must_fit: bool,
) -> tuple[Prompt, str]:
    """Return the prompt, and the end of its text."""
    tools = [tool.for_template() for tool in chat.constraints.tools]
    given = conversation(model, chat.messages, chat.variables, tools, chat.param)
    given = replace(given, places=chat.places)
    salt, carried, known = chat.fields.cache_salt, chat.carried, None
    if session:
        urls = [each.identity for each in chat.media]
        known = session.known_start(model, given, urls, chat.ending, chat.param)
        # In a session, an edited message is no error, even if it still has its ids.
        given, carried = replace(given, sampled={}), {**carried, **_as_carried(given)}
    given = chat_with_media(model, given, media)
    encoder = ConversationEncoder(model, given, chat.param, must_fit, carried, salt)
    if known:
        encoder.start_from(known)
    tokens = encoder.tokens(chat.ending)
    prompt = chat_prompt(model, tokens.ids, chat.param, chat.add_special_tokens and not known)
    return expand_media(prompt, media), tokens.last_text


def _as_carried(chat: ChatInput) -> dict[int, CarriedIds]:
    turns = ((at, ids, chat.messages[at]) for at, ids in chat.sampled.items())
    return {
        at: CarriedIds.of_turn(ids, message.get("reasoning_content", ""), message["content"])
        for at, ids, message in turns
        if isinstance(message["content"], str)
    }
