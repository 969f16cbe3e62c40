"""What a request needs of a replica, and so which replicas may have it."""

from collections.abc import Sequence

from tokenport.errors import ApiError
from tokenport.routing import refusals
from tokenport.routing.pool import Pool
from tokenport.routing.replica import Replica
from tokenport_adapters.capabilities import needs
from tokenport_adapters.protocol import EngineInfo, Job


class Demand:
    def __init__(self, pool: Pool, jobs: Sequence[Job], label: str | None) -> None:
        """Raises if no replica can take the request now."""
        self._pool, self._label = pool, label
        # The choices of one prompt differ only in their seeds.
        self._jobs = list({id(job.prompt): job for job in jobs}.values())
        self.prompt_tokens = sum(len(job.prompt) for job in self._jobs)
        self._needs: set[str] = set().union(*map(needs, self._jobs))
        self._known: dict[Replica, tuple[EngineInfo | None, dict[str, str]]] = {}
        self.weight_version: str | None = None
        """Set by the first replica that it runs on."""
        self._admitted = self._admit()
        self.approximated = min((set(self._gaps(each)) for each in self._admitted), key=len)
        if pool.quarantine.holds(self._jobs):
            raise refusals.quarantined(pool.model)

    def candidates(self) -> list[Replica]:
        """One that began to drain after the request came still owes it an answer."""
        listed = [each for each in self._pool.labelled(self._label) if not each.draining]
        return [each for each in dict.fromkeys([*listed, *self._admitted]) if self.fits(each)]

    def fits(self, replica: Replica) -> bool:
        info = replica.engine.info
        return bool(
            replica.alive
            and info
            and self.weight_version in (None, info.weight_version)
            # The reply's header has already said what is approximated.
            and self._gaps(replica).keys() <= self.approximated
            and not self._refused(replica)
        )

    def unavailable(self) -> ApiError:
        return refusals.unavailable(self._pool.model, self._admitted)

    def _admit(self) -> list[Replica]:
        refused = {replica: self._refused(replica) for replica in self._pool.labelled(self._label)}
        able = [replica for replica, gaps in refused.items() if not gaps]
        if refused and not able:
            error, grammar = refusals.unsupported(self._pool.model, refused), self._jobs[0].grammar
            if grammar and error.param == "structured_outputs":
                error.param = grammar.field
            raise error
        if not (admitted := [each for each in able if each.alive and not each.draining]):
            raise refusals.unavailable(self._pool.model, able)
        return admitted

    def _refused(self, replica: Replica) -> dict[str, str]:
        gaps = self._gaps(replica).items()
        return {name: why for name, why in gaps if name not in replica.config.approximate}

    def _gaps(self, replica: Replica) -> dict[str, str]:
        """Worked out again only if the engine has been attached anew."""
        info, known = replica.engine.info, self._known.get(replica)
        if known is None or known[0] is not info:
            known = self._known[replica] = info, replica.lacks(self._needs, self._jobs)
        return known[1]
