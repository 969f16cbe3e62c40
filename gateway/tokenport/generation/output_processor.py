"""Turns one sequence's token ids into text: detokenizes, applies stop strings, and parses."""

from collections.abc import Callable

from tokenport.generation.delta import Delta
from tokenport.generation.plan import Plan
from tokenport.text.parsers.reply_parser import ReplyParser
from tokenport.text.stop_strings import StopStringFilter
from tokenport.text.tokenizer.base import Tokenizer
from tokenport.text.tokenizer.detokenizer import IncrementalDetokenizer
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Logprob, Step


class OutputProcessor:
    """The text state of one sequence. Its result does not depend on how ids are cut into steps."""

    def __init__(self, plan: Plan, index: int, tokenizer: Tokenizer) -> None:
        fields, prompt, vocabulary = plan.fields, plan.prompt_of(index), tokenizer.vocabulary
        self._index, self._job, self._echo = index, plan.jobs[index], plan.output.echo
        self._detokenizer = IncrementalDetokenizer(
            vocabulary, self._job.prompt, len(prompt.text or "")
        )
        self._stop_strings = StopStringFilter(fields.stops, fields.include_stop_str_in_output)
        self._piece = vocabulary.piece
        self._hidden = _hidden_ids(plan, vocabulary)
        self._parser = ReplyParser(plan.output.reply) if plan.output.reply else None
        self._stops_answer_only = plan.output.stops_answer_only(fields)
        # An encoder-decoder model's text begins anew, with the space that precedes any text.
        self._drops_space = bool(self._job.encoder) and tokenizer.adds_space
        self._shows_end = fields.include_stop_str_in_output
        self._ends = self._job.end_ids
        self._is_plain = not (fields.stops or self._parser or self._drops_space)
        self._scores: list[Logprob] = []
        self._count = 0

    def process(self, step: Step) -> Delta | None:
        """Return the step's delta, or None for a step that has no token and does not finish."""
        self._scores += step.scores
        if not (step.ids or step.count or step.finish):
            return None
        delta = Delta(self._index)
        if self._count == 0:
            delta.first, delta.prompt_scores = True, self._scores
        if not self._process_plain_ids(step.ids, delta):
            for token in step.ids:
                self._process_token(token, delta)
                if delta.finish_reason:
                    break
        if step.count or step.text:
            self._count += step.count
            self._apply_stop_strings(step.text, delta)
        delta.count = len(delta.ids) + step.count
        delta.logprobs += step.logprobs[: len(delta.ids)]
        if step.masks:
            delta.masks += step.masks[: len(delta.ids)]
        delta.finish_reason = delta.finish_reason or step.finish
        if delta.finish_reason:
            self._finish(delta)
        return delta

    def finish_early(self, delta: Delta) -> None:
        """Make the latest delta the last, with the finish reason `length`."""
        delta.finish_reason = "length"
        self._finish(delta)

    def _finish(self, delta: Delta) -> None:
        rest = ""
        if self._stop_strings.matched is None and (self._count or self._echo):
            self._apply_stop_strings(self._detokenizer.flush(), delta)
            rest = "" if self._stops_answer_only else self._stop_strings.flush()
        self._parse(rest, delta, last=True)
        if self._stops_answer_only:
            delta.text += self._stop_strings.flush()
        if delta.finish_reason == "stop" and self._parser and self._parser.ends_in_calls:
            delta.finish_reason = "tool_calls"

    def _process_plain_ids(self, ids: tuple[int, ...], delta: Delta) -> bool:
        """Detokenize the ids in one go, or return False if some token needs a look of its own."""
        if not (self._is_plain and self._hidden.isdisjoint(ids) and self._ends.isdisjoint(ids)):
            return False
        if not (decoded := self._detokenizer.feed_if_ascii(list(map(self._piece, ids)))):
            return False
        delta.ids, (delta.text, delta.offsets) = list(ids), decoded
        self._count += len(ids)
        return True

    def _process_token(self, token: int, delta: Delta) -> None:
        self._count += 1
        ends = token in self._ends
        silent = token in self._hidden or (ends and not self._shows_end)
        piece = b"" if silent else self._piece(token)
        if self._drops_space and piece:
            piece, self._drops_space = piece.removeprefix(b" "), False
        text, offset = self._detokenizer.feed(piece)
        delta.ids.append(token)
        delta.offsets.append(offset)
        if ends:
            delta.finish_reason = "stop"
            delta.stop_reason = token if token in self._job.stop_token_ids else None
        self._apply_stop_strings(text, delta)

    def _apply_stop_strings(self, text: str, delta: Delta) -> None:
        self._parse(text if self._stops_answer_only else self._up_to_a_stop(text, delta), delta)

    def _up_to_a_stop(self, text: str, delta: Delta) -> str:
        if self._stop_strings.matched is not None:
            return ""
        text = self._stop_strings.feed(text, self._count > self._job.sampling.min_tokens)
        if self._stop_strings.matched is not None:
            delta.finish_reason, delta.stop_reason = "stop", self._stop_strings.matched
        return text

    def _parse(self, text: str, delta: Delta, last: bool = False) -> None:
        if parser := self._parser:
            counted = parser.reasoning_tokens
            cut = last and (delta.finish_reason != "stop" or isinstance(delta.stop_reason, str))
            reasoning, text, calls = parser.feed(text, self._count, last, cut)
            delta.reasoning += reasoning
            if calls:
                delta.add_calls(calls)
            delta.reasoning_count += parser.reasoning_tokens - counted
            if parser.exhausted:
                delta.finish_reason = "stop"
        delta.text += self._up_to_a_stop(text, delta) if self._stops_answer_only else text


def make_end_check(
    plan: Plan, index: int, vocabulary: Vocabulary
) -> Callable[[tuple[int, ...]], bool]:
    """Return a quick test of whether a beam's last id is an end token or ends a stop string."""
    job, hidden = plan.jobs[index], _hidden_ids(plan, vocabulary)
    stops = [stop.encode() for stop in plan.fields.stops]
    longest, ends = max(map(len, stops), default=0), job.end_ids

    def has_ended(ids: tuple[int, ...]) -> bool:
        if ids[-1] in ends:
            return True
        if not stops or ids[-1] in hidden or len(ids) <= job.sampling.min_tokens:
            return False
        *earlier, last = [vocabulary.piece(token) for token in ids if token not in hidden]
        before = b"".join(earlier[-longest:])
        return any(stop in before[max(0, len(before) + 1 - len(stop)) :] + last for stop in stops)

    return has_ended


def _hidden_ids(plan: Plan, vocabulary: Vocabulary) -> frozenset[int]:
    if not plan.fields.skip_special_tokens:
        return frozenset()
    reply = plan.output.reply
    return vocabulary.controls_outside(reply.spellings) if reply else vocabulary.control_ids
