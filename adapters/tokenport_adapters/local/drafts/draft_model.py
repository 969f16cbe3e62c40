"""Drafts with a smaller model, which draws with the same noise as the served one will."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenport_adapters.local.drafts.speculator import TILE_TOKENS, DraftRequest
from tokenport_adapters.local.runner import Runner, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module, log_softmax
from tokenport_adapters.local.sampling.penalties import adjust
from tokenport_adapters.local.sampling.sampler import sample_token
from tokenport_adapters.local.worker.prompt_logprob_cache import common_prefix

# A draft goes on while the draft model is this sure of it all. A further tile costs more.
_LEAST_LOGPROB, _LEAST_FOR_NEW_TILE = -2.0, -0.3


@dataclass(slots=True)
class _DraftSlot:
    cache_key: str
    tokens: list[int] = field(default_factory=list)


class ModelDrafter:
    """A sequence has the same slot here as in the served model."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        self._slots: dict[int, _DraftSlot] = {}
        self._logprobs: dict[int, float] = {}

    def draft(self, requests: list[DraftRequest]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {each.slot: [] for each in requests}
        self._logprobs = dict.fromkeys(drafts, 0.0)
        active = list(filter(self._can_read, requests))
        self._make_room(active)
        while active:
            rows = self._read(active, drafts)
            active = [each for each, row in rows if self._extend(each, row, drafts[each.slot])]
        return list(drafts.values())

    def reset(self) -> None:
        for slot in list(self._slots):
            self._drop(slot)

    def _can_read(self, request: DraftRequest) -> bool:
        sequence, info = request.sequence, self._runner.info
        length = max(len(sequence.tokens) + request.length, len(sequence.job.encoder))
        has_other_ids = self._vocab_size > info.vocab_size <= max(sequence.tokens)
        return not (sequence.job.media or has_other_ids) and length <= info.context_length

    def _make_room(self, requests: list[DraftRequest]) -> None:
        """Cut each slot back to what its sequence has accepted, and empty others if need be."""
        for sequence, index, _ in requests:
            slot = self._slots.get(index)
            if not slot or slot.cache_key != sequence.job.cache_key:
                self._drop(index)
                self._slots[index] = _DraftSlot(sequence.job.cache_key)
            elif (shared := common_prefix(slot.tokens, sequence.tokens[:-1])) < len(slot.tokens):
                del slot.tokens[self._runner.truncate(index, shared) :]
        others = self._slots.keys() - {each.slot for each in requests}
        needed = sum(len(each.sequence.tokens) + each.length for each in requests)
        held = sum(len(self._slots[index].tokens) for index in others)
        for index in others if needed + held > self._runner.capacity.cache_tokens else ():
            self._drop(index)

    def _read(
        self, requests: list[DraftRequest], drafts: dict[int, list[int]]
    ) -> list[tuple[DraftRequest, Array]]:
        """Run one pass. A sequence gets no logits from it if more of its prompt is left."""
        budget, chunks = self._runner.capacity.batch_tokens, {}
        for request in sorted(requests, key=self._unread):
            sequence, index, _ = request
            start = len(self._slots[index].tokens)
            read_of_draft = max(0, start - len(sequence.tokens))
            new = sequence.tokens[start : start + budget + 1] + drafts[index][read_of_draft:]
            if budget:
                chunks[request] = TokenChunk(
                    index, start, new[:budget], int(len(new) <= budget), (), sequence.job.encoder
                )
            budget = max(0, budget - len(new))
        outputs = self._runner.forward(list(chunks.values()))
        for chunk in chunks.values():
            self._slots[chunk.slot].tokens += chunk.tokens
        return [(each, rows[0]) for each, rows in zip(chunks, outputs, strict=True) if len(rows)]

    def _unread(self, request: DraftRequest) -> int:
        return len(request.sequence.tokens) - len(self._slots[request.slot].tokens)

    def _extend(self, request: DraftRequest, logits: Array, draft: list[int]) -> bool:
        """Add a token to the draft, and return whether another should follow."""
        job, output = replace(request.sequence.job, logprobs=None), request.sequence.output + draft
        # Models of one family often pad their vocabularies to different sizes.
        xp, shared = array_module(logits), min(len(logits), self._vocab_size)
        scores = xp.full((self._vocab_size,), -xp.inf, dtype=xp.float64, device=logits.device)
        scores[:shared] = logits[:shared]
        adjust(scores, job, output)
        if not xp.isfinite(scores.max()):
            return False
        draft.append(token := sample_token(logits, scores, job, len(output))[0])
        if len(draft) == request.length or token in job.end_ids or token >= shared:
            return False
        self._logprobs[request.slot] += float(log_softmax(logits)[token])
        fills_tile = (len(draft) + 1) % TILE_TOKENS == 0
        return self._logprobs[request.slot] > (
            _LEAST_FOR_NEW_TILE if fills_tile else _LEAST_LOGPROB
        )

    def _drop(self, index: int) -> None:
        if self._slots.pop(index, None):
            self._runner.truncate(index, 0)
