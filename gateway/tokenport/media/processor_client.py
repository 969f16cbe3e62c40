"""The gateway's way to a model's processor, which runs in a child process."""

from functools import lru_cache
from typing import Any

from tokenport.config.schema import ModelConfig
from tokenport.errors import ApiError, shorten
from tokenport.media.kinds import MediaSource, bad_media
from tokenport_adapters._common.child_process import HelperProcess
from tokenport_adapters._common.media_questions import (
    Expansion,
    FramesQuestion,
    KindsQuestion,
    MediaQuestion,
    ProcessorCall,
    ProcessorFacts,
    ProcessorRefusal,
    TokensQuestion,
)
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import VideoFrames
from tokenport_adapters.registry import require_extra

_SECONDS = 120
_VIDEO_LIBRARIES = ("torchvision", "num2words")


class _Refused(Exception):
    """Carries a refusal past the cache, which must not keep it."""


class ProcessorClient:
    """Asks a model's processor, whose process starts with the first question.

    Calls block, so make them off the event loop. `source` is the input that an error names.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._settings = config.source, config.revision, config.processor_options
        self._helper = HelperProcess("tokenport_adapters._common.media_tokens", _SECONDS)
        self._remembered = lru_cache(maxsize=256)(self._call)

    def facts(self, source: MediaSource) -> ProcessorFacts:
        facts: ProcessorFacts = self._ask(KindsQuestion(), ProcessorFacts, source)
        return facts

    def choose_frames(self, video: VideoFrames, source: MediaSource) -> tuple[int, ...]:
        return tuple(self._ask(FramesQuestion(video), list[int], source))

    def expansion(self, question: TokensQuestion, source: MediaSource) -> Expansion:
        expansion: Expansion = self._ask(question, Expansion, source)
        return expansion

    def close(self) -> None:
        self._helper.close()

    def _ask(self, question: MediaQuestion, kind: Any, source: MediaSource) -> Any:
        try:
            require_extra("images", "transformers")
            return self._remembered(question, kind)
        except LoadError:
            raise _needs_extra("images", source) from None
        except OSError:
            why = "made the model's processor fail or take too long"
            raise bad_media(source.kind, source.param, why) from None
        except _Refused as error:
            refusal: ProcessorRefusal = error.args[0]
        if any(name in refusal.reason.lower() for name in _VIDEO_LIBRARIES):
            raise _needs_extra("video", source)
        if refusal.is_of_input:
            why = f"was refused by the model's processor: {shorten(refusal.reason, 200)}"
            raise bad_media(source.kind, source.param, why.rstrip("."))
        # These words could hold the server's paths.
        message = "This model's processor could not be loaded; the gateway's log has the cause."
        raise ApiError(message, source.param, code="unsupported_parameter")

    def _call(self, question: MediaQuestion, kind: Any) -> Any:
        answer = self._helper.ask(ProcessorCall(*self._settings, question), kind | ProcessorRefusal)
        if isinstance(answer, ProcessorRefusal):
            raise _Refused(answer)
        return answer


def _needs_extra(extra: str, source: MediaSource) -> ApiError:
    message = f"This server runs this model's processor only after pip install '.[{extra}]'."
    return ApiError(message, source.param, code="unsupported_parameter")
