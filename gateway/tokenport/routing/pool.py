"""A model's replicas, and the choice among them: by capability, then by fewest in flight."""

from collections.abc import Sequence

from tokenport.config import Limits
from tokenport.errors import ApiError
from tokenport.routing.lease import Lease, Queue
from tokenport.routing.replica import Replica
from tokenport_adapters.capabilities import needs
from tokenport_adapters.protocol import Job

_SPELLINGS = {
    "prompt_logprobs": "Scoring a prompt (echo with logprobs, prompt_logprobs or /v1/logprobs)",
    "prompt_logprobs+temperature": "Scoring a prompt at a temperature",
}


class Pool:
    def __init__(self, model: str, replicas: list[Replica], limits: Limits) -> None:
        self.replicas = replicas
        self.queue = Queue()
        self._model, self._limits = model, limits

    def labelled(self, label: str | None) -> list[Replica]:
        return [each for each in self.replicas if label is None or each.answers_to(label)]

    def admit(self, jobs: Sequence[Job], label: str | None) -> Lease:
        """One replica for all of a request's sequences, so that their scores are comparable."""
        needed = set().union(*map(needs, jobs))
        replica = self._choose(self.labelled(label), needed)
        limit = self._limits.max_queued_sequences
        if self.queue.waiting + len(jobs) > limit:
            could_fit = len(jobs) <= limit
            raise ApiError(
                f"Model '{self._model}' has {self.queue.waiting} sequences waiting, and this "
                f"request adds {len(jobs)}, but the limit is {limit} "
                "(limits.max_queued_sequences in the server's config).",
                code="queue_full" if could_fit else "limit_exceeded",
                status=429 if could_fit else 400,
                retry_after=1 if could_fit else None,
            )
        return Lease(replica, len(jobs), replica.lacks(needed), self.queue, self._limits)

    def _choose(self, candidates: list[Replica], needed: set[str]) -> Replica:
        able = [replica for replica in candidates if not replica.refuses(needed)]
        if not able:
            raise self._unsupported(candidates, needed)
        ready = [replica for replica in able if replica.ready]
        if not ready:
            states = ", ".join(f"'{each.name}' is {each.engine.status.state}" for each in able)
            message = f"No replica of model '{self._model}' can serve this request now: {states}."
            raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
        return min(ready, key=lambda replica: (bool(replica.lacks(needed)), replica.in_flight))

    def _unsupported(self, candidates: list[Replica], needed: set[str]) -> ApiError:
        refused = [replica.refuses(needed) for replica in candidates]
        # If no one field is lacking everywhere, it is their combination that no replica has.
        fields = sorted(set.intersection(*refused) or set.union(*refused))
        names = " with ".join(_SPELLINGS.get(field, field) for field in fields)
        lacking = "; ".join(
            f"replica '{replica.name}' ({replica.config.engine}) lacks {', '.join(sorted(missing))}"
            for replica, missing in zip(candidates, refused, strict=True)
        )
        return ApiError(
            f"{names} is not available for model '{self._model}': {lacking}. "
            "Remove the field, or add a replica whose engine has it.",
            fields[0].partition("=")[0].rpartition("+")[2],
            code="unsupported_parameter",
        )
