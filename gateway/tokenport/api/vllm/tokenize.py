"""POST /tokenize and /detokenize"""

from fastapi import APIRouter
from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.examples import PROMPT, QUESTION
from tokenport.api.common.media_inputs import read_media
from tokenport.api.common.messages import Messages, conversation, media_sources
from tokenport.api.common.request_fields import (
    ModelRequest,
    PromptOrMessages,
    TemplateFields,
)
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.errors import over_limit
from tokenport.generation.inputs.conversations import ConversationEncoder
from tokenport.generation.inputs.prompts import (
    Prompt,
    chat_with_media,
    check_text_tokens,
    encode,
    expand_media,
)
from tokenport.media.kinds import InputMedia
from tokenport.models.model import Model
from tokenport.params.field_types import TokenIds
from tokenport.text.tokenizer.base import Text

router = APIRouter(route_class=GatewayRoute, tags=["Tokenizer"])


class TokenizeRequest(PromptOrMessages, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str
    token_strs: list[str] | UnsetType = UNSET


@router.post(
    "/tokenize",
    openapi_extra=examples(prompt={"prompt": PROMPT}, conversation={"messages": [QUESTION]}),
)
async def tokenize(context: RequestContext, request: TokenizeRequest) -> Tokenized:
    """Give the token ids that a prompt or a conversation becomes."""
    model = (await context.resources.acquire_model(request.model, task=None)).model
    prompts = [(media_sources(request.messages or []), 1)]
    (media,) = await read_media(model, prompts, context.state.config)
    return await context.preprocess(
        model, lambda: _tokenize(model, request, media), blocks=bool(media)
    )


@router.post("/detokenize", openapi_extra=examples(ids={"tokens": [504, 3575]}))
async def detokenize(context: RequestContext, request: DetokenizeRequest) -> Detokenized:
    """Give the text of token ids, control tokens included."""
    model = (await context.resources.acquire_model(request.model, task=None)).model
    return await context.preprocess(model, lambda: _decode(model, request))


def _tokenize(model: Model, request: TokenizeRequest, media: list[InputMedia]) -> Tokenized:
    if request.messages is None:
        ids = encode(model, Text(request.prompt or ""), "prompt", spans=False, must_fit=False).ids
    else:
        chat = conversation(model, request.messages, request.chat_template_kwargs, request.tools)
        chat = chat_with_media(model, chat, media)
        tokens = ConversationEncoder(model, chat, "messages", must_fit=False).tokens(request.ending)
        ids = expand_media(Prompt(tokens.ids, "messages"), media).ids
        check_text_tokens(model, len(ids), "messages")
    tokenizer = model.tokenizer
    if request.adds_special_tokens:
        ids = tokenizer.missing_prefix_ids(ids) + ids + tokenizer.suffix_ids
    spellings = (
        list(map(tokenizer.vocabulary.token_string, ids)) if request.return_token_strs else None
    )
    return Tokenized(len(ids), model.context_length, ids, spellings)


def _decode(model: Model, request: DetokenizeRequest) -> Detokenized:
    ids = request.tokens
    check_text_tokens(model, len(ids), "tokens")
    model.check_ids(ids, "tokens")
    tokenizer, limit = model.tokenizer, model.limits.max_text_chars
    # No character has more than four bytes.
    fewest = max(len(ids), sum(map(len, map(tokenizer.vocabulary.piece, ids)))) // 4
    if fewest > limit:
        what = f"tokens would make at least {fewest} characters"
        raise over_limit(what, "max_text_chars", limit, "tokens")
    spell = tokenizer.vocabulary.token_string
    spellings = list(map(spell, ids)) if request.return_token_strs else UNSET
    return Detokenized(tokenizer.decode(ids)[0], spellings)
