"""The transformers engine's options. The gateway imports this, so it must not import torch."""

from typing import Any, Literal, Self

from msgspec.structs import replace
from pydantic import PositiveInt, model_validator

from tokenport_adapters._common.checkpoints import inspect_adapter, inspect_checkpoint
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.local.engine import EngineLibrary, LocalEngine
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.registry import Adapter, ReplicaSpec, require_extra
from tokenport_adapters.updates import Files


class TransformersOptions(LocalOptions):
    dtype: Literal["auto", "float32", "float16", "bfloat16"] | None = None
    device: str | None = None
    device_map: str | dict[str, int | str] | None = None
    max_memory: dict[int | str, int | str] | None = None
    quantization_config: dict[str, Any] | None = None
    attn_implementation: str | None = None
    compile: bool | dict[str, Any] = False
    revision: str | None = None
    trust_remote_code: bool = False
    batch_tokens: PositiveInt = 512
    threads: PositiveInt | None = None
    onednn: bool = True

    @model_validator(mode="after")
    def _placement_is_clear(self) -> Self:
        if self.device and self.device_map:
            raise ValueError("set device or device_map, not both")
        if self.max_memory and not self.device_map:
            raise ValueError("max_memory needs device_map, such as device_map: auto")
        return self


def _create(spec: ReplicaSpec) -> LocalEngine:
    require_extra("transformers", "torch", "transformers", "accelerate", "joblib")
    options = TransformersOptions.model_validate(spec.options)
    original = replace(spec, revision=options.revision or spec.revision)
    library = EngineLibrary(
        f"{__package__}.load",
        CAPABILITIES,
        lambda source, _: inspect_checkpoint(source, original),
        _inspect_lora,
    )
    return LocalEngine(library, spec, options)


def _inspect_lora(source: str) -> Files:
    require_extra("transformers", "peft")
    return inspect_adapter(source)


ADAPTER = Adapter(_create, TransformersOptions, variants={"transformers": CAPABILITIES})
