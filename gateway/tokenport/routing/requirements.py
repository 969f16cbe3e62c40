"""What a request needs of a replica, and so which replicas are eligible for it."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from tokenport.errors import ApiError
from tokenport.routing import refusals
from tokenport.routing.pool import Pool
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.capabilities import needs
from tokenport_adapters.protocol import EngineInfo, Job

# An empty set takes over 200 bytes, and most requests would have two.
_NONE = frozenset[str]()


class Placement(Struct, frozen=True):
    """The caller's constraints on where a request may run."""

    label: str | None = None
    weight_version: str | None = None
    session: str | None = None
    last_replica: str | None = None
    """The replica that the session has been on."""


class Requirements:
    """The capabilities, adapters and weight version that a replica needs for one request."""

    def __init__(self, pool: Pool, jobs: Sequence[Job], placement: Placement) -> None:
        """Raise `ApiError` if no replica meets them now, or will once it has been updated."""
        self._pool, self.placement = pool, placement
        self.distinct_jobs = list({id(job.prompt): job for job in jobs}.values())
        """One job for each prompt, since a prompt's choices differ only in their seeds."""
        self.prompt_tokens = sum(job.prompt_tokens for job in self.distinct_jobs)
        self._needs: set[str] = set().union(*map(needs, self.distinct_jobs))
        self._loras = frozenset(job.lora for job in self.distinct_jobs if job.lora) or _NONE
        self._known: dict[Replica, tuple[EngineInfo | None, dict[str, str]]] = {}
        self.weight_version = placement.weight_version
        """The version that the caller named, or else that of the request's first replica."""
        self._initial = self._initial_replicas()
        fewest = min(map(self._unsupported, self._initial), key=len)
        self.approximated = frozenset(fewest) or _NONE
        """The fields that the request runs without, as its replicas' `approximate` allows."""

    def replace_loras(self, keys: Mapping[str, str]) -> None:
        self._loras = frozenset(keys.get(key, key) for key in self._loras)

    def eligible_replicas(self) -> list[Replica]:
        return [each for each in self._considered() if each.is_current and self.met_by(each)]

    def pending_replicas(self, accepts: Callable[[Replica], bool]) -> list[Replica]:
        """Return those about to become eligible, by an attach, an update or an adapter's load."""
        pending = filter(self._is_pending, self._considered())
        return [each for each in pending if accepts(each) and not self._refused(each)]

    def met_by(self, replica: Replica) -> bool:
        return (
            replica.alive
            and self._has_version(replica)
            and (not self._loras or self._loras <= replica.loras.keys)
            # The reply's header has already said what is approximated.
            and self._unsupported(replica).keys() <= self.approximated
            and not self._refused(replica)
        )

    def unavailable(self) -> ApiError:
        """Return the error for a request whose replicas have all gone since it was admitted."""
        refused = {replica: self._refused(replica) for replica in self._initial}
        # An attach may have shown only now what the replicas lack.
        if all(refused.values()):
            return self._unsupported_error(refused)
        return self._no_replica_error(self._initial)

    def _considered(self) -> list[Replica]:
        """Return the replicas in service, and those that began to drain after the admission."""
        listed = [each for each in self._pool.labelled(self.placement.label) if not each.draining]
        return list(dict.fromkeys([*listed, *self._initial]))

    def _has_version(self, replica: Replica) -> bool:
        version = replica.weight_version
        return version is not None and self.weight_version in (None, version)

    def _is_serving(self, replica: Replica) -> bool:
        return replica.alive and replica.is_current and self._has_version(replica)

    def _is_pending(self, replica: Replica) -> bool:
        if replica.is_attaching:
            return True
        if replica.is_catching_up:
            return self.weight_version is None
        return self._is_serving(replica) and not self._loras <= replica.loras.keys

    def _initial_replicas(self) -> list[Replica]:
        labelled = self._pool.labelled(self.placement.label)
        refused = {replica: self._refused(replica) for replica in labelled}
        capable = [replica for replica, reasons in refused.items() if not reasons]
        if refused and not capable:
            raise self._unsupported_error(refused)
        initial = [
            each
            for each in capable
            if not each.draining and (self._is_serving(each) or self._is_pending(each))
        ]
        if not initial:
            raise self._no_replica_error(capable)
        return initial

    def _unsupported_error(self, refused: dict[Replica, dict[str, str]]) -> ApiError:
        error, jobs = refusals.unsupported(self._pool.model, refused), self.distinct_jobs
        if error.param == "structured_outputs":
            error.param = next(job.grammar.field for job in jobs if job.grammar)
        if error.param == "next" and any(job.scoring and job.scoring.for_beam for job in jobs):
            return refusals.beam_search_unsupported(error)
        return error

    def _no_replica_error(self, capable: list[Replica]) -> ApiError:
        if (asked := self.placement.weight_version) is None:
            return refusals.unavailable(self._pool.model, capable)
        if having := [each for each in capable if each.is_current and each.weight_version == asked]:
            return refusals.unavailable(self._pool.model, having)
        return refusals.no_such_version(self._pool.model, asked, capable)

    def _refused(self, replica: Replica) -> dict[str, str]:
        """Return the fields that a replica can neither honour nor approximate, with reasons."""
        if not ((unsupported := self._unsupported(replica)) or self._loras):
            return unsupported
        approximate = replica.config.approximate
        refused = {name: why for name, why in unsupported.items() if name not in approximate}
        if self._loras and not self._loras.isdisjoint(replica.loras.refusals):
            refused.setdefault("lora", "could not load it, for a reason in the gateway's log")
        return refused

    def _unsupported(self, replica: Replica) -> dict[str, str]:
        """Return `Replica.unsupported` for this request, cached until the engine restarts."""
        info, known = replica.engine.info, self._known.get(replica)
        if known is None or known[0] is not info:
            known = info, replica.unsupported(self._needs, self.distinct_jobs)
            self._known[replica] = known
        return known[1]
