"""The /admin routes that reload the config and drain replicas."""

import asyncio

from fastapi import APIRouter

from tokenport.api.common.model_cards import ModelList, ReplicaCard, model_list, replica_card
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute
from tokenport.errors import ApiError, shorten

router = APIRouter(route_class=AdminRoute, tags=["Admin"])


@router.post("/admin/reload")
async def reload(context: RequestContext) -> ModelList:
    """Read the config file again and apply it. A bad one is refused, and the old one stays."""
    if refusal := await asyncio.shield(context.state.reload()):
        raise refusal
    context.state.reload_all_workers()
    return model_list(context.state.models, None, is_admin=True)


@router.post("/admin/models/{name:path}/replicas/{replica:path}/drain")
async def drain(context: RequestContext, name: str, replica: str) -> ReplicaCard:
    """Give a replica no new requests. It finishes those that it has."""
    return await _set_draining(context, name, replica, True)


@router.post("/admin/models/{name:path}/replicas/{replica:path}/resume")
async def resume(context: RequestContext, name: str, replica: str) -> ReplicaCard:
    """Give a drained replica requests again."""
    return await _set_draining(context, name, replica, False)


async def _set_draining(
    context: RequestContext, model: str, name: str, draining: bool
) -> ReplicaCard:
    deployment = context.resources.find_model(model).deployment
    replicas = {replica.name: replica for replica in deployment.pool.replicas}
    if (replica := replicas.get(name)) is None:
        message = f"Model '{deployment.name}' has no replica '{shorten(name)}'"
        known = ", ".join(replicas) or "none"
        raise ApiError(f"{message}. It has: {known}.", code="replica_not_found", status=404)
    await deployment.changes.set_draining(replica, draining)
    return replica_card(replica, deployment, is_admin=True)
