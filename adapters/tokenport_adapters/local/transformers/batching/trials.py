"""Short trials, at load, of how a model can be batched.

Nothing in transformers says whether a layer ignores padding or heeds its state, and that differs by
model and by release. So each way of batching must first give the logits of a plain forward pass.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tokenport_adapters.local.runner import Capacity, TokenChunk
from tokenport_adapters.local.transformers.batching.batched import BatchedRunner
from tokenport_adapters.local.transformers.batching.packing import can_be_packed
from tokenport_adapters.local.transformers.batching.padding import BatchRules
from tokenport_adapters.local.transformers.cache_layers import (
    CacheLayout,
    CannotBatch,
    disturb_recurrent_states,
)
from tokenport_adapters.local.transformers.causal_lm import CausalLM
from tokenport_adapters.local.worker.out_of_memory import is_out_of_memory
from tokenport_adapters.protocol import EngineInfo

_SEQUENCES = [list(range(11, 23)), list(range(40, 32, -1))]
_PROMPT_LENGTHS = [7, 3]
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
# A batch may be this many times further from a plain pass than the model's own decoding is.
_ROUNDING_FACTOR = 4
# Even in float32, rounding differs tenfold between positions. A fault is far above this share.
_HARMLESS_SHARE = 1e-5


def batch_rules(
    model: CausalLM, layout: CacheLayout, info: EngineInfo, has_window: bool
) -> BatchRules:
    """Return the fastest rules under which the model is exact, or raise `CannotBatch`."""
    if layout.kv and not model.takes_positions:
        raise CannotBatch("it takes no position ids")
    rules = BatchRules(info.context_length, bool(layout.kv), bool(layout.states))
    # A packed pass knows only the windows that the cache has.
    knows_masks = has_window == any(layout.windows.values()) and can_be_packed(model.config)
    may_pack = knows_masks and model.slices_logits and not rules.is_recurrent
    if layout.is_plain and not may_pack:
        return rules
    trial = _Trial(model, layout, info)
    reads_length = trial.reads_cache_length()
    rules = replace(rules, packs=may_pack and not reads_length and trial.packs_exactly(rules))
    if layout.is_plain:
        return rules
    rules = replace(
        rules,
        extends_in_chunks=not trial.ignores_state_in_chunks(),
        position_band=_position_band(model.config) if reads_length else None,
    )
    for pads_prompts in (True, False) if rules.is_recurrent else (True,):
        if not (fault := trial.fault(rules := replace(rules, pads_prompts=pads_prompts))):
            return rules
    raise CannotBatch(f"a trial batch {fault}")


def masks_a_window(model: CausalLM) -> bool:
    """Return whether the model's masks hide old tokens, by narrowing the config's window a moment.

    The cache takes its window from the config, even where a plain forward pass ignores it.
    """
    config = model.config
    windows = {key: size for key in _WINDOW_KEYS if (size := getattr(config, key, None))}
    if not windows:
        return False

    def logits() -> Any:
        return model.forward(_SEQUENCES[:1], None, 1)[0].float()

    usual = logits()
    rounding = max(float((logits() - usual).abs().mean()), _least_error(model, usual))
    try:
        config.update(dict.fromkeys(windows, 2))
        return float((logits() - usual).abs().mean()) > _ROUNDING_FACTOR * rounding
    finally:
        config.update(windows)


def _least_error(model: CausalLM, logits: Any) -> float:
    return float(torch.finfo(model.dtype).eps * logits.abs().mean())


def _position_band(config: Any) -> Callable[[int], int]:
    if getattr(config, "attn_temperature_tuning", False):
        # Llama 4 scales its queries in steps of this many positions.
        step: int = config.floor_scale
        return lambda position: (position + 1) // step
    return lambda position: position


class _Trial:
    """A few tokens' logits from a plain forward pass, and how near to them rounding lets one be."""

    def __init__(self, model: CausalLM, layout: CacheLayout, info: EngineInfo) -> None:
        self._model, self._layout, self._info = model, layout, info
        plain = [model.forward([ids], None, len(ids))[0][0] for ids in _SEQUENCES]
        self._expected = [each.float().cpu() for each in plain]
        errors = [_least_error(model, self._expected[0])]
        for sequence, start in enumerate(_PROMPT_LENGTHS):
            cache = self._prefill(sequence)
            for at in range(start, start + 3):
                errors.append(self._error(sequence, at, self._extend(cache, at, 1, sequence)))
        harmless = _HARMLESS_SHARE * float(self._expected[0].abs().mean())
        self._tolerance = max(_ROUNDING_FACTOR * max(errors), harmless)

    def ignores_state_in_chunks(self) -> bool:
        """Return whether several tokens at once start from an empty state, as in Mamba 1.

        The state is made far too large, so that its effect shows at any precision.
        """
        if not self._layout.states or not disturb_recurrent_states(cache := self._prefill()):
            return False
        start = _PROMPT_LENGTHS[0]
        disturbed, sound = (self._extend(each, start, 3) for each in (cache, self._prefill()))
        return float((disturbed - sound).abs().mean()) <= self._tolerance

    def reads_cache_length(self) -> bool:
        """Return whether a layer asks the cache for its length, in which padding would count.

        Masks are made from it too, but before the first layer runs.
        """
        cache, calls = self._prefill(), []

        def record(name: str) -> None:
            method = getattr(cache, name)

            def recorded(*arguments: Any, **options: Any) -> Any:
                calls.append(name)
                return method(*arguments, **options)

            setattr(cache, name, recorded)

        record("update")
        record("get_seq_length")
        self._extend(cache, _PROMPT_LENGTHS[0], 1)
        return "update" in calls and "get_seq_length" in calls[calls.index("update") :]

    def fault(self, rules: BatchRules) -> str | None:
        """Return what goes wrong as two sequences are prefilled, decoded, extended and cut back."""

        def run(runner: BatchedRunner) -> list[float]:
            errors = [self._step(runner, [0, 0], _PROMPT_LENGTHS)]
            snapshot = runner.snapshot(0)
            for done, count in ((0, 1), (1, 1), (2, 3)):
                starts = [length + done for length in _PROMPT_LENGTHS]
                errors.append(self._step(runner, starts, [count, count]))
            runner.restore(0, 0, _PROMPT_LENGTHS[0], snapshot)
            return [*errors, self._step(runner, _PROMPT_LENGTHS[:1], [2])]

        return self._fault_of(run, rules)

    def packs_exactly(self, rules: BatchRules) -> bool:
        """Return whether a packed pass is exact, and leaves a cache that a usual one can use."""
        # In the second step, the two are too unlike for one padded batch in the trial's context.
        steps = ([0], [7]), ([7, 0], [2, 7]), ([9, 7], [1, 1])
        return not self._fault_of(
            lambda runner: [self._step(runner, *each) for each in steps], replace(rules, packs=True)
        )

    def _fault_of(
        self, run: Callable[[BatchedRunner], list[float]], rules: BatchRules
    ) -> str | None:
        # The served context may be shorter than the trial.
        rules = replace(rules, context_length=len(_SEQUENCES[0]))
        runner = BatchedRunner(self._model, self._layout, rules, self._info, Capacity(2, 0, 0))
        try:
            errors = run(runner)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"raised {error!r}"
        is_exact = all(error <= self._tolerance for error in errors)
        return None if is_exact else "gave other logits than a plain forward pass"

    def _step(self, runner: BatchedRunner, starts: list[int], counts: list[int]) -> float:
        chunks = [
            TokenChunk(slot, start, _SEQUENCES[slot][start : start + count], count)
            for slot, (start, count) in enumerate(zip(starts, counts, strict=True))
        ]
        outputs = zip(chunks, runner.forward(chunks), strict=True)
        return sum(self._error(c.slot, c.start, logits) for c, logits in outputs) / len(chunks)

    def _error(self, sequence: int, start: int, logits: Any) -> float:
        expected = self._expected[sequence][start : start + len(logits)]
        return float((torch.as_tensor(logits).cpu() - expected).abs().mean())

    def _prefill(self, sequence: int = 0) -> Any:
        return self._model.forward([_SEQUENCES[sequence][: _PROMPT_LENGTHS[sequence]]], None, 0)[1]

    def _extend(self, cache: Any, start: int, count: int, sequence: int = 0) -> Any:
        """Return the logits of a sequence's next tokens, from the model's own cache."""
        positions = [list(range(start, start + count))]
        inputs: dict[str, Any] = {"position_ids": positions} if self._model.takes_positions else {}
        ids = [_SEQUENCES[sequence][start : start + count]]
        return self._model.forward(ids, cache, count, **inputs)[0][0].float()
