"""Continuous batching: each step feeds every running sequence, and fills up with waiting ones."""

import logging
from bisect import insort
from collections.abc import Callable

from tokenport_adapters.local.arrays import Array
from tokenport_adapters.local.conductor import Conductor
from tokenport_adapters.local.messages import Failure, Report
from tokenport_adapters.local.runner import Feed, Runner
from tokenport_adapters.local.sequence import Sequence, Toolkit
from tokenport_adapters.local.slots import Slot, Slots, common_prefix
from tokenport_adapters.local.steering import Read, is_steered
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)

# A shared prefix at least this long is worth a step's wait, so that it is computed only once.
_WORTH_WAITING = 16


class Scheduler:
    def __init__(self, runner: Runner, send: Callable[[Report], None], toolkit: Toolkit) -> None:
        self._toolkit, self._conductor = toolkit, Conductor(runner.capacity.slots)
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
        return bool(self._sequences) or self._conductor.busy

    def submit(self, key: int, job: Job) -> None:
        sequence = Sequence(key, job, self._toolkit)
        if sequence.first_row >= sequence.goal:
            self._report.append((key, Step(finish="length")))
        elif is_steered(job):
            self._conductor.submit(sequence, self._report)
        else:
            self._sequences[key] = sequence
            self._enqueue(sequence)

    def cancel(self, key: int) -> None:
        if sequence := self._sequences.pop(key, None):
            self._drop(sequence)
        else:
            for read in self._conductor.cancel(key):
                self._drop(read)

    def step(self) -> None:
        for read in self._conductor.advance(self._report):
            self._enqueue(read)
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

    def _drop(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._slots.release(self._running.pop(sequence))
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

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
        tokens, wants_states = sequence.tokens[start:end], sequence.states_from is not None
        return Feed(slot.index, start, tokens, outputs, media, sequence.job.encoder, wants_states)

    def _admit(self) -> Sequence | None:
        if not self._waiting or not self._slots.idle:
            return None
        sequence = self._waiting[0]
        # Those that run need a token more each at the very next step.
        if sequence.goal + len(self._running) > self._free_tokens():
            return None
        reusable, salt = sequence.reusable, sequence.job.cache_key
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
            if sequence not in self._running
            and (sequence.key in self._sequences or isinstance(sequence, Read))
        ]
        self._unannounced.clear()

    def _run(self, lora: str, feeds: dict[Sequence, Feed]) -> None:
        slots = {sequence: self._running[sequence] for sequence in feeds}
        try:
            self.use_lora(lora)
            outputs = self._runner.forward(list(feeds.values()))
        except Exception as error:
            log.exception("the forward pass failed")
            for slot in slots.values():
                self._slots.clear(slot)
            for key in {sequence.key for sequence in feeds}:
                self._fail(key, Failure(f"the forward pass raised {type(error).__name__}"))
            return
        for (sequence, feed), logits in zip(feeds.items(), outputs, strict=True):
            if sequence not in self._running:
                # Another read of the same job has failed, and this slot's cache ran ahead.
                self._slots.clear(slots[sequence])
                continue
            slots[sequence].tokens += feed.tokens
            if feed.wants_states and isinstance(sequence, Read):
                sequence.note_states(feed, self._runner.states[feed.slot])
            if feed.outputs:
                self._advance(sequence, logits, feed.start + len(feed.tokens))

    def _advance(self, sequence: Sequence, logits: Array, end: int) -> None:
        try:
            step = sequence.advance(logits, end)
        except Exception as error:
            # One job's fault must not take the worker, and every other job, with it.
            self._slots.clear(self._running[sequence])
            self._fail(sequence.key, Failure.of(error))
            return
        if isinstance(sequence, Read):
            self._drop(sequence)
            return
        self._report.append((sequence.key, step))
        if step.finish:
            self.cancel(sequence.key)

    def _fail(self, key: int, failure: Failure) -> None:
        self.cancel(key)
        self._report.append((key, failure))

    def _flush(self) -> None:
        report, self._report = self._report, []
        self._send(report)
