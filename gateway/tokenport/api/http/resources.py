"""What one request holds until it ends: its key's limits, a model, adapters and a lease."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from time import monotonic
from typing import Literal

from tokenport.access.request_limits import RequestRateLimit
from tokenport.api.http.request_log import RequestRecord
from tokenport.control.desired_state import DesiredState, Lora
from tokenport.models.target import Target
from tokenport.routing.admission import admit, check_queue_limit
from tokenport.routing.lease import Lease
from tokenport.routing.pool import Pool
from tokenport.routing.requirements import Placement
from tokenport.sessions.session_call import SessionCall
from tokenport.sessions.session_store import no_session
from tokenport.state import GatewayState
from tokenport_adapters.protocol import Job, Task

Access = Literal["open", "key", "key or admin", "admin"]
"""The key that a route needs. An open route also answers while the gateway stops."""

_ATTACH_POLL_SECONDS = 0.1


class RequestResources:
    """Everything that a request acquires, so that one call of `release` gives it all back."""

    def __init__(self, state: GatewayState, record: RequestRecord) -> None:
        self._state, self._record = state, record
        self.allowed_models: list[str] | None = None
        """The models that the request's key may use, or None for all."""
        self.approximated: set[str] = set()
        """The fields and tools that the route accepts without honouring them."""
        self.is_admin = False
        self.session: SessionCall | None = None
        """The session that records this request."""
        self._session_name: str | None = None
        self._rate_limit: RequestRateLimit | None = None
        self._pool: Pool | None = None
        self._loras: list[Lora] = []
        self._leases: list[Lease] = []
        self._others: ExitStack | None = None
        self._released = False

    def authenticate(self, headers: Mapping[str, str], access: Access) -> None:
        keyring = self._state.keyring
        if access == "admin" or (access == "key or admin" and keyring.is_admin(headers)):
            keyring.check_admin(headers)
            self.is_admin = True
        elif key := keyring.identify(headers):
            self._record.key, self.allowed_models = key.name, key.models
            self._rate_limit = RequestRateLimit(self._state.limiter, key)

    async def check_rate_limits(self) -> None:
        """Count the request against its key's limits, or raise a 429."""
        if self._rate_limit:
            await self._rate_limit.enter()

    def find_model(self, name: str | None) -> Target:
        target = self._state.models.find(name, self.allowed_models)
        self._record.model = target.deployment.name
        return target

    async def acquire_model(self, name: str | None, task: Task | None = "generate") -> Target:
        """Return a loaded model, which no reload closes before this request has ended."""
        target = self.find_model(name)
        if task:
            target.check_task(task)
        needs_engine = task or not target.deployment.has_been_up
        if needs_engine and target.deployment.pool.is_attaching(target.label):
            await self._wait_for_attach(name)
            # A reload may have replaced the model, and a loading one had no adapters yet.
            target = self.find_model(name)
            if task:
                target.check_task(task)
        target.check_loaded()
        self._pool = target.deployment.pool
        self._pool.open_requests += 1
        if target.lora:
            self.acquire_lora(target.lora)
        return target

    async def _wait_for_attach(self, name: str | None) -> None:
        """Wait for an attach that is under way, since only then is it known what can be served."""
        end = monotonic() + self._state.config.limits.first_token_timeout
        while self.find_model(name).will_soon_serve and monotonic() < end:
            await asyncio.sleep(_ATTACH_POLL_SECONDS)

    def acquire_lora(self, lora: Lora) -> None:
        """Keep an adapter loaded until this request has ended, even if it is replaced."""
        lora.references += 1
        self._loras.append(lora)

    def enter_context(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager, and leave it when this request ends."""
        self._others = self._others or ExitStack()
        self._others.enter_context(manager)

    async def join_session(self, name: str, must_exist: bool) -> None:
        """Routers take a session's name as a hint only, so one that was never made is served."""
        store, self._session_name = self._state.sessions, name
        if session := await store.find(self._record.key, name):
            self.enter_context(store.in_use(session))
            self.session = SessionCall(store, session)
        elif must_exist:
            raise no_session(name)
        else:
            self.approximated.add("x-session-id")

    async def admit(
        self, target: Target, jobs: list[Job], version: str | int | None, session: str | None = None
    ) -> Lease:
        """Put the jobs in the model's queue, and charge their prompts to the key."""
        return (await self.admit_by_session(target, {session: jobs}, version))[session]

    async def admit_by_session(
        self, target: Target, jobs: Mapping[str | None, list[Job]], version: str | int | None
    ) -> dict[str | None, Lease]:
        """Admit each session's jobs under a lease of their own, so that they reach its replica."""
        pool, leases = target.deployment.pool, {}
        if len(jobs) > 1:
            check_queue_limit(
                pool, sum(map(len, jobs.values())), next(iter(jobs.values()))[0].priority
            )
        for session, own in jobs.items():
            placement = Placement(
                target.label,
                None if version is None else str(version),
                self._session_name or session,
                self.session.last_replica if self.session else None,
            )
            lease = leases[session] = admit(pool, own, placement, self._record.usage)
            self._leases.append(lease)
            self._record.lease = self._leases[0]
            if self._loras:
                lease.find_newer_loras = partial(
                    self._acquire_newer_loras, target.deployment.desired
                )
        if self._rate_limit:
            tokens = sum(lease.requirements.prompt_tokens for lease in leases.values())
            await self._rate_limit.charge_prompt(tokens)
        return leases

    def _acquire_newer_loras(self, desired: DesiredState) -> dict[str, str]:
        keys = {}
        for old in set(self._loras):
            if (new := desired.loras.get(old.name, old)).key != old.key:
                self.acquire_lora(new)
                keys[old.key] = new.key
        return keys

    async def release(self) -> None:
        """Give everything back, and charge the key for what was used. Later calls do nothing."""
        if self._released:
            return
        self._released, usage = True, self._record.usage
        for lease in self._leases:
            lease.close()
        if self._pool:
            self._pool.open_requests -= 1
        for lora in self._loras:
            lora.references -= 1
        if self._others:
            self._others.close()
        if self._rate_limit:
            await self._rate_limit.settle(usage.prompt_tokens + usage.generated_tokens)

    def response_headers(self) -> dict[str, str]:
        """Return the headers that report the key's limits and any approximated fields."""
        headers = self._rate_limit.headers() if self._rate_limit else {}
        by_replicas = (lease.requirements.approximated for lease in self._leases)
        if approximated := self.approximated.union(*by_replicas):
            headers["x-tokenport-approximated"] = ", ".join(sorted(approximated))
        return headers
