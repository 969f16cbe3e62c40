"""What the admin routes share with the control routes of vLLM and SGLang."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import UNSET, Struct, UnsetType
from pydantic import StringConstraints

from tokenport.api.http.context import RequestContext
from tokenport.config.value_types import check_lora_name
from tokenport.control.changes import Changed
from tokenport.control.desired_state import Lora, Sources
from tokenport.errors import ApiError
from tokenport.models.deployment import Deployment
from tokenport_adapters.errors import LoadError

Source = Annotated[str, StringConstraints(min_length=1, max_length=4096)]


class ChangeReply(Struct, kw_only=True):
    persistent: bool
    """Whether the change is stored, and so outlives a restart."""
    warning: str | UnsetType = UNSET


class CacheReset(ChangeReply, kw_only=True):
    success: bool


def storage_fields(changed: Changed[Any]) -> dict[str, Any]:
    """Return the fields of a `ChangeReply`."""
    return {"persistent": changed.is_stored, "warning": changed.warning or UNSET}


def expanded(source: str) -> str:
    source = source.rstrip("/") or source
    return str(Path.home() / source[2:]) if source.startswith("~/") else source


async def acquire_whole_model(context: RequestContext, name: str | None) -> Deployment:
    target = await context.resources.acquire_model(name, task=None)
    if target.name != target.deployment.name:
        message = f"This acts on a whole model; name just '{target.deployment.name}'."
        raise ApiError(message, "model")
    return target.deployment


async def add_lora(
    deployment: Deployment, name: str, sources: Sources, param: str
) -> tuple[Lora, Changed[None]]:
    if deployment.task != "generate":
        raise ApiError("Only a model with task: generate takes adapters.", code="wrong_task")
    try:
        lora = Lora(sources, check_lora_name(name))
    except ValueError as error:
        raise ApiError(f"An adapter's name {error}.", param) from None
    try:
        return lora, await deployment.changes.add_lora(lora)
    except LoadError as error:
        raise ApiError(f"Nothing was changed: {error}.", code="invalid_weights") from None


async def reset_prefix_cache(deployment: Deployment) -> CacheReset:
    reply = CacheReset(
        success=True, **storage_fields(await deployment.changes.reset_prefix_cache())
    )
    replicas = deployment.pool.replicas
    if left := [each.name for each in replicas if "cache_salt" not in each.engine.capabilities]:
        reply.success = False
        reply.warning = f"These replicas lack cache_salt, and keep any cache: {', '.join(left)}."
    return reply
