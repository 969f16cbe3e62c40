"""Parses prompt logprobs as they arrive, since decoding a whole reply would stall other streams."""

import re
from collections.abc import Callable
from typing import Any

from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Logprob, Scoring, Step
from tokenport_adapters.remote.vllm import sampling, wire

# Neither can match within a string, where a quote has a backslash before it.
_OPENING = re.compile(rb'"prompt_logprobs": ?\[')
_ALL_BUT_THE_LAST_ROW = re.compile(rb'(.*\}), ?(?=\{"\d)', re.DOTALL)


class ScoreReader:
    """An incremental parser of a vLLM reply with `prompt_logprobs`.

    It cuts whole rows out of that list, which leaves the rest a valid reply.
    """

    def __init__(
        self, prompt: list[int], scoring: Scoring, decode: Callable[[bytes, Any], Any]
    ) -> None:
        self._prompt, self._scoring, self._decode = prompt, scoring, decode
        self._rest = bytearray()
        self._position = 0

    def feed(self, chunk: bytes) -> tuple[Logprob, ...]:
        """Take the next bytes of the reply, and return the logprobs that they complete."""
        self._rest += chunk
        opening = _OPENING.search(self._rest)
        if not (opening and (rows := _ALL_BUT_THE_LAST_ROW.match(self._rest, opening.end()))):
            return ()
        taken = b"[%b]" % rows[1]
        del self._rest[rows.start() : rows.end()]
        return self._scores(self._decode(taken, wire.PromptLogprobRows))

    def finish(self) -> Step:
        """Parse the rest of the reply, and return the last logprobs and the next-token choices."""
        choice, count = self.decode_rest(wire.VllmCompletion).only_choice, self._scoring.next
        scores = self.last_scores(choice.prompt_logprobs)
        return Step(scores=scores, next=wire.first_alternatives(choice, count) if count else None)

    def decode_rest(self, kind: Any) -> Any:
        """Parse the whole reply, without the rows that `feed` has taken."""
        return self._decode(bytes(self._rest), kind)

    def last_scores(self, rows: wire.PromptLogprobRows | None) -> tuple[Logprob, ...]:
        scores = self._scores(rows or [])
        if self._scoring.start < len(self._prompt) != self._position:
            raise EngineError("it did not score the whole prompt")
        return scores

    def _scores(self, rows: wire.PromptLogprobRows) -> tuple[Logprob, ...]:
        first, self._position = self._position, self._position + len(rows)
        start = max(first, self._scoring.start)
        pairs = zip(self._prompt[start : self._position], rows[start - first :], strict=False)
        top = self._scoring.top
        return tuple(sampling.ranked_logprob(token, row or {}, top) for token, row in pairs)
