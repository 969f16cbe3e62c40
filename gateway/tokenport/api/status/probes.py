"""GET /health, /ready, /metrics and /version"""

from typing import Literal

from fastapi import APIRouter
from msgspec import UNSET, Struct, UnsetType
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tokenport.api.common.model_cards import replica_card
from tokenport.api.http.context import RequestContext
from tokenport.api.http.responses import TextReply
from tokenport.api.http.route import OpenRoute
from tokenport.errors import ApiError, shutting_down
from tokenport.state import GatewayState

# Trainers choose their requests by it. TRL asks an older vLLM for no sampling masks.
_VLLM_VERSION = "0.32.0"

router = APIRouter(route_class=OpenRoute, tags=["Status"])


class Health(Struct):
    status: Literal["ok"] = "ok"


class Version(Struct):
    version: str
    tokenport_version: str | UnsetType = UNSET


@router.get("/health")
async def health(context: RequestContext) -> Health:
    """Answer as long as the gateway runs, even while models load."""
    return Health()


@router.get("/ready")
async def ready(context: RequestContext) -> Health:
    """Answer 200 once the local engines are loaded, and 503 before, and while stopping."""
    if context.state.stopping:
        raise shutting_down()
    context.state.start_if_needed()
    worker = context.state.worker
    if not context.state.models.ready or (worker and not worker.have_all_started):
        message = "The gateway is not ready. /v1/models has the state of each replica."
        raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
    return Health()


@router.get("/metrics")
async def metrics(context: RequestContext) -> TextReply:
    """Give the metrics, in Prometheus's text format."""
    state = context.state
    is_admin = context.is_trainer or state.keyring.is_admin(context.headers)
    if state.worker_metrics:
        merged = await state.worker_metrics.merged()
        _describe_replicas(state, is_admin)
        merged.families.extend(state.metrics.replica_info.collect())
        return TextReply(generate_latest(merged), CONTENT_TYPE_PLAIN_0_0_4)
    state.update_gauges()
    _describe_replicas(state, is_admin)
    return TextReply(generate_latest(state.metrics.registry), CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/version")
async def version(context: RequestContext) -> Version:
    """Give Tokenport's version, or on the trainer's port that of the vLLM whose routes it has."""
    own = context.app.version
    return Version(_VLLM_VERSION, own) if context.is_trainer else Version(own)


def _describe_replicas(state: GatewayState, is_admin: bool) -> None:
    state.metrics.replica_info.clear()
    for name, deployment in state.models.deployments.items():
        for card in (replica_card(each, deployment, is_admin) for each in deployment.pool.replicas):
            facts = card.engine, card.device, card.precision, card.weight_version, card.checkpoint
            state.metrics.replica_info.labels(name, card.name, *(x or "" for x in facts)).set(1)
