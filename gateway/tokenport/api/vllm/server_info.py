"""GET /server_info and /get_world_size, which show a model's whole pool as one vLLM server."""

from typing import Any

from fastapi import APIRouter

from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import AdminRoute
from tokenport.api.vllm.replies import WorldSize
from tokenport.api.vllm.requests import InfoQuery, WorldSizeQuery
from tokenport.models.target import Target

# The gateway has no such limits. A replica that has one refuses the adapter when it is loaded.
_LORA_CONFIG = {"max_lora_rank": 512, "max_loras": 1024}
_TORCH_TYPES = ("float32", "float16", "bfloat16")

router = APIRouter(route_class=AdminRoute, tags=["vLLM"])


@router.get("/server_info")
async def server_info(context: RequestContext, query: InfoQuery) -> dict[str, Any]:
    """Give the parts of vLLM's config that trainers read."""
    target = await context.resources.acquire_model(query.model, task=None)
    model, replicas = target.model, target.deployment.pool.labelled(target.label)
    precisions = {each.engine.info.precision for each in replicas if each.engine.info}
    dtype = precisions.pop() if len(precisions) == 1 else "mixed"
    model_config = {
        "model": target.deployment.name,
        "dtype": f"torch.{dtype}" if dtype in _TORCH_TYPES else dtype,
        "max_model_len": model.context_length,
        "max_logprobs": model.limits.max_top_logprobs,
        "logprobs_mode": f"{model.defaults.logprobs_mode}_logprobs",
        "return_sampling_mask": model.defaults.return_sampling_mask or gives_masks_unasked(target),
        "enable_return_routed_experts": model.defaults.return_routed_experts,
    }
    has_loras = any("lora" in each.engine.capabilities for each in replicas)
    return {
        "vllm_config": {
            "model_config": model_config,
            "lora_config": _LORA_CONFIG if has_loras else None,
            # Trainers take more than 1 to mean that an adapter would reach only one replica.
            "parallel_config": {"data_parallel_size": 1},
        }
    }


@router.get("/get_world_size")
async def world_size(context: RequestContext, query: WorldSizeQuery) -> WorldSize:
    """Give 1, since one call to the gateway reaches all of a model's replicas."""
    context.resources.find_model(query.model)
    return WorldSize(1)


def gives_masks_unasked(target: Target) -> bool:
    """Return whether /inference/v1/generate adds masks wherever a filter is set."""
    replicas = target.deployment.pool.labelled(target.label)
    are_able = all("return_sampling_mask" in each.engine.capabilities for each in replicas)
    return are_able and target.model.defaults.return_sampling_mask is None
