"""How an attempt went wrong, and what the client is told if no other replica takes over."""

from dataclasses import dataclass

from tokenport.errors import ApiError
from tokenport.routing.attempt import EngineTimeout
from tokenport.routing.replica import Replica
from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted
from tokenport_adapters.protocol import EngineInfo


@dataclass(frozen=True, slots=True)
class Failure:
    replica: Replica
    info: EngineInfo | None
    """Its engine's, when the attempt began. A new one means that the engine has restarted."""
    error: EngineError

    @property
    def reached(self) -> bool:
        return not isinstance(self.error, JobNotStarted)

    @property
    def was_fatal(self) -> bool:
        """Whether the engine died or hung while it had the job, as far as is known by now."""
        went_down = not self.replica.alive or self.replica.engine.info is not self.info
        return self.reached and (went_down or isinstance(self.error, EngineTimeout))

    def to_client(self, why_not_moved: str = "") -> ApiError:
        message = f"Replica '{self.replica.name}' failed: {self.error}. {why_not_moved}".rstrip()
        if isinstance(self.error, EngineTimeout):
            return ApiError(message, code="engine_timeout", status=504)
        if isinstance(self.error, EngineUnavailable):
            return ApiError(message, code="model_unavailable", status=503, retry_after=2)
        return ApiError(message, code="engine_error", status=502)
