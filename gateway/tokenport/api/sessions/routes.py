"""/sessions"""

import secrets
import time
from collections.abc import Iterable
from functools import partial

from fastapi import APIRouter

from tokenport.api.common.version_spans import spans_if_several
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.route import UnmeteredRoute, examples
from tokenport.api.sessions import replies
from tokenport.api.sessions.requests import NewSession, Page
from tokenport.errors import over_limit
from tokenport.sessions.records import SessionSettings
from tokenport.sessions.session_log import SessionLog, unpack_ids
from tokenport.sessions.session_store import no_session
from tokenport.sessions.trajectories import chains, logprobs_of, trajectory

_DEFAULT_TTL = 3600.0

router = APIRouter(route_class=UnmeteredRoute, tags=["Sessions"])


@router.post("/sessions", openapi_extra=examples(sampling={"sampling": {"temperature": 1}}))
async def create_session(context: RequestContext, request: NewSession) -> replies.SessionCard:
    """Make a session, under whose base_url an agent's calls are recorded."""
    context.state.require_shared("a session")
    longest = context.state.config.limits.max_session_ttl
    if (ttl := request.ttl or min(_DEFAULT_TTL, longest)) > longest:
        raise over_limit(f"ttl is {ttl:g}", "max_session_ttl", longest, "ttl")
    name, nonce = request.id or secrets.token_hex(16), secrets.token_hex(8)
    sampling = request.sampling.model_dump(exclude_unset=True)
    settings = SessionSettings(name, sampling, request.metadata, ttl, time.time(), nonce)
    await context.state.sessions.create(context.record.key, settings)
    return _card(context, SessionLog(context.record.key, settings))


@router.get("/sessions")
async def list_sessions(context: RequestContext) -> replies.SessionList:
    """List this key's sessions."""
    names = await context.state.sessions.names(context.record.key)
    return replies.SessionList(list(map(replies.SessionName, names)))


@router.get("/sessions/{id}")
async def get_session(context: RequestContext, id: str) -> replies.SessionCard:
    """Describe a session."""
    return _card(context, await _find(context, id))


@router.get("/sessions/{id}/traces")
async def traces(context: RequestContext, id: str, query: Page) -> replies.TraceList:
    """Give each choice of each call, in the order in which they ended."""
    session = await _find(context, id)
    indexes = range(len(session.traces))[query.span]
    _check_size(context, session, indexes)
    return replies.TraceList(lazy_list(partial(_trace_card, session), indexes))


@router.get("/sessions/{id}/trajectories")
async def trajectories(context: RequestContext, id: str, query: Page) -> replies.TrajectoryList:
    """Give the calls joined into sequences, with a mask of the tokens to train on."""
    session = await _find(context, id)
    chosen = chains(session)[query.span]
    _check_size(context, session, (chain[-1] for chain in chosen))
    return replies.TrajectoryList(lazy_list(partial(trajectory, session), chosen))


@router.delete("/sessions/{id}")
async def delete_session(context: RequestContext, id: str) -> replies.SessionDeleted:
    """Delete a session with all its traces."""
    await context.state.sessions.delete(await _find(context, id))
    return replies.SessionDeleted(id)


async def _find(context: RequestContext, name: str) -> SessionLog:
    if session := await context.state.sessions.find(context.record.key, name):
        return session
    raise no_session(name)


def _check_size(context: RequestContext, session: SessionLog, indexes: Iterable[int]) -> None:
    size = sum(session.traces[index].length for index in indexes)
    if size > (limit := context.state.config.limits.max_session_reply_tokens):
        error = over_limit(f"The reply would have {size} tokens", "max_session_reply_tokens", limit)
        error.message += " Ask for a part, with ?offset= and &limit=."
        raise error


def _card(context: RequestContext, session: SessionLog) -> replies.SessionCard:
    own = session.settings
    route = "/sessions" if context.scope["method"] == "POST" else f"/sessions/{own.id}"
    url = f"{context.own_url(route)}/sessions/{own.id}/v1"
    counts = len(session.traces), session.size
    return replies.SessionCard(
        own.id, url, own.sampling, own.metadata, own.ttl, int(own.created), *counts
    )


def _trace_card(session: SessionLog, index: int) -> replies.TraceCard:
    trace = session.traces[index]
    return replies.TraceCard(
        prompt_token_ids=session.prompt_of(index),
        completion_token_ids=unpack_ids(trace.completion),
        logprobs=logprobs_of(trace),
        finish_reason=trace.finish_reason,
        weight_version=trace.versions[-1][0],
        model=trace.model,
        replica=trace.replica,
        created=trace.created,
        weight_versions=spans_if_several(trace.versions),
    )
