"""SGLang's routes that pause a model and update its weights, each over all of its replicas."""

from typing import ClassVar, Literal

from fastapi import APIRouter
from msgspec import Struct

from tokenport.api.common.model_changes import (
    CacheReset,
    ChangeReply,
    Source,
    acquire_whole_model,
    expanded,
    reset_prefix_cache,
    storage_fields,
)
from tokenport.api.common.request_fields import ModelRequest
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute, examples
from tokenport.control.desired_state import Sources
from tokenport.generation.abort import AbortScope
from tokenport.params.field_types import Ignored, Off, WeightVersion

router = APIRouter(route_class=AdminRoute, tags=["SGLang"])


class ContinueRequest(ModelRequest):
    may_be_empty: ClassVar[bool] = True

    torch_empty_cache: Ignored = None


class PauseRequest(ModelRequest):
    may_be_empty: ClassVar[bool] = True

    mode: Literal["abort", "retract", "in_place"] = "abort"
    """With either of the last two, running requests go on after the pause."""


class DiskUpdateRequest(ModelRequest):
    model_path: Source
    weight_version: WeightVersion | None = None
    """Default: one more than the highest number so far."""
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"
    flush_cache: Ignored = None
    keep_pause: Ignored = None
    torch_empty_cache: Ignored = None
    recapture_cuda_graph: Ignored = None
    token_step: Ignored = None
    is_async: Off = None


class FlushQuery(ModelRequest):
    timeout: Ignored = None


class GenerationSwitched(ChangeReply):
    message: str
    status: Literal["ok"] = "ok"


class DiskUpdate(ChangeReply):
    message: str
    weight_version: str
    success: bool = True
    num_paused_requests: int = 0


class WorkerCard(Struct):
    url: str
    id: str = "0"
    worker_type: Literal["regular"] = "regular"
    is_healthy: bool = True


class WorkerList(Struct):
    workers: list[WorkerCard]
    total: int = 1


@router.post("/pause_generation", openapi_extra=examples(keep={"mode": "in_place"}))
async def pause_generation(context: RequestContext, request: PauseRequest) -> GenerationSwitched:
    """Hold a model's requests back. Answers once its engines are idle."""
    changes = (await acquire_whole_model(context, request.model)).changes
    changed = await changes.set_pause("abort" if request.mode == "abort" else "keep")
    return GenerationSwitched("Generation is paused.", **storage_fields(changed))


@router.post("/continue_generation", openapi_extra=examples(first_model={}))
async def continue_generation(
    context: RequestContext, request: ContinueRequest
) -> GenerationSwitched:
    """End a model's pause."""
    changed = await (await acquire_whole_model(context, request.model)).changes.set_pause(None)
    return GenerationSwitched("Generation goes on.", **storage_fields(changed))


@router.post(
    "/update_weights_from_disk",
    openapi_extra=examples(folder={"model_path": "/checkpoints/step-100", "weight_version": "100"}),
)
async def update_from_disk(context: RequestContext, request: DiskUpdateRequest) -> DiskUpdate:
    """Give a model's replicas new weights, one at a time. Answers when all are done."""
    changes = (await acquire_whole_model(context, request.model)).changes
    if request.abort_all_requests:
        await context.state.abort(AbortScope(None, None, of_any_key=True))
    given = None if request.weight_version is None else str(request.weight_version)
    changed = await changes.update_weights(Sources(expanded(request.model_path)), given)
    version, outcomes = changed.result
    notes = [
        f" Replica '{x.name}' is {y.result}: {y.reason}." for x, y in outcomes.items() if y.reason
    ]
    message = "".join([f"The weights have the version '{version}'.", *notes])
    return DiskUpdate(message, version, **storage_fields(changed))


@router.post("/flush_cache")
async def flush_cache(context: RequestContext, query: FlushQuery) -> CacheReset:
    """Keep later requests from using any prefix that is cached by now."""
    return await reset_prefix_cache(await acquire_whole_model(context, query.model))


@router.get("/flush_cache")
async def flush_cache_by_get(context: RequestContext, query: FlushQuery) -> CacheReset:
    """Do as the POST does, since SGLang takes both."""
    return await flush_cache(context, query)


@router.get("/workers")
async def workers(context: RequestContext) -> WorkerList:
    """List the gateway as the only worker, since a call to it reaches all the replicas."""
    return WorkerList([WorkerCard(context.own_url("/workers"))])
