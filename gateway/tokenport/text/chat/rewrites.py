"""Changes to a conversation that keep its meaning, and make some chat template write all of it."""

import json
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise, takewhile
from typing import Any

from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import ToolFormat, fill
from tokenport.text.chat.template import Message

Messages = list[Message]
Rewrite = Callable[[Messages], Messages]

INSTRUCTIONS = ("system", "developer")


def with_content_parts(messages: Messages) -> Messages:
    return [{**each, "content": _parts(each["content"])} for each in messages]


def with_reasoning_on_every_turn(messages: Messages) -> Messages:
    return [
        {"reasoning_content": "", **each} if each["role"] == "assistant" else each
        for each in messages
    ]


def with_reasoning_as_a_part(messages: Messages) -> Messages:
    def written(message: Message) -> Message:
        thought = [{"type": "thinking", "thinking": message["reasoning_content"]}]
        return {**message, "content": _joined(thought, message["content"])}

    return [written(each) if each.get("reasoning_content") else each for each in messages]


def with_null_content_beside_calls(messages: Messages) -> Messages:
    return [
        {**each, "content": each["content"] or None} if "tool_calls" in each else each
        for each in messages
    ]


def with_arguments_as_strings(messages: Messages) -> Messages:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], str):
            return call
        text = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return [
        {**each, "tool_calls": list(map(written, each["tool_calls"]))}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def with_calls_as_text(form: ToolFormat, messages: Messages) -> Messages:
    def written(message: Message) -> Message:
        text = _joined(message["content"], write_calls(form, message["tool_calls"]), between="\n")
        return {**_without(message, "tool_calls"), "content": text}

    return [written(each) if "tool_calls" in each else each for each in messages]


def with_names_on_results(messages: Messages) -> Messages:
    named = list(messages)
    for at, (turn, number) in _answered_calls(messages).items():
        name = messages[turn]["tool_calls"][number]["function"]["name"]
        named[at] = {"name": name, **messages[at]}
    return named


class SampledCallId(str):
    """A call's id as the model wrote it, in a turn that keeps its tokens."""


def with_sampled_ids(ids: list[str], messages: Messages) -> Messages:
    """Give the first message's calls these ids, and the results after it too."""
    calls = zip(messages[0]["tool_calls"], ids, strict=True)
    changed = [{**messages[0], "tool_calls": [{**x, "id": SampledCallId(own)} for x, own in calls]}]
    return _with_results_matched(messages, changed + messages[1:])


def with_ids_spelled(spelling: str, messages: Messages) -> Messages:
    """Give the calls the ids that the model would write, numbered through the conversation."""
    changed, count = list(messages), 0
    for at, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call
                if isinstance(call.get("id"), SampledCallId)
                else {
                    **call,
                    "id": fill(spelling, name=call["function"]["name"], index=str(number)),
                }
                for number, call in enumerate(message["tool_calls"], count)
            ]
            changed[at], count = {**message, "tool_calls": calls}, count + len(calls)
    return _with_results_matched(messages, changed)


def _with_results_matched(messages: Messages, changed: Messages) -> Messages:
    """Give each result the new id of the call that it answered."""
    for at, (turn, number) in _answered_calls(messages).items():
        changed[at] = {**messages[at], "tool_call_id": changed[turn]["tool_calls"][number]["id"]}
    return changed


def with_one_call_a_turn(messages: Messages) -> Messages:
    """Split parallel calls into turns, each followed by its results."""
    answered, results = _answered_calls(messages), dict[tuple[int, int], Messages]()
    for at, call in answered.items():
        results.setdefault(call, []).append(messages[at])
    split = []
    for at, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": message["role"], "content": ""} if number else message
            split += [{**turn, "tool_calls": [call]}, *results.get((at, number), ())]
        if "tool_calls" not in message and at not in answered:
            split.append(message)
    return split


def text_into_reasoning(message: Message) -> Messages:
    reasoning = _joined(message.get("reasoning_content", ""), message["content"])
    return [{**message, "content": "", "reasoning_content": reasoning}]


def text_into_own_turn(message: Message) -> Messages:
    text = _without(_without(message, "tool_calls"), "reasoning_content")
    return [text, {**message, "content": ""}]


