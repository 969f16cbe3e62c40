"""vLLM's routes that pause a model and load adapters, each over all of the model's replicas."""

from fastapi import APIRouter

from tokenport.api.common import model_changes
from tokenport.api.common.model_changes import CacheReset, acquire_whole_model, storage_fields
from tokenport.api.common.request_fields import ModelRequest
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute, examples
from tokenport.api.vllm import replies
from tokenport.api.vllm.requests import LoraRemoval, NewLora, PauseQuery, ResetQuery
from tokenport.control.desired_state import Sources
from tokenport.errors import ApiError, shorten
from tokenport.models.target import find_lora

router = APIRouter(route_class=AdminRoute, tags=["vLLM"])


@router.post("/pause")
async def pause(context: RequestContext, query: PauseQuery) -> replies.PauseChanged:
    """Hold a model's requests back. Answers once its engines are idle."""
    changes = (await acquire_whole_model(context, query.model)).changes
    changed = await changes.set_pause("wait" if query.wait_for_inflight_requests else query.mode)
    if query.clear_cache:
        await changes.reset_prefix_cache()
    return replies.PauseChanged("paused", **storage_fields(changed))


@router.post("/resume")
async def resume_model(context: RequestContext, query: ModelRequest) -> replies.PauseChanged:
    """End a model's pause."""
    changes = (await acquire_whole_model(context, query.model)).changes
    return replies.PauseChanged("resumed", **storage_fields(await changes.set_pause(None)))


@router.get("/is_paused")
async def is_paused(context: RequestContext, query: ModelRequest) -> replies.PauseStatus:
    """Tell whether a model is paused."""
    return replies.PauseStatus(
        bool(context.resources.find_model(query.model).deployment.pool.pause)
    )


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(context: RequestContext, query: ResetQuery) -> CacheReset:
    """Keep later requests from using any prefix that is cached by now."""
    return await model_changes.reset_prefix_cache(await acquire_whole_model(context, query.model))


@router.post(
    "/v1/load_lora_adapter",
    openapi_extra=examples(folder={"lora_name": "poet", "lora_path": "/adapters/poet"}),
)
async def load_lora_adapter(context: RequestContext, request: NewLora) -> replies.LoraChanged:
    """Load a LoRA adapter, whose name then works as `model`."""
    deployment, name = await acquire_whole_model(context, request.model), request.lora_name
    if name in context.state.models.deployments:
        raise ApiError(f"'{shorten(name)}' is a model's name. Choose another.", "lora_name")
    if name in deployment.desired.loras and not request.load_inplace:
        message = f"The adapter '{name}' is loaded already. To replace it, set load_inplace."
        raise ApiError(message, "lora_name")
    sources = Sources(model_changes.expanded(request.lora_path))
    lora, changed = await model_changes.add_lora(deployment, name, sources, "lora_name")
    notes = [
        f" Replica '{each.name}' could not load it: {why}."
        for each in deployment.pool.replicas
        if (why := each.loras.refusals.get(lora.key))
    ]
    message = "".join([f"The adapter '{name}' is loaded.", *notes])
    return replies.LoraChanged(message, **storage_fields(changed))


@router.post("/v1/unload_lora_adapter", openapi_extra=examples(name={"lora_name": "poet"}))
async def unload_lora_adapter(context: RequestContext, request: LoraRemoval) -> replies.LoraChanged:
    """Remove a LoRA adapter. Open requests finish with it."""
    deployment = await acquire_whole_model(context, request.model)
    name = find_lora(deployment, request.lora_name, "lora_name").name
    changed = await deployment.changes.remove_lora(name)
    return replies.LoraChanged(f"The adapter '{name}' is removed.", **storage_fields(changed))
