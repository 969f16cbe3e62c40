"""The replies of the weight and adapter routes."""

from typing import Literal

from msgspec import Struct

from tokenport.api.common.model_changes import ChangeReply


class LoraReplica(Struct):
    name: str
    result: Literal["updated", "unchanged", "pending", "failed"]
    reason: str | None


class UpdatedReplica(LoraReplica):
    weight_version: str | None
    seconds: float


class WeightUpdate(ChangeReply):
    model: str
    weight_version: str
    replicas: list[UpdatedReplica]


class LoraUpdate(ChangeReply):
    model: str
    lora: str
    replicas: list[LoraReplica]


class LoraDeleted(ChangeReply):
    model: str
    lora: str
    deleted: bool = True
