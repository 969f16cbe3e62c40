"""The messages between the gateway and the child process that runs a model's processor."""

from typing import Any

from msgspec import Struct

from tokenport_adapters.protocol import MediaKind, VideoFrames


class KindsQuestion(Struct, frozen=True, tag=True):
    """Asks for the `ProcessorFacts`."""


class FramesQuestion(Struct, frozen=True, tag=True):
    """Asks for the indices of the frames to take of a video."""

    video: VideoFrames


class TokensQuestion(Struct, frozen=True, tag=True):
    """Asks for the `Expansion` of an input, which depends only on its size."""

    kind: MediaKind
    size: tuple[int, int] = (0, 0)
    is_low_detail: bool = False
    samples: int = 0
    video: VideoFrames | None = None


MediaQuestion = KindsQuestion | FramesQuestion | TokensQuestion


class ProcessorCall(Struct, frozen=True):
    source: str
    revision: str | None
    options: dict[str, Any]
    question: MediaQuestion


class ProcessorFacts(Struct, frozen=True, tag=True):
    kinds: tuple[MediaKind, ...]
    sampling_rate: int = 0
    max_samples: int | None = None
    """The length past which the processor would cut a sound off."""


class Expansion(Struct, frozen=True, tag=True):
    """What a processor makes of one input's `placeholder`: text, then `ids`, then text.

    The texts are tokenised with the prompt around them. Until then, `marker` stands for `ids`.
    """

    placeholder: str
    placeholder_ids: tuple[int, ...]
    marker: int
    before: str
    ids: tuple[int, ...]
    after: str
    soft_token: int
    """The token whose embedding the model replaces."""
    options: str
    needs_gap: bool
    """Whether the model would take two such inputs that touch for one."""


class ProcessorRefusal(Struct, frozen=True, tag=True):
    reason: str
    is_of_input: bool
    """Whether the input is the cause. If not, the processor could not be loaded."""
