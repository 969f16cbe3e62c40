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
    "return_token_ids": "return_token_ids (which skip_special_tokens: false needs too)",
    "prompt": "This prompt",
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
        # The choices of one prompt differ only in their seeds.
        distinct = {id(job.prompt): job for job in jobs}.values()
        needed = set().union(*map(needs, distinct))
        lacking = {replica: replica.lacks(needed, distinct) for replica in self.labelled(label)}
        replica = self._choose(lacking)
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
        return Lease(replica, len(jobs), set(lacking[replica]), self.queue, self._limits)

    def _choose(self, lacking: dict[Replica, dict[str, str]]) -> Replica:
        refused = {
            replica: {
                name: why for name, why in gaps.items() if name not in replica.config.approximate
            }
            for replica, gaps in lacking.items()
        }
        able = [replica for replica, gaps in refused.items() if not gaps]
        if not able:
            raise self._unsupported(refused)
        ready = [replica for replica in able if replica.ready]
        if not ready:
            raise self.unavailable(able)
        return min(ready, key=lambda replica: (bool(lacking[replica]), replica.in_flight))

    def unavailable(self, replicas: list[Replica]) -> ApiError:
        states = "; ".join(
            f"'{replica.name}' is {status.state}" + (f" ({status.reason})" if status.reason else "")
            for replica in replicas
            for status in [replica.engine.status]
        )
        message = f"No replica of model '{self._model}' can serve this request now: {states}."
        return ApiError(message, code="model_unavailable", status=503, retry_after=2)

    def _unsupported(self, refused: dict[Replica, dict[str, str]]) -> ApiError:
        # If no one field is lacking everywhere, it is their combination that no replica has.
        names = [set(gaps) for gaps in refused.values()]
        fields = sorted(set.intersection(*names))[:1] or sorted(set.union(*names))
        what = " with ".join(_SPELLINGS.get(field, field) for field in fields)
        why = "; ".join(
            f"replica '{replica.name}' ({replica.config.engine}) {', '.join(gaps.values())}"
            for replica, gaps in refused.items()
        )
        return ApiError(
            f"{what} is not available for model '{self._model}': {why}. "
            "Change the request, or add a replica whose engine can honour it.",
            fields[0].partition("=")[0].rpartition("+")[2],
            code="unsupported_parameter",
        )
