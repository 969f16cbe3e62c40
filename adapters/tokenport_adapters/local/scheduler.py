"""Continuous batching: each step feeds every running sequence, and fills up with waiting ones."""

import logging
from bisect import insort
from collections.abc import Callable

from tokenport_adapters.errors import EngineError, JobRefused
from tokenport_adapters.guide import Lexicon
from tokenport_adapters.local.arrays import Array
from tokenport_adapters.local.messages import Failure, Report
from tokenport_adapters.local.runner import Feed, Runner
from tokenport_adapters.local.sequence import Sequence
from tokenport_adapters.local.slots import Slot, Slots, common_prefix
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)

# A shared prefix at least this long is worth a step's wait, so that it is computed only once.
_WORTH_WAITING = 16


class Scheduler:
    def __init__(self, runner: Runner, send: Callable[[Report], None]) -> None:
        self.lexicon: Lexicon | None = None
        self._runner = runner
        self._send = send
        self._slots = Slots(runner)
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []
        self._running: dict[Sequence, Slot] = {}
        self._unannounced: list[Sequence] = []
        self._report: Report = []
        self._lora = ""

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def submit(self, key: int, job: Job) -> None:
        sequence = Sequence(key, job, self.lexicon)
        if sequence.first_row >= sequence.goal:
            self._report.append((key, Step(finish="length")))
        else:
            self._sequences[key] = sequence
            self._enqueue(sequence)

    def cancel(self, key: int) -> None:
        if sequence := self._sequences.pop(key, None):
            if sequence in self._running:
                self._slots.release(self._running.pop(sequence))
            else:
                self._waiting.remove(sequence)

    def step(self) -> None:
        self._make_room()
        feeds = self._plan()
        self._slots.limit_idle(self._free_tokens())
        self._announce_waiting()
        if self._report:
            self._flush()
        # A pass takes one adapter. Starting with the one in use saves a switch.
        for lora in sorted({each.job.lora for each in feeds}, key=self._lora.__ne__):
            self._run(lora, {each: feed for each, feed in feeds.items() if each.job.lora == lora})
        # Sent even when empty: it shows the gateway that the worker has not hung.
        self._flush()

    def use_lora(self, key: str) -> None:
        if key != self._lora:
            # If the switch fails halfway, no key may pass for the one in use.
            self._lora = "?"
            self._runner.loras.use(key)
            self._lora = key

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=lambda waiting: waiting.rank)
        self._unannounced.append(sequence)

    def _free_tokens(self) -> int:
        return self._runner.capacity.cache_tokens - sum(each.goal for each in self._running)

    def _make_room(self) -> None:
        """Sends the latest arrivals back to wait. The first always fits, so all finish in turn."""
        while self._free_tokens() < 0:
            latest = max(self._running, key=lambda sequence: sequence.rank)
            self._slots.release(self._running.pop(latest))
            self._enqueue(latest)

    def _plan(self) -> dict[Sequence, Feed]:
        """Spends the step's tokens on those that decode, then on prompts, then on newcomers."""
        budget = self._runner.capacity.batch_tokens
        feeds = {}
        order = sorted(self._running, key=lambda each: (self._unread(each) > 1, each.rank))
        while budget > 0 and (sequence := order.pop(0) if order else self._admit()):
            feeds[sequence] = self._feed(sequence, budget)
            budget -= len(feeds[sequence].tokens)
        return feeds

    def _unread(self, sequence: Sequence) -> int:
        return sequence.goal - len(self._running[sequence].tokens)

    def _feed(self, sequence: Sequence, budget: int) -> Feed:
        slot = self._running[sequence]
        start = len(slot.tokens)
        media = sequence.job.media if start < sequence.media_end else ()
        end = sequence.media_end if media else min(sequence.goal, start + budget)
        outputs = max(0, end - max(start, sequence.first_row))
        return Feed(slot.index, start, sequence.tokens[start:end], outputs, media)

    def _admit(self) -> Sequence | None:
        if not self._waiting or not self._slots.idle:
            return None
        sequence = self._waiting[0]
        # Those that run need a token more each at the very next step.
        if sequence.goal + len(self._running) > self._free_tokens():
            return None
        reusable, salt = sequence.tokens[: sequence.first_row], sequence.job.cache_key
        if self._prefix_is_coming(reusable, salt):
            return None
        slot = self._running[self._waiting.pop(0)] = self._slots.take(reusable, salt)
        # The model takes all of a prompt's images in one pass, with the whole of their tokens.
        if len(slot.tokens) < sequence.media_end:
            self._slots.clear(slot)
        self._report.append((sequence.key, Step(cached=len(slot.tokens))))
        return sequence

    def _prefix_is_coming(self, tokens: list[int], salt: str) -> bool:
        enough = max(self._slots.longest_match(tokens, salt)[0] + 1, _WORTH_WAITING)
        return any(
            other.job.cache_key == salt and common_prefix(other.tokens, tokens) >= enough
            for other in self._running
        )

    def _announce_waiting(self) -> None:
        self._report += [
            (sequence.key, Step(queued=True))
            for sequence in self._unannounced
            if sequence not in self._running and sequence.key in self._sequences
        ]
        self._unannounced.clear()

    def _run(self, lora: str, feeds: dict[Sequence, Feed]) -> None:
        try:
            self.use_lora(lora)
            outputs = self._runner.forward(list(feeds.values()))
        except Exception as error:
            log.exception("the forward pass failed")
            for sequence in feeds:
                self._fail(sequence, Failure(f"the forward pass raised {type(error).__name__}"))
            return
        for (sequence, feed), logits in zip(feeds.items(), outputs, strict=True):
            self._running[sequence].tokens += feed.tokens
            if feed.outputs:
                self._advance(sequence, logits, feed.start + len(feed.tokens))

    def _advance(self, sequence: Sequence, logits: Array, end: int) -> None:
        try:
            step = sequence.advance(logits, end)
        except EngineError as error:
            self._fail(sequence, Failure(str(error), refused=isinstance(error, JobRefused)))
            return
        except Exception as error:
            # One job's fault must not take the worker, and every other job, with it.
            log.exception("sampling failed")
            self._fail(sequence, Failure(f"sampling raised {type(error).__name__}"))
            return
        self._report.append((sequence.key, step))
        if step.finish:
            self.cancel(sequence.key)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        self._slots.clear(self._running[sequence])
        self.cancel(sequence.key)
        self._report.append((sequence.key, failure))

    def _flush(self) -> None:
        report, self._report = self._report, []
        self._send(report)
