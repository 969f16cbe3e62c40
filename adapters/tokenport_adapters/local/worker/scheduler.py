"""The scheduler of a local engine: continuous batching, chunked prefill and preemption."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import cast

from tokenport_adapters.local.drafts.speculator import Speculator
from tokenport_adapters.local.runner import LayerRunner, MoeRunner, Runner, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.sampling.batch_sampler import Sampled
from tokenport_adapters.local.worker.beam_slots import BeamSlots
from tokenport_adapters.local.worker.ipc import Report, SequenceError
from tokenport_adapters.local.worker.kv_cache import KVCacheManager, Slot
from tokenport_adapters.local.worker.multi_pass import ChildSequence, is_multi_pass
from tokenport_adapters.local.worker.multi_pass_scheduler import MultiPassScheduler
from tokenport_adapters.local.worker.out_of_memory import DOES_NOT_FIT, StepLimits, is_out_of_memory
from tokenport_adapters.local.worker.sequence import SamplingResources, Sequence
from tokenport_adapters.local.worker.step_sampling import sample_together
from tokenport_adapters.local.worker.waiting_queue import WaitingQueue
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)

# A pass holds the attention weights of all layers, however few are wanted.
_CHUNK_WITH_ATTENTIONS = 64


class Scheduler:
    """A continuous batching scheduler: sequences join and leave the batch at every step."""

    def __init__(
        self,
        runner: Runner,
        send: Callable[[Report], None],
        resources: SamplingResources,
        speculator: Speculator | None = None,
    ) -> None:
        self._resources, self._multi_pass = resources, MultiPassScheduler(runner.capacity.slots)
        self._runner, self._speculator = runner, speculator
        self._drafts: dict[Sequence, list[int]] = {}
        self._send = send
        self._kv_cache, self._limits = KVCacheManager(runner), StepLimits(runner.capacity)
        self._sequences: dict[int, Sequence] = {}
        self._running: dict[Sequence, Slot] = {}
        self._beam_slots = BeamSlots()
        self._waiting = WaitingQueue(self._kv_cache, self._beam_slots, self._running)
        self._report: Report = []
        self._lora = ""
        self.is_stalled = False
        """Whether the last step ran nothing, since all that waits needs a beam search's slots."""

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._multi_pass.busy

    def submit(self, key: int, job: Job) -> None:
        if not self.busy:
            self._limits.restore()
        sequence = Sequence(key, job, self._resources)
        if sequence.needs_no_pass:
            self._report.append((key, Step(finish="length")))
        elif is_multi_pass(job):
            self._multi_pass.submit(sequence, self._report)
        else:
            self._sequences[key] = sequence
            self._beam_slots.add_call(sequence)
            self._waiting.add(sequence)

    def cancel(self, key: int) -> None:
        """Remove a sequence and free its slot. This also ends a sequence that has finished."""
        if sequence := self._sequences.pop(key, None):
            self._drop(sequence)
        else:
            for child in self._multi_pass.cancel(key):
                self._drop(child)
        self._limits.record_end()

    def step(self) -> None:
        """Preempt, schedule, evict from the prefix cache, run the batch, and send its outputs."""
        for child in self._multi_pass.advance(self._report):
            self._waiting.add(child)
        self._beam_slots.drop_ended_searches()
        self._preempt()
        chunks = self._schedule()
        self.is_stalled = not chunks and bool(self._waiting)
        drafted = self._add_drafts(chunks) if self._speculator else 0
        self._kv_cache.evict(self._free_tokens() - drafted, last=self._beam_slots.held)
        self._report_queued()
        if self._report:
            self._flush()
        for lora, batch in self._passes(chunks):
            if not self._execute(lora, batch):
                self._recover_memory(sum(len(chunk.tokens) for chunk in batch.values()))
                break
        # An empty report is sent too, as a heartbeat.
        self._flush()

    def use_lora(self, key: str) -> None:
        if key != self._lora:
            # If the switch fails halfway, no key may seem to be the active one.
            self._lora = "?"
            self._runner.loras.use(key)
            self._lora = key

    def _passes(
        self, chunks: dict[Sequence, TokenChunk]
    ) -> Iterator[tuple[str, dict[Sequence, TokenChunk]]]:
        """Yield the step's forward passes, each with its LoRA adapter."""
        # A pass takes one adapter. Starting with the one in use saves a switch.
        for lora in sorted({each.job.lora for each in chunks}, key=self._lora.__ne__):
            own = [each for each in chunks if each.job.lora == lora]
            # Media have a pass of their own, so that what the model refuses fails no other job.
            text = [each for each in own if not chunks[each].media]
            for group in (text, *([each] for each in own if chunks[each].media)):
                if batch := {each: chunks[each] for each in group if each in self._running}:
                    yield lora, batch

    def _drop(self, sequence: Sequence) -> None:
        self._beam_slots.remove_call(sequence)
        if sequence in self._running:
            self._kv_cache.free(self._running.pop(sequence))
        else:
            self._waiting.discard(sequence)

    def _free_tokens(self) -> int:
        return self._kv_cache.room_beside(self._running)

    def _preempt(self) -> None:
        """Preempt running sequences until the rest fit in the KV cache.

        The lowest priority goes first, then the latest arrival. It waits again, and recomputes what
        is evicted meanwhile. One sequence always fits, so all finish in turn.
        """
        while self._free_tokens() < 0:
            victim = max(self._running, key=lambda sequence: sequence.priority_key)
            self._kv_cache.free(self._running.pop(victim))
            self._waiting.add(victim)

    def _recover_memory(self, tokens: int) -> None:
        """Preempt all sequences and empty the KV cache, after a pass of `tokens` found no memory.

        They run again in smaller steps. One fails only if it cannot run even alone.
        """
        had_prefixes = any(slot.size for slot in self._kv_cache.idle)
        can_retry = self._limits.shrink(len(self._running), tokens) or had_prefixes
        for sequence in list(self._running):
            if can_retry:
                self._kv_cache.free(self._running.pop(sequence))
                self._waiting.add(sequence)
            else:
                self._fail(sequence.key, DOES_NOT_FIT)
        self._kv_cache.clear_all()
        gc.collect()

    def _schedule(self) -> dict[Sequence, TokenChunk]:
        """Spend the step's token budget on decodes, then running prefills, then new sequences."""
        budget = self._limits.batch_tokens
        chunks = {}
        order = sorted(
            self._running, key=lambda each: (self._num_uncomputed(each) > 1, each.priority_key)
        )
        for sequence in chain(order, self._admit_waiting()):
            chunks[sequence] = self._next_chunk(sequence, budget)
            budget -= len(chunks[sequence].tokens)
            if budget <= 0:
                break
        return chunks

    def _add_drafts(self, chunks: dict[Sequence, TokenChunk]) -> int:
        """Append drafts to the chunks if the step has room to spare. Return how many tokens."""
        assert self._speculator
        self._drafts = {}
        is_full = self._waiting or 2 * len(chunks) > self._limits.sequences
        is_prefill = any(self._num_uncomputed(each) > 1 for each in chunks)
        if not chunks or is_prefill or (is_full and len(chunks) > 1):
            return 0
        room = min(self._limits.batch_tokens - len(chunks), self._free_tokens())
        self._drafts = self._speculator.drafts({each: chunks[each].slot for each in chunks}, room)
        for sequence, draft in self._drafts.items():
            tokens = chunks[sequence].tokens + draft
            chunks[sequence] = replace(chunks[sequence], tokens=tokens, num_logits=len(tokens))
        return sum(map(len, self._drafts.values()))

    def _num_uncomputed(self, sequence: Sequence) -> int:
        return sequence.num_tokens_needed - len(self._running[sequence].tokens)

    def _next_chunk(self, sequence: Sequence, budget: int) -> TokenChunk:
        """Return the sequence's tokens for this step. Chunked prefill cuts them at `budget`."""
        slot = self._running[sequence]
        start = len(slot.tokens)
        if sequence.layers and sequence.layers.attention_layers:
            budget = min(budget, _CHUNK_WITH_ATTENTIONS)
        media = sequence.job.media if start < sequence.media_end else ()
        end = sequence.media_end if media else min(sequence.num_tokens_needed, start + budget)
        if self._runner.capacity.snapshots and not media:
            self._waiting.plan_snapshots(sequence, slot)
            end = slot.plan.chunk_end(start, end)
        num_logits = max(0, end - max(start, sequence.first_logits_position))
        job, tokens = sequence.job, sequence.tokens[start:end]
        wants = sequence.states_from is not None, job.experts_from is not None, sequence.layers
        return TokenChunk(
            slot.index, start, tokens, num_logits, media, job.encoder, *wants, speech=job.speech
        )

    def _admit_waiting(self) -> Iterator[Sequence]:
        """Admit waiting sequences while they fit, and yield those that must run."""
        for sequence, slots in self._waiting.admissible(self._limits.sequences):
            self._admit(sequence, slots)
            if sequence in self._running:
                yield sequence

    def _admit(self, sequence: Sequence, slots: list[Slot]) -> None:
        """Start a sequence from the prefix cache, or finish it if all its logprobs are cached."""
        logprob_cache = sequence.logprob_cache
        scores = tuple(logprob_cache.fill_from(self._kv_cache.logprob_caches))
        if sequence.needs_no_pass:
            del self._sequences[sequence.key]
            step = Step(scores=scores, cached=sequence.num_tokens_needed, finish="length")
        else:
            reusable = sequence.tokens[: sequence.max_cached_tokens(logprob_cache.end)]
            slot = self._kv_cache.allocate(reusable, sequence.job.cache_key, slots)
            self._running[sequence] = slot
            self._beam_slots.assign(slot, sequence)
            # The model takes all of a prompt's media in one pass, with the whole of their tokens.
            if len(slot.tokens) < sequence.media_end:
                self._kv_cache.clear(slot)
            if self._runner.capacity.snapshots:
                slot.plan.add_prompt_end(sequence.job)
            slot.logprob_cache, step = logprob_cache, Step(scores=scores, cached=len(slot.tokens))
        self._report.append((sequence.key, step))

    def _report_queued(self) -> None:
        self._report += [
            (sequence.key, Step(queued=True))
            for sequence in self._waiting.take_newly_queued()
            if sequence not in self._running
            and (sequence.key in self._sequences or isinstance(sequence, ChildSequence))
        ]

    def _execute(self, lora: str, chunks: dict[Sequence, TokenChunk]) -> bool:
        """Run one forward pass under one LoRA adapter, and give each sequence its logits.

        Return False if memory ran out, which leaves the KV cache unusable.
        """
        slots = {sequence: self._running[sequence] for sequence in chunks}
        try:
            self.use_lora(lora)
            self._kv_cache.take_snapshots(slots.values())
            outputs = self._runner.forward(list(chunks.values()))
            sampled = sample_together(chunks, outputs, self._drafts)
        except Exception as error:
            if is_out_of_memory(error):
                return False
            log.exception("the forward pass failed")
            for slot in slots.values():
                self._kv_cache.clear(slot)
            for key in {sequence.key for sequence in chunks}:
                self._fail(key, SequenceError(f"the forward pass raised {type(error).__name__}"))
            return True
        for (sequence, chunk), logits in zip(chunks.items(), outputs, strict=True):
            if sequence not in self._running:
                # Another child of the same job failed, so this KV cache is ahead of its tokens.
                self._kv_cache.clear(slots[sequence])
                continue
            slots[sequence].tokens += chunk.tokens
            try:
                self._update_from_output(sequence, chunk, logits, sampled.get(sequence))
            except Exception as error:
                # A logits processor may keep state, and so must not see one position twice.
                if is_out_of_memory(error) and not sequence.job.sampling.logits_processors:
                    return False
                # One job's fault must not take the worker, and every other job, with it.
                self._kv_cache.clear(slots[sequence])
                self._fail(sequence.key, SequenceError.of(error))
        return True

    def _update_from_output(
        self,
        sequence: Sequence,
        chunk: TokenChunk,
        logits: Array,
        sampled: Iterator[Sampled] | None,
    ) -> None:
        if chunk.wants_states and isinstance(sequence, ChildSequence):
            sequence.record_states(chunk, self._runner.states[chunk.slot])
        if chunk.wants_experts:
            sequence.record_experts(chunk.start, cast(MoeRunner, self._runner).experts[chunk.slot])
        if chunk.layers and sequence.tensors:
            sequence.tensors.add_layers(cast(LayerRunner, self._runner).parts[chunk.slot])
        if not chunk.num_logits:
            return
        if self._speculator and (draft := self._drafts.get(sequence)):
            alone = (sequence.advance(row[None], len(sequence.tokens)) for row in logits)
            steps = map(sequence.accept, sampled) if sampled else alone
            for step in self._speculator.verify(sequence, draft, steps):
                self._report.append((sequence.key, step))
            self._kv_cache.cut_back(self._running[sequence], len(sequence.tokens) - 1)
        else:
            end = chunk.start + len(chunk.tokens)
            step = sequence.accept(next(sampled)) if sampled else sequence.advance(logits, end)
            if isinstance(sequence, ChildSequence):
                self._drop(sequence)
                return
            self._report.append((sequence.key, step))
        if step.finish:
            self.cancel(sequence.key)

    def _fail(self, key: int, failure: SequenceError) -> None:
        self.cancel(key)
        self._report.append((key, failure))

    def _flush(self) -> None:
        report, self._report = self._report, []
        self._send(report)
