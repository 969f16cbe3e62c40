"""The /admin routes that reload the config, and drain, unload and load replicas."""

import asyncio

from fastapi import APIRouter

from tokenport.api.common.model_cards import ModelList, ReplicaCard, model_list, replica_card
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute
from tokenport.errors import ApiError, shorten
from tokenport.models.deployment import Deployment
from tokenport.routing.replicas.replica import Replica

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


@router.post("/admin/models/{name:path}/replicas/{replica:path}/unload")
async def unload_replica(context: RequestContext, name: str, replica: str) -> ReplicaCard:
    """Drain a Triton replica, and then unload its model from the server."""
    return await _set_loaded(context, name, replica, False)


@router.post("/admin/models/{name:path}/replicas/{replica:path}/load")
async def load_replica(context: RequestContext, name: str, replica: str) -> ReplicaCard:
    """Load a Triton replica's model into its server. Answers once it is attached."""
    return await _set_loaded(context, name, replica, True)


async def _set_draining(
    context: RequestContext, model: str, name: str, draining: bool
) -> ReplicaCard:
    deployment, replica = _find_replica(context, model, name)
    await deployment.changes.set_draining(replica, draining)
    return replica_card(replica, deployment, is_admin=True)


async def _set_loaded(context: RequestContext, model: str, name: str, loaded: bool) -> ReplicaCard:
    deployment, replica = _find_replica(context, model, name)
    if deployment.model is None:
        message = f"Model '{deployment.name}' is still starting."
        raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
    await deployment.changes.set_loaded(replica, loaded)
    return replica_card(replica, deployment, is_admin=True)


def _find_replica(context: RequestContext, model: str, name: str) -> tuple[Deployment, Replica]:
    deployment = context.resources.find_model(model).deployment
    replicas = {replica.name: replica for replica in deployment.pool.replicas}
    if (replica := replicas.get(name)) is None:
        message = f"Model '{deployment.name}' has no replica '{shorten(name)}'"
        known = ", ".join(replicas) or "none"
        raise ApiError(f"{message}. It has: {known}.", code="replica_not_found", status=404)
    return deployment, replica
