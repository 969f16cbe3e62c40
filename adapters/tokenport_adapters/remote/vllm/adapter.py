"""The vLLM engine's options, with a `url` and without."""

from pydantic import BaseModel, ConfigDict, PositiveInt

from tokenport_adapters.registry import Adapter, ReplicaSpec
from tokenport_adapters.remote.vllm.engine import VllmEngine, capabilities
from tokenport_adapters.remote.vllm.owned import OwnedVllmEngine, OwnedVllmOptions


class VllmOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_logprobs: PositiveInt = 20


def _attach(spec: ReplicaSpec) -> VllmEngine:
    return VllmEngine(spec, VllmOptions.model_validate(spec.options).max_logprobs)


ADAPTER = Adapter(
    OwnedVllmEngine,
    OwnedVllmOptions,
    with_url=Adapter(_attach, VllmOptions, url_schemes=("http", "https")),
    variants={"vLLM": capabilities("raw")},
)
