"""What Responses and Messages share: running a plan, and sending it whole or as typed events."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import UNSET, UnsetType

from tokenport.api.common.agents.agent_fields import AgentRequest
from tokenport.api.common.agents.turn import PartListener, Turn
from tokenport.api.common.replies import WithTensors
from tokenport.api.common.version_spans import VersionSpan, last_version, spans_if_several
from tokenport.api.http.context import RequestContext
from tokenport.api.http.responses import EventStream
from tokenport.generation.delta import Delta
from tokenport.generation.generate import collect, generate
from tokenport.generation.plan import Plan
from tokenport.models.target import Target
from tokenport.routing.lease import Lease

Reply = TypeVar("Reply")


class ExactFields(WithTensors, kw_only=True):
    """What Tokenport adds to a finished reply."""

    prompt_token_ids: list[int] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET
    schema_error: str | UnsetType = UNSET
    replica: str | UnsetType = UNSET
    weight_version: str | UnsetType = UNSET
    weight_versions: list[VersionSpan] | UnsetType = UNSET


class AgentResponder(PartListener, ABC, Generic[Reply]):
    """A whole reply is built by the same steps as a stream, whose events are then dropped."""

    def __init__(
        self,
        context: RequestContext,
        target: Target,
        request: AgentRequest,
        plan: Plan,
        lease: Lease,
    ) -> None:
        self.target, self.plan = target, plan
        self.turn = Turn(target.model, self)
        self.events: list[object] = []
        self.prompt_tokens = lease.requirements.prompt_tokens
        self._context, self._lease = context, lease
        self._streams, self._returns_ids = request.stream, request.return_token_ids

    @abstractmethod
    def stream_options(self) -> dict[str, Any]:
        """Return the dialect's own arguments to `EventStream`."""

    @abstractmethod
    def keep_lost_ids(self) -> None:
        """Send all the turn's ids, since those that its reasoning carried will not do."""

    @abstractmethod
    def reply(self) -> Reply:
        """Return the finished reply, and add the last events."""

    def add(self, delta: Delta) -> None:
        self.turn.add(delta)

    def finish(self) -> None:
        self.turn.finish()

    async def respond(self) -> Reply | EventStream:
        model = self.target.model
        if self._streams:
            deltas, options = generate(model, self.plan, self._lease), self.stream_options()
            return EventStream(deltas, self._render, self._final_events, is_typed=True, **options)
        (whole,) = await collect(model, self.plan, self._lease)
        self.add(whole)
        self.finish()
        return self.reply()

    @property
    def cached_tokens(self) -> int:
        return min(self.turn.last.cached_tokens or 0, self.prompt_tokens)

    def exact_fields(self) -> dict[str, Any]:
        ids = {"prompt_token_ids": self.plan.prompts[0].ids, "token_ids": self.turn.ids}
        last = self.turn.last
        source = {
            "schema_error": last.schema_error or UNSET,
            "replica": last.replica,
            "weight_version": last_version(last, self._lease),
            "weight_versions": spans_if_several(last.versions),
        }
        return {**(ids if self._returns_ids else {}), **source, **(last.tensors or {})}

    def take_events(self) -> Sequence[object]:
        events, self.events = self.events, []
        return events

    def _render(self, deltas: list[Delta]) -> Sequence[object]:
        for delta in deltas:
            self.add(delta)
        return self.take_events()

    async def _final_events(self) -> Sequence[object]:
        self.finish()
        if self.turn.partial:
            check = self.turn.has_lost_ids
            if await self._context.preprocess(self.target.model, check, blocks=True):
                self.keep_lost_ids()
        self.reply()
        return self.take_events()
