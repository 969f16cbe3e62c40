"""The unit in which a sequence's output reaches a dialect."""

from typing import Literal

from msgspec import Struct

from tokenport.generation.tensors import Tensor
from tokenport.text.parsers.tool_parser import ToolCallDelta
from tokenport_adapters.protocol import FinishReason, Logprob, RoutedExperts


class Delta(Struct):
    """What one step adds to a sequence's output. The sum of its deltas is the whole output."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = []
    reasoning_count: int = 0
    count: int = 0
    """The number of sampled tokens. `ids` has as many, unless the engine gave only text."""
    ids: list[int] = []
    logprobs: list[Logprob] = []
    offsets: list[int] = []
    first: bool = False
    prompt_scores: list[Logprob] = []
    """The logprobs of each prompt token but the first, which are all in the first delta."""
    finish_reason: FinishReason | Literal["tool_calls", "abort", "content_filter"] | None = None
    stop_reason: str | int | None = None
    replica: str = ""
    """The replica on which the sequence ended, in the last delta."""
    replicas: tuple[str, ...] = ()
    """Each replica that the sequence was on, in order, in the last delta."""
    cached_tokens: int | None = None
    """The prompt tokens that hit the prefix cache, in the last delta, if the engine says."""
    score: float | None = None
    """The score of a beam search's result."""
    schema_error: str = ""
    """In the last delta, how the output breaks its schema."""
    masks: list[bytes] = []
    versions: tuple[tuple[str, int], ...] = ()
    """In the last delta, each weight version that made tokens, with where those end."""
    experts: RoutedExperts | None = None
    """In the last delta, the experts of the whole sequence."""
    tensors: dict[str, Tensor] | None = None
    """In the last delta, the tensors that were asked for, by name."""

    def add_calls(self, calls: list[ToolCallDelta]) -> None:
        """Append calls, or their parts. A chunk may name each call only once."""
        for call in calls:
            if self.calls and self.calls[-1].index == call.index:
                self.calls[-1].arguments += call.arguments
            else:
                self.calls.append(call)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.add_calls(later.calls)
        self.reasoning_count += later.reasoning_count
        self.count += later.count
        self.ids += later.ids
        self.logprobs += later.logprobs
        self.offsets += later.offsets
        self.masks += later.masks
        self.versions, self.experts = later.versions, later.experts
        self.schema_error = later.schema_error
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.replica, self.cached_tokens = later.replica, later.cached_tokens
        self.replicas, self.tensors = later.replicas, later.tensors
