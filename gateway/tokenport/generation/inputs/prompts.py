"""Turns what a caller sent into token ids that are known to fit the model."""

from msgspec import Struct
from msgspec.structs import replace

from tokenport.errors import ApiError, PromptTooLong, over_limit
from tokenport.media import placeholders
from tokenport.media.kinds import InputMedia
from tokenport.models.model import Model
from tokenport.text.budget import charge_budget
from tokenport.text.chat.media_parts import MediaStandIn, with_stand_ins
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.tokenizer.base import Encoding, Text
from tokenport_adapters.protocol import Media

# A text of up to this many bytes is tokenised in half a second or so, whatever it holds.
_SAFE_BYTES = 2**19
_SLICE_CHARS = 2**14
# More than the tokens that cutting a text in two can add.
_TOKENS_A_CUT = 128


class Prompt(Struct, frozen=True):
    ids: list[int]
    param: str
    """The prompt's place in the request, such as `prompt[3]`."""
    text: str | None = None
    """The text that the caller wrote, in which `offsets` place each id."""
    offsets: list[int] | None = None
    media: tuple[Media, ...] = ()
    is_empty: bool = False
    """Whether the caller gave no token, so that `ids` only stand in."""


def text_prompt(
    model: Model, text: Text, param: str, add_special: bool, *, offsets: bool, must_fit: bool
) -> Prompt:
    encoding = encode(model, text, param, spans=offsets, must_fit=must_fit)
    before, after = _special_tokens_around(model, encoding.ids, param, add_special)
    ids = [*before, *encoding.ids, *after]
    if not offsets:
        return Prompt(ids, param, is_empty=not encoding.ids)
    starts = [start for start, _ in encoding.spans]
    starts = [0] * len(before) + starts + [len(text.string)] * len(after)
    return Prompt(ids, param, text.string, starts, is_empty=not encoding.ids)


def chat_prompt(model: Model, ids: list[int], param: str, add_special: bool) -> Prompt:
    before, after = _special_tokens_around(model, ids, param, add_special)
    return Prompt([*before, *ids, *after], param)


def _special_tokens_around(
    model: Model, ids: list[int], param: str, add_special: bool
) -> tuple[list[int], list[int]]:
    tokenizer = model.tokenizer
    before, after = (
        (tokenizer.missing_prefix_ids(ids), tokenizer.suffix_ids) if add_special else ([], [])
    )
    return before if before or ids or after else [start_token(model, param)], after


def chat_with_media(model: Model, chat: ChatInput, media: list[InputMedia]) -> ChatInput:
    """Return a chat whose prompt will have a marker for each input, for `expand_media`."""
    if not media:
        return chat
    spell = model.vocabulary.token_string
    stand_ins = [
        MediaStandIn(number, each.expansion.placeholder, placeholders.marked_text(each, spell))
        for number, each in enumerate(media)
    ]
    return replace(chat, messages=with_stand_ins(chat.messages, stand_ins), has_media=True)


def expand_media(prompt: Prompt, media: list[InputMedia]) -> Prompt:
    if not media:
        return prompt
    charge_budget()
    ids, placed = placeholders.expand(prompt.ids, media, prompt.param)
    return Prompt(ids, prompt.param, media=placed)


def media_prompt(
    model: Model, given: str | list[int], media: list[InputMedia], param: str
) -> Prompt:
    """Return the prompt of a text or of ids in which the caller has placed the media."""
    if isinstance(given, list):
        encode_text = model.tokenizer.encode_continuation
        ids, media = placeholders.mark_ids(given, media, encode_text, param)
        return expand_media(Prompt(ids, param), media)
    text, media = placeholders.mark_text(given, media, model.vocabulary.token_string, param)
    prompt = text_prompt(model, Text(text), param, True, offsets=False, must_fit=True)
    return expand_media(prompt, media)


def id_prompt(model: Model, ids: list[int], param: str) -> Prompt:
    if ids:
        return Prompt(ids, param)
    return Prompt([start_token(model, param)], param, "", [0], is_empty=True)


def with_bos(prompt: Prompt, bos: int | None) -> Prompt:
    """Return the prompt, or if it is empty and a `bos_token_id` was given, that token alone."""
    return Prompt([bos], prompt.param, "", [0]) if prompt.is_empty and bos is not None else prompt


def encode(model: Model, text: Text, param: str, *, spans: bool, must_fit: bool) -> Encoding:
    check_size(model, text.string, param, must_fit)
    encoding = model.tokenizer.encode(text, spans)
    if not must_fit:
        check_text_tokens(model, len(encoding.ids), param)
    return encoding


def check_size(model: Model, string: str, param: str, must_fit: bool) -> None:
    """Refuse at once a text that would take long to tokenise only to be refused then."""
    fewest = len(string) // model.vocabulary.longest_piece
    if must_fit and fewest > model.context_length:
        raise too_long(model, param, fewest)
    if len(string) > (limit := model.limits.max_text_chars):
        raise over_limit(f"{param} has {len(string)} characters", "max_text_chars", limit, param)
    charge_budget()
    if len(string) * 4 <= _SAFE_BYTES:
        return
    fewest = _count_in_slices(
        model, string, model.context_length if must_fit else _most_tokens(model)
    )
    if must_fit and fewest > model.context_length:
        raise too_long(model, param, fewest)
    check_text_tokens(model, fewest, param)


def check_text_tokens(model: Model, count: int, param: str) -> None:
    """Refuse a text that need not fit the context, if it has too many tokens even so."""
    if count > model.limits.max_text_tokens and count > (most := _most_tokens(model)):
        raise over_limit(f"{param} has {count} tokens or more", "max_text_tokens", most, param)


def _most_tokens(model: Model) -> int:
    return max(model.limits.max_text_tokens, model.context_length)


def _count_in_slices(model: Model, string: str, most: int) -> int:
    """Return a lower bound on a text's tokens. Stop once it is past `most`, or cannot go far past.

    Tokenising takes over 100 bytes of memory for each byte of text, so a long one is sized first.
    """
    fewest, bytes_left = 0, len(string) if string.isascii() else len(string.encode())
    for start in range(0, len(string), _SLICE_CHARS):
        # No token is shorter than a byte.
        if fewest > most or fewest + bytes_left <= max(most, fewest + _SAFE_BYTES):
            break
        charge_budget()
        part = string[start : start + _SLICE_CHARS]
        fewest += max(0, len(model.tokenizer.encode(Text(part)).ids) - _TOKENS_A_CUT)
        bytes_left -= len(part.encode())
    return fewest


def check_fits(model: Model, ids: list[int], param: str) -> None:
    if len(ids) > model.context_length:
        raise too_long(model, param, len(ids), f"has {len(ids)} tokens")
    charge_budget(len(ids))
    model.check_ids(ids, param)


def start_token(model: Model, param: str) -> int:
    """Return the token that an empty prompt stands for, since a model needs at least one."""
    named = model.vocabulary.named_ids
    candidates = [*(named[name] for name in ("bos", "eos") if name in named), *model.text.eos_ids]
    if not candidates:
        raise ApiError(f"{param} is empty, and this model has no BOS or end token.", param)
    return candidates[0]


def too_long(model: Model, param: str, tokens: int, problem: str = "") -> ApiError:
    problem, limit = problem or f"has at least {tokens} tokens", model.context_length
    message = f"{param} {problem}, but the model's context length is {limit}."
    return PromptTooLong(message, param, tokens, limit)
