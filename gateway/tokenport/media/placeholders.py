"""Expansion of a prompt's placeholders into the tokens of its images, sounds and videos.

It has two steps. Any text that the processor writes around an input goes in before the prompt is
tokenised, since it can merge with its neighbours. One token marks the rest, which goes in after.
"""

import re
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from tokenport.errors import ApiError, ErrorCode
from tokenport.media.kinds import KINDS, InputMedia
from tokenport_adapters.protocol import Media

K = TypeVar("K")
_ID_BYTES = array("I").itemsize


def marked_text(each: InputMedia, spell: Callable[[int], str]) -> str:
    """Return what takes the place of an input's placeholder in a text."""
    expansion = each.expansion
    return expansion.before + spell(expansion.marker) + expansion.after


def mark_text(
    text: str, media: Sequence[InputMedia], spell: Callable[[int], str], param: str
) -> tuple[str, list[InputMedia]]:
    """Return a text with each placeholder marked, and the inputs in the order of their places."""
    queues = _by_kind(media, lambda each: each.expansion.placeholder)
    for placeholder, own in queues.items():
        _check_count(text.count(placeholder), own, placeholder, param)
    ordered = []

    def replacement(match: re.Match[str]) -> str:
        ordered.append(queues[match[0]].popleft())
        return marked_text(ordered[-1], spell)

    return re.sub("|".join(map(re.escape, queues)), replacement, text), ordered


def mark_ids(
    ids: list[int], media: Sequence[InputMedia], encode: Callable[[str], list[int]], param: str
) -> tuple[list[int], list[InputMedia]]:
    """Do as `mark_text` does for ids, which have either placeholders or all of the media's tokens.

    The caller's own ids are never tokenised again.
    """
    queues, packed = _by_kind(media, lambda each: each.kind).values(), _packed(ids)
    whole = [_find_in_turn(packed, [x.expansion.ids for x in own]) for own in queues]
    is_expanded = all(len(found) == len(own) for found, own in zip(whole, queues, strict=True))
    places: list[tuple[tuple[int, int], InputMedia]] = []
    for own, found in zip(queues, whole, strict=True):
        if not is_expanded:
            written = own[0].expansion.placeholder_ids
            found = _find_in_turn(packed, [written] * (len(own) + 1))
            _check_count(len(found), own, f"token ids {list(written)}", param)
        places += zip(found, own, strict=True)
    places.sort(key=lambda place: place[0])
    marked, done = [], 0
    for (start, end), each in places:
        texts = () if is_expanded else (each.expansion.before, each.expansion.after)
        before, after = [encode(text) if text else [] for text in texts] or ([], [])
        marked += [*ids[done:start], *before, each.expansion.marker, *after]
        done = end
    return marked + ids[done:], [each for _, each in places]


def expand(
    ids: list[int], media: Sequence[InputMedia], param: str
) -> tuple[list[int], tuple[Media, ...]]:
    """Return the ids with each input's marker expanded, and the inputs with their places."""
    markers = _by_kind(media, lambda each: each.expansion.marker)
    for marker, own in markers.items():
        _check_count(ids.count(marker), own, f"token id {marker}", param)
    places = [at for at, token in enumerate(ids) if token in markers]
    if [ids[at] for at in places] != [each.expansion.marker for each in media]:
        raise _misplaced(f"The prompt made of {param} has its media in another order.", param)
    # The model would take such a token for a part of an input.
    soft = {each.expansion.soft_token for each in media} - markers.keys()
    if stray := soft.intersection(ids[: places[-1]]):
        message = f"{param} has token id {min(stray)}, which only the model's processor may write."
        raise _misplaced(message, param)
    prompt, placed = ids[: places[0]], []
    for each, at, end in zip(media, places, [*places[1:], len(ids)], strict=True):
        if each.expansion.needs_gap and prompt[-1:] == [each.expansion.soft_token]:
            raise _misplaced(f"{param} needs a token between two placeholders.", param)
        placed.append(_placed(each, len(prompt)))
        prompt += [*each.expansion.ids, *ids[at + 1 : end]]
    return prompt, tuple(placed)


def _placed(each: InputMedia, start: int) -> Media:
    expansion = each.expansion
    return Media(
        *(each.kind, each.content_type, each.data, each.digest, expansion.marker),
        start,
        start + len(expansion.ids),
        video=each.video,
        options=expansion.options,
        adds_text=bool(expansion.before or expansion.after),
    )


def _by_kind(
    media: Sequence[InputMedia], key: Callable[[InputMedia], K]
) -> dict[K, deque[InputMedia]]:
    groups: dict[K, deque[InputMedia]] = {}
    for each in media:
        groups.setdefault(key(each), deque()).append(each)
    return groups


def _packed(ids: Sequence[int]) -> bytes:
    return array("I", ids).tobytes()


def _find_in_turn(packed: bytes, runs: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """Return the span of each run of ids after the one before, as far as they are found."""
    spans, at = [], 0
    for run in map(_packed, runs):
        while (at := packed.find(run, at)) > 0 and at % _ID_BYTES:
            at += 1
        if at < 0:
            break
        spans.append((at // _ID_BYTES, (at := at + len(run)) // _ID_BYTES))
    return spans


def _check_count(count: int, media: Sequence[InputMedia], placeholder: str, param: str) -> None:
    if count != len(media):
        problem = f"{count} placeholders ({placeholder}) for {len(media)}"
        message = f"The prompt made of {param} has {problem} {KINDS[media[0].kind].plural}."
        raise _misplaced(message, param)


def _misplaced(message: str, param: str) -> ApiError:
    code: ErrorCode = "chat_template_error" if param.startswith("messages") else "invalid_value"
    return ApiError(message, param, code=code)
