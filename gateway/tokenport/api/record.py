"""What is kept of a request: one line in the log, and its counts. Never its text, nor its key."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic

import msgspec

from tokenport.metrics import Metrics
from tokenport.routing.lease import Lease

REQUEST_LOG = logging.getLogger("tokenport.requests")
CLIENT_LEFT = 499


@dataclass(slots=True)
class Record:
    request_id: str
    route: str
    """The route's pattern, and not the path that was sent."""
    trace_id: str | None = None
    key: str | None = None
    model: str | None = None
    lease: Lease | None = None
    status: int = CLIENT_LEFT
    """For a stream that fails, that of its error."""
    error: str | None = None
    arrived: float = field(default_factory=monotonic)

    def publish(self, metrics: Metrics) -> None:
        seconds, model = monotonic() - self.arrived, self.model or ""
        replica = self.lease.replica if self.lease else None
        # The series of a closed replica are gone, and must not come back.
        label = replica.name if replica and not replica.closed else ""
        metrics.requests.labels(model, label, self.route, self.status).inc()
        metrics.duration.labels(model, self.route).observe(seconds)
        if REQUEST_LOG.isEnabledFor(logging.INFO):
            REQUEST_LOG.info(msgspec.json.encode(self._line(seconds)).decode())

    def _line(self, seconds: float) -> dict[str, object]:
        line: dict[str, object] = {"time": datetime.now(UTC)}
        for name in ("request_id", "trace_id", "route", "status", "error", "key", "model"):
            line[name] = getattr(self, name)
        if lease := self.lease:
            line["replica"] = lease.replica.name if lease.replica else None
            for name in ("prompt_tokens", "generated_tokens", "failovers"):
                line[name] = getattr(lease, name)
            if lease.first_token_at:
                line["first_token_seconds"] = round(lease.first_token_at - self.arrived, 4)
        line["seconds"] = round(seconds, 4)
        return {name: value for name, value in line.items() if value is not None}
