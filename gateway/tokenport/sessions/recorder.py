"""Turns one call's choices into traces, and has them stored before the agent gets them."""

import struct
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from hashlib import blake2b

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.generation.delta import Delta
from tokenport.generation.inputs.prompts import Prompt
from tokenport.generation.merge import Batches
from tokenport.routing.lease import Lease
from tokenport.sessions.recognition import ChatHistory, TextHistory
from tokenport.sessions.records import ID_BYTES, NONE, TRACE_OVERHEAD, Trace
from tokenport.sessions.session_log import SessionLog, pack_ids
from tokenport.sessions.session_store import SessionStore

History = ChatHistory | TextHistory


class PlacedPrompt:
    """A prompt, with the trace that it extends."""

    def __init__(self, session: SessionLog, model: str, prompt: Prompt, history: History | None):
        self._prompt, self._history, self._base_model = prompt, history, model
        data, traces = pack_ids(prompt.ids), session.traces[:]
        self._hash, hashed, self._parent = blake2b(model.encode(), digest_size=16), 0, NONE
        by_length: dict[int, list[int]] = {}
        for index, trace in enumerate(traces):
            if trace.length <= len(prompt.ids):
                by_length.setdefault(trace.length, []).append(index)
        known = history.known if history else NONE
        for length in sorted(by_length):
            self._hash.update(data[hashed * ID_BYTES : length * ID_BYTES])
            hashed, digest = length, self._digest(b"", length)
            if same := [each for each in by_length[length] if traces[each].digest == digest]:
                self._parent = known if known in same else max(same, key=session.preferring_leaves)
        self._hash.update(data[hashed * ID_BYTES :])
        self._added = data[0 if self._parent == NONE else traces[self._parent].length * ID_BYTES :]

    @property
    def size(self) -> int:
        """What each of its traces adds to the session, before any token is sampled."""
        return TRACE_OVERHEAD + len(self._added) // ID_BYTES

    def trace(self, choice: Delta, model: str, versions: tuple[tuple[str, int], ...]) -> Trace:
        if not len(choice.ids) == len(choice.logprobs) == choice.count:
            message = "The replica gave no ids or no logprobs, so the call cannot be recorded."
            raise ApiError(message, code="unsupported_parameter")
        completion, length = pack_ids(choice.ids), len(self._prompt.ids) + len(choice.ids)
        return Trace(
            parent=self._parent,
            added=self._added,
            completion=completion,
            logprobs=struct.pack(f"<{len(choice.ids)}d", *(x.value for x in choice.logprobs)),
            length=length,
            digest=self._digest(completion, length),
            images=tuple((each.start, each.end, each.placeholder) for each in self._prompt.media),
            finish_reason=choice.finish_reason or "abort",
            versions=versions,
            model=model,
            base_model=self._base_model,
            replica=choice.replica,
            created=time.time(),
            mark=self._history.mark(choice) if self._history else None,
        )

    def _digest(self, more: bytes, length: int) -> bytes:
        whole = self._hash.copy()
        whole.update(more)
        # Two different images have the same ids.
        whole.update("".join(x.digest for x in self._prompt.media if x.end <= length).encode())
        return whole.digest()


class SessionRecorder:
    """The `Recorder` of one call."""

    def __init__(
        self,
        store: SessionStore,
        session: SessionLog,
        model: str,
        prompts: list[PlacedPrompt],
        new_call_id: Callable[[], str],
    ) -> None:
        """`prompts` has an entry for each choice."""
        self._store, self._session, self._model = store, session, model
        self._prompts, self._new_call_id = prompts, new_call_id

    async def record(self, choices: list[Delta], lease: Lease) -> None:
        traces = []
        for choice in choices:
            self._name_calls(choice)
            versions = choice.versions or ((lease.weight_version, choice.count),)
            traces.append(self._prompts[choice.index].trace(choice, self._model, versions))
        await self._store.append(self._session, traces)

    async def watch(self, batches: Batches[Delta], lease: Lease) -> Batches[Delta]:
        so_far: dict[int, Delta] = {}
        try:
            async with aclosing(batches):
                async for deltas in batches:
                    for delta in deltas:
                        self._name_calls(delta)
                        whole = so_far.get(delta.index) or Delta(delta.index)
                        so_far[delta.index] = whole
                        # The whole's calls grow, and the client must get only their new parts.
                        calls = list(map(replace, delta.calls))
                        whole.extend(replace(delta, calls=calls) if calls else delta)
                    if ended := [so_far.pop(x.index) for x in deltas if x.finish_reason]:
                        await self.record(ended, lease)
                    yield deltas
        finally:
            # The agent has seen these tokens, though their stream broke off.
            if so_far:
                with suppress(ApiError):
                    await self.record(list(so_far.values()), lease)

    def _name_calls(self, delta: Delta) -> None:
        """Give the calls their ids now, since those tell equal replies apart."""
        for call in delta.calls:
            if call.name and not call.id:
                call.id = self._new_call_id()