def with_text_beside_calls_moved(
    move: Callable[[Message], Messages], is_past: bool, messages: Messages
) -> Messages:
    """Move the text of messages that have calls, in the past turns or else in the open one."""
    ends = [at for at, each in enumerate(messages) if each["role"] == "user" or _is_answer(each)]
    last_end = max(ends, default=0)
    moved = []
    for at, message in enumerate(messages):
        has_both = "tool_calls" in message and message["content"]
        moved += move(message) if has_both and (at < last_end) == is_past else [message]
    return moved


def with_text_beside_calls_in_the_answer(messages: Messages) -> Messages:
    """Put the text of messages that have calls at the start of the answer that ends their turn."""
    changed, waiting = list(messages), list[int]()
    for at, message in enumerate(messages):
        if "tool_calls" in message:
            waiting.append(at)
        elif _is_answer(message):
            texts = [messages[each]["content"] for each in [*waiting, at]]
            changed[at] = {**message, "content": _joined(*texts)}
            for each in waiting:
                changed[each] = {**messages[each], "content": ""}
        if message["role"] == "user" or _is_answer(message):
            waiting = []
    return changed


def with_user_messages_merged(messages: Messages) -> Messages:
    merged = []
    for role, run in groupby(messages, lambda message: message["role"]):
        alike = list(run)
        merged += [_merged(alike)] if role == "user" else alike
    return merged


def with_leading_instructions_merged(roles: tuple[str, str], messages: Messages) -> Messages:
    """Merge the instructions that open a conversation, if two in a row have these roles."""
    leading = _leading(messages)
    if roles not in pairwise(each["role"] for each in leading):
        return messages
    return [_merged(leading), *messages[len(leading) :]]


def with_role_changed(old: str, new: str, messages: Messages, start: int = 0) -> Messages:
    return [
        {**each, "role": new} if each["role"] == old and at >= start else each
        for at, each in enumerate(messages)
    ]


def with_late_role_changed(old: str, new: str, messages: Messages) -> Messages:
    """Change the role of the instructions that do not open the conversation."""
    return with_role_changed(old, new, messages, len(_leading(messages)))


def with_further_role_changed(old: str, new: str, messages: Messages) -> Messages:
    """Change the role of the late instructions that follow some other instruction."""
    given = (at for at, each in enumerate(messages) if each["role"] in INSTRUCTIONS)
    return with_role_changed(old, new, messages, len(_leading(messages)) or next(given, 0) + 1)


def with_instructions_in_the_last_question(messages: Messages) -> Messages:
    """For a template that writes them there, but only if that is the very last message."""
    leading = _leading(messages)
    rest = messages[len(leading) :]
    questions = [at for at, each in enumerate(rest) if each["role"] == "user"]
    if not (leading and questions) or questions[-1] == len(rest) - 1:
        return messages
    rest[questions[-1]] = {**_merged([*leading, rest[questions[-1]]]), "role": "user"}
    return rest


def with_instruction_added(text: str, messages: Messages) -> Messages:
    leading = _leading(messages)
    added = _merged([*leading[-1:], {"role": "system", "content": text}])
    return [*leading[:-1], added, *messages[len(leading) :]]


def _answered_calls(messages: Messages) -> dict[int, tuple[int, int]]:
    """Return for each result the indices of its message and its call: by id, or else in order."""
    answered = {}
    for turn, results in _rounds(messages):
        calls = messages[turn]["tool_calls"]
        ids = {call.get("id"): number for number, call in enumerate(calls)}
        for position, at in enumerate(results):
            by_id = (
                ids.get(messages[at].get("tool_call_id", "")) if len(ids) == len(calls) else None
            )
            answered[at] = turn, min(position, len(calls) - 1) if by_id is None else by_id
    return answered


def _rounds(messages: Messages) -> Iterator[tuple[int, list[int]]]:
    """Yield the index of each message with calls, and those of the results straight after it."""
    for turn, message in enumerate(messages):
        if "tool_calls" in message:
            following = range(turn + 1, len(messages))
            yield turn, list(takewhile(lambda at: messages[at]["role"] == "tool", following))


def _leading(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message["role"] in INSTRUCTIONS, messages))


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _merged(messages: Messages) -> Message:
    return {**messages[0], "content": _joined(*(each["content"] for each in messages))}


def _joined(*contents: Any, between: str = "\n\n") -> Any:
    if all(isinstance(each, str) for each in contents):
        return between.join(filter(None, contents))
    return [part for each in contents if each for part in _parts(each)]


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}
