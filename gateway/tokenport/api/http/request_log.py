"""The request log: one line of JSON for each request, which never holds its text or its key."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic

import msgspec

from tokenport.metrics import Metrics
from tokenport.routing.lease import Lease
from tokenport.routing.usage import RequestUsage

CLIENT_LEFT = 499


@dataclass(slots=True)
class RequestRecord:
    """What the request log and the request metrics say of one request."""

    request_id: str
    route: str
    """The route's pattern, and not the path that was sent."""
    trace_id: str | None = None
    path: str | None = None
    """The path that was sent, which is logged only with a 404."""
    key: str | None = None
    """The name of the request's API key."""
    model: str | None = None
    lease: Lease | None = None
    status: int = CLIENT_LEFT
    """The HTTP status, or for a stream that fails, the status of its error."""
    error: str | None = None
    usage: RequestUsage = field(default_factory=RequestUsage)

    def publish(self, metrics: Metrics, with_log: bool) -> None:
        """Count the request, which has ended, and write its line to standard error."""
        seconds, model = monotonic() - self.usage.arrived_at, self.model or ""
        replica = self.lease.replica if self.lease else None
        # The series of a closed replica are gone, and must not come back.
        label = replica.name if replica and not replica.closed else ""
        metrics.count_request((model, label, self.route, self.status), seconds)
        if with_log:
            # A full disk or a closed pipe must not fail the request.
            with suppress(OSError):
                sys.stderr.write(msgspec.json.encode(self._line(seconds)).decode() + "\n")

    def _line(self, seconds: float) -> dict[str, object]:
        line: dict[str, object] = {"time": datetime.now(UTC)}
        for name in ("request_id", "trace_id", "route", "path", "status", "error", "key", "model"):
            line[name] = getattr(self, name)
        if lease := self.lease:
            line["replica"] = lease.replica.name if lease.replica else None
            for name in ("prompt_tokens", "generated_tokens", "failovers"):
                line[name] = getattr(self.usage, name)
            if first_token_at := self.usage.first_token_at:
                line["first_token_seconds"] = round(first_token_at - self.usage.arrived_at, 4)
        line["seconds"] = round(seconds, 4)
        return {name: value for name, value in line.items() if value is not None}
