"""POST /tokenize and /detokenize"""

from tokenport.api import replies
from tokenport.api.exchange import Exchange
from tokenport.api.messages import conversation
from tokenport.api.requests import DetokenizeRequest, TokenizeRequest
from tokenport.errors import over_limit
from tokenport.generation.dialogue import Dialogue
from tokenport.generation.model import Model
from tokenport.generation.prompts import encode
from tokenport.text.tokenizer import Text


async def tokenize(exchange: Exchange, request: TokenizeRequest) -> None:
    """Give the token ids that a prompt or a conversation becomes."""
    target = exchange.claims.hold(request.model, task=None)
    await exchange.reply(await exchange.prepare(target, lambda: _tokenize(target.model, request)))


async def detokenize(exchange: Exchange, request: DetokenizeRequest) -> None:
    """Give the text of token ids, control tokens included."""
    target = exchange.claims.hold(request.model, task=None)
    await exchange.reply(
        await exchange.prepare(target, lambda: _decode(target.model, request.tokens))
    )


def _tokenize(model: Model, request: TokenizeRequest) -> replies.Tokenized:
    if request.messages is None:
        ids = encode(model, Text(request.prompt or ""), "prompt", spans=False, must_fit=False).ids
    else:
        chat = conversation(model, request.messages, request.chat_template_kwargs, request.tools)
        ids = Dialogue(model, chat, "messages", must_fit=False).tokens(request.ending).ids
    tokenizer = model.text.tokenizer
    if request.adds_special_tokens:
        ids = tokenizer.lead_for(ids) + ids + tokenizer.suffix_ids
    spellings = list(map(tokenizer.vocabulary.spell, ids)) if request.return_token_strs else None
    return replies.Tokenized(len(ids), model.context_length, ids, spellings)


def _decode(model: Model, ids: list[int]) -> replies.Detokenized:
    model.check_ids(ids, "tokens")
    tokenizer, limit = model.text.tokenizer, model.limits.max_text_chars
    # No character has more than four bytes.
    fewest = max(len(ids), sum(map(len, map(tokenizer.vocabulary.piece, ids)))) // 4
    if fewest > limit:
        what = f"tokens would make at least {fewest} characters"
        raise over_limit(what, "max_text_chars", limit, "tokens")
    return replies.Detokenized(tokenizer.decode(ids)[0])
