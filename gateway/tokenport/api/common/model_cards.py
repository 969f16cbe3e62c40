"""Describes models and their replicas, for /v1/models and the admin routes."""

import time
from collections.abc import Container
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenport.models.deployment import Deployment
from tokenport.models.model_registry import ModelRegistry
from tokenport.models.target import Target
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.protocol import State, Task

_STARTED = int(time.time())


class ReplicaCard(Struct):
    name: str
    engine: str
    tags: list[str]
    state: State
    reason: str | None
    in_flight: int
    precision: str | None
    device: str | None
    """Where a local replica runs, such as `cpu` or `cuda:0 (NVIDIA L4)`."""
    weight_version: str | None
    loras: list[str]
    capabilities: list[str]
    checkpoint: str | UnsetType | None = UNSET
    """Where its weights came from, if that is known. Only the admin is told."""


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenport"
    parent: str | None
    """The base model, if this is a LoRA adapter."""
    task: Task
    weight_version: str
    context_length: int | None
    max_model_len: int | None
    """vLLM's name for `context_length`."""
    paused: bool
    defaults: dict[str, Any]
    aliases: list[str]
    tool_parser: str | None
    """The format in which tool calls are read, if any."""
    reasoning_parser: str | None
    """The format in which reasoning is read, if any."""
    replicas: list[ReplicaCard]


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


def model_list(
    registry: ModelRegistry, allowed: Container[str] | None, is_admin: bool
) -> ModelList:
    """Describe the allowed models, and then their adapters."""
    listed = [each for name, each in registry.deployments.items() if not allowed or name in allowed]
    targets = [Target(each) for each in listed]
    targets += [Target(each, lora=lora) for each in listed for lora in each.desired.loras.values()]
    return ModelList(data=[model_card(each, is_admin) for each in targets])


def model_card(target: Target, is_admin: bool) -> ModelCard:
    deployment, pool = target.deployment, target.deployment.pool
    defaults = (deployment.model or deployment.config).defaults
    text = deployment.model.text if deployment.model else None
    length = target.model.context_length if deployment.has_been_up else None
    return ModelCard(
        id=target.name,
        created=_STARTED,
        parent=deployment.name if target.lora else None,
        task=deployment.task,
        weight_version=pool.weight_version,
        context_length=length,
        max_model_len=length,
        paused=pool.pause is not None,
        defaults=defaults.model_dump(exclude_unset=True),
        aliases=deployment.config.aliases,
        tool_parser=text.tool_parser if text else None,
        reasoning_parser=text.reasoning_parser if text else None,
        replicas=[replica_card(each, deployment, is_admin) for each in pool.labelled(target.label)],
    )


def replica_card(replica: Replica, deployment: Deployment, is_admin: bool) -> ReplicaCard:
    status, info, loras = replica.status, replica.engine.info, deployment.desired.loras
    return ReplicaCard(
        name=replica.name,
        engine=replica.config.engine,
        tags=replica.config.tags,
        # It takes no request until the model's other replicas are loaded and checked too.
        state=status.state if deployment.model else "loading",
        reason=status.reason,
        in_flight=replica.in_flight,
        precision=info.precision if info else None,
        device=info.device if info else None,
        weight_version=replica.weight_version,
        loras=[name for name, lora in loras.items() if lora.key in replica.loras.keys],
        capabilities=sorted(replica.engine.capabilities),
        checkpoint=deployment.checkpoint_of(replica) if is_admin else UNSET,
    )
