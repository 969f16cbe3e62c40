"""Finds by trial how a chat template must be given a conversation, so that it writes all of it.

The rewrites are chosen once for a template, and not for each request. So a conversation's earlier
turns are written the same way as it grows.
"""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any

from tokenport.errors import ApiError
from tokenport.formats.call_writer import write_calls
from tokenport.formats.descriptions import ToolFormat
from tokenport.text.chat import rewrites
from tokenport.text.chat.rewrites import INSTRUCTIONS, Messages, Rewrite
from tokenport.text.chat.skeleton import Skeleton
from tokenport.text.chat.template import ChatTemplate, Message
from tokenport.text.chat.trial_messages import ANSWER, QUESTION, TOOLS, calling, result, said

_THOUGHT = "A thought."
_PAST = [ANSWER, QUESTION]
_ROUND = [QUESTION, calling(), result()]


class HistoryAdapter:
    """The rewrites that one chat template needs."""

    def __init__(self, template: ChatTemplate, form: ToolFormat | None) -> None:
        self._template, self._form = template, form
        self._rewrites: list[Rewrite] = []
        """The later that one is chosen, the earlier it is applied."""
        self._mend([[QUESTION]], [rewrites.with_content_parts])
        self._mend([[QUESTION, *_PAST]], [rewrites.with_reasoning_on_every_turn])
        self._choose_for_reasoning()
        self._lists_tools = TOOLS[0]["function"]["name"] in (self._text([QUESTION], TOOLS) or "")
        self.writes_calls = self._choose_for_calls()
        self.writes_tools = self._lists_tools or bool(self.writes_calls and form)
        self._mend([[QUESTION, QUESTION]], [rewrites.with_user_messages_merged])
        if self.writes_calls:
            self._choose_for_turns_with_calls()
        self._choose_for_instructions()
        self._hoisted = [
            role for role in INSTRUCTIONS if not self._writes(_late(role), sampled=(1,))
        ]

    def adapt(
        self, messages: Messages, tools: list[dict[str, Any]] | None, sampled: Iterable[int] = ()
    ) -> Messages:
        if self._hoisted and (first := min(sampled, default=None)) is not None:
            # The start of the prompt is fixed by now, so nothing can be moved there.
            for role in self._hoisted:
                messages = rewrites.with_role_changed(role, "user", messages, first)
        if tools and self._form and not self._lists_tools:
            messages = rewrites.with_instruction_added(_describe(tools, self._form), messages)
        return self._rewritten(messages)

    def _choose_for_reasoning(self) -> None:
        trial = [QUESTION, ANSWER | {"reasoning_content": _THOUGHT}]
        plain, in_parts = self._text(trial), self._text(rewrites.with_reasoning_as_a_part(trial))
        # A template that reads no parts may print their list.
        is_read = in_parts and _THOUGHT in in_parts and f"'{_THOUGHT}'" not in in_parts
        if is_read and _THOUGHT not in (plain or ""):
            self._rewrites.append(rewrites.with_reasoning_as_a_part)

    def _choose_for_calls(self) -> bool:
        """Choose the form of calls and results, and return whether the template then has them."""
        options: list[Rewrite] = [
            rewrites.with_names_on_results,
            rewrites.with_null_content_beside_calls,
            rewrites.with_arguments_as_strings,
        ]
        mixes = [mix for size in (1, 2, 3) for mix in combinations(options, size)]
        if self._form and self._lists_tools:
            as_text = partial(rewrites.with_calls_as_text, self._form)
            mixes += [(as_text,), (as_text, rewrites.with_names_on_results)]
        if not (self._mend([_ROUND], *mixes) or self._mend([_ROUND[:2]], *mixes)):
            return False
        bare, named = (
            self._text([*_ROUND[:2], result() | x], TOOLS) for x in ({}, {"name": "nAmE"})
        )
        if named and named != bare and bare in [named.replace("nAmE", x) for x in ("", "unknown")]:
            self._rewrites.append(rewrites.with_names_on_results)
        if self._form and self._form.history_id:
            self._rewrites.append(partial(rewrites.with_ids_spelled, self._form.history_id))
        return True

    def _choose_for_turns_with_calls(self) -> None:
        spoken = calling() | {"content": "On it."}
        turns = [[QUESTION, spoken | x, result()] for x in ({}, {"reasoning_content": _THOUGHT})]
        moves = rewrites.text_into_reasoning, rewrites.text_into_own_turn
        moved = partial(partial, rewrites.with_text_beside_calls_moved)
        self._mend(turns, *([moved(move, False)] for move in moves))
        past = [[moved(move, True)] for move in moves]
        trials = [turn + _PAST for turn in turns]
        self._mend(trials, *past, [rewrites.with_text_beside_calls_in_the_answer])
        parallel = [QUESTION, calling(count=2), result(), result(1)]
        self._mend([parallel], [rewrites.with_one_call_a_turn])

    def _choose_for_instructions(self) -> None:
        system, developer = map(said, INSTRUCTIONS)
        # A template that refuses them says that its model was not trained on any.
        if self._text([system, QUESTION]) is not None:
            self._mend(
                [[system, QUESTION]], [partial(rewrites.with_role_changed, "system", "user")]
            )
            moved = [rewrites.with_instructions_in_the_last_question]
            self._mend([[system, QUESTION, ANSWER]], moved)
            self._choose_for_further("system", [("system", "system")], ["user"])
        as_system = partial(rewrites.with_role_changed, "developer", "system")
        if self._template.names_developer_role:
            self._mend([[developer, QUESTION], [developer, QUESTION, *_PAST]], [as_system])
        else:
            self._rewrites.append(as_system)
        pairs = [(a, b) for a, b in product(INSTRUCTIONS, repeat=2) if "developer" in (a, b)]
        self._choose_for_further("developer", pairs, ["system", "user"])

    def _choose_for_further(
        self, role: str, pairs: list[tuple[str, str]], stand_ins: list[str]
    ) -> None:
        """Choose for instructions that come after other instructions, or after other messages."""
        for pair in pairs:
            merged = partial(rewrites.with_leading_instructions_merged, pair)
            self._mend([[*map(said, pair), QUESTION]], [merged])
        late, further = (
            [[partial(change, role, new)] for new in stand_ins]
            for change in (rewrites.with_late_role_changed, rewrites.with_further_role_changed)
        )
        self._mend([_late(role)], *late)
        self._mend([[said("system"), *_late(role)], [said(role), *_late(role)]], *further)

    def _mend(self, trials: list[Messages], *remedies: Sequence[Rewrite]) -> bool:
        """Keep the first remedy with which every trial is written whole, if one is needed."""
        chosen = self._rewrites
        for remedy in ((), *remedies):
            self._rewrites = [*chosen, *remedy]
            if all(map(self._writes, trials)):
                return True
        self._rewrites = chosen
        return False

    def _writes(self, messages: Messages, sampled: Sequence[int] = ()) -> bool:
        skeleton, has_calls = Skeleton(messages), any("tool_calls" in each for each in messages)
        text = self._text(skeleton.messages, TOOLS if has_calls else None)
        # A template that expects arguments as a string prints an object as Python does.
        return bool(
            text and "{'x': '" not in text and not any(skeleton.missing_from(text, sampled))
        )

    def _text(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str | None:
        variables, prompted = {"tools": tools}, messages[-1]["role"] != "assistant"
        try:
            return self._template.render(self._rewritten(messages), prompted, variables)
        except ApiError:
            return None

    def _rewritten(self, messages: Messages) -> Messages:
        for rewrite in reversed(self._rewrites):
            messages = rewrite(messages)
        return list(map(_with_reasoning_under_all_names, messages))


def _late(role: str) -> Messages:
    return [QUESTION, ANSWER, said(role), QUESTION]


def _with_reasoning_under_all_names(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    return dict.fromkeys(("reasoning", "thinking", "tool_plan"), reasoning) | message


def _describe(tools: list[dict[str, Any]], form: ToolFormat) -> str:
    """Return the instruction for a template that writes calls, but leaves the tools to its user."""
    listed = "\n".join(json.dumps(each.get("function", each), ensure_ascii=False) for each in tools)
    example = {"function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}
    return (
        f"## Tools\n\nYou can call these tools:\n\n{listed}\n\n"
        f"Write a call exactly like this:\n\n{write_calls(form, [example])}"
    )
