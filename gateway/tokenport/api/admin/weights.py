"""The /admin routes that change what a model's replicas serve: weights and LoRA adapters."""

from fastapi import APIRouter

from tokenport.api.admin import replies
from tokenport.api.admin.requests import SourcesRequest, WeightsRequest
from tokenport.api.common.model_changes import acquire_whole_model, add_lora, storage_fields
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute, examples
from tokenport.control.desired_state import Lora
from tokenport.models.target import find_lora
from tokenport.routing.replicas.replica import Replica

router = APIRouter(route_class=AdminRoute, tags=["Admin"])


@router.post(
    "/admin/models/{name:path}/loras/{lora}",
    openapi_extra=examples(folder={"source": "/adapters/poet"}),
)
async def load_lora(
    context: RequestContext, request: SourcesRequest, name: str, lora: str
) -> replies.LoraUpdate:
    """Load a LoRA adapter, or replace the one of that name. Open requests keep the old one."""
    deployment = await acquire_whole_model(context, name)
    adapter, changed = await add_lora(deployment, lora, request.resolved(deployment), "lora")
    results = [_lora_result(replica, adapter) for replica in deployment.pool.replicas]
    return replies.LoraUpdate(deployment.name, lora, results, **storage_fields(changed))


@router.delete("/admin/models/{name:path}/loras/{lora}")
async def delete_lora(context: RequestContext, name: str, lora: str) -> replies.LoraDeleted:
    """Remove a LoRA adapter. Open requests finish with it."""
    deployment = await acquire_whole_model(context, name)
    changed = await deployment.changes.remove_lora(find_lora(deployment, lora, None).name)
    return replies.LoraDeleted(deployment.name, lora, **storage_fields(changed))


@router.post(
    "/admin/models/{name:path}/weights",
    openapi_extra=examples(folder={"source": "/checkpoints/step-100", "version": "100"}),
)
async def update_weights(
    context: RequestContext, request: WeightsRequest, name: str
) -> replies.WeightUpdate:
    """Give a model's replicas new weights, one at a time. Answers when all are done."""
    deployment = await acquire_whole_model(context, name)
    changed = await deployment.changes.update_weights(
        request.resolved(deployment), str(request.version)
    )
    version, outcomes = changed.result
    results = [
        replies.UpdatedReplica(
            replica.name, each.result, each.reason, replica.weight_version, round(each.seconds, 3)
        )
        for replica, each in outcomes.items()
    ]
    return replies.WeightUpdate(deployment.name, version, results, **storage_fields(changed))


def _lora_result(replica: Replica, lora: Lora) -> replies.LoraReplica:
    if reason := replica.loras.refusals.get(lora.key):
        return replies.LoraReplica(replica.name, "failed", reason)
    if lora.key in replica.loras.keys:
        return replies.LoraReplica(replica.name, "updated", None)
    return replies.LoraReplica(replica.name, "pending", "it is down, and gets it on its return")
