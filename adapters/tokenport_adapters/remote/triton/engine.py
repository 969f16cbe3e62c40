"""One model on a Triton server."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from tokenport_adapters.errors import EngineError, EngineUnavailable, LoadError
from tokenport_adapters.protocol import EngineInfo, Job, Step
from tokenport_adapters.registry import ReplicaSpec, require_extra
from tokenport_adapters.remote.engine import RemoteEngine
from tokenport_adapters.remote.triton.contract import Contract
from tokenport_adapters.remote.triton.embedder import Embedder
from tokenport_adapters.remote.triton.export import PlainExport
from tokenport_adapters.remote.triton.model import TritonModel
from tokenport_adapters.remote.triton.over_http import HttpTransport
from tokenport_adapters.remote.triton.tensorrt import TensorRtEngine, TensorRtEnsemble
from tokenport_adapters.remote.triton.transport import Transport
from tokenport_adapters.remote.triton.vllm_backend import VllmBackend

CONTRACTS: tuple[type[Contract], ...] = (
    TensorRtEngine,
    TensorRtEnsemble,
    VllmBackend,
    PlainExport,
    Embedder,
)
_UNLOAD_SECONDS = 10
_MAX_CONCURRENCY = 64


class TritonOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: PositiveInt | None = None
    tensors: dict[str, str] = {}
    parameters: dict[str, bool | int | float | str] = {}
    load: bool = False
    unload: bool = False


class TritonEngine(RemoteEngine):
    def __init__(self, spec: ReplicaSpec) -> None:
        super().__init__(spec, frozenset().union(*(contract.most for contract in CONTRACTS)))
        self._options = TritonOptions.model_validate(spec.options)
        self._model = spec.model or spec.public_name
        self._transport = _connect(spec, self._model, str(self._options.version or ""))
        self._contract: Contract | None = None

    async def close(self) -> None:
        await super().close()
        if self._options.unload:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self._transport.control("unload"), _UNLOAD_SECONDS)
        await self._transport.close()

    async def identify(self) -> dict[str, Any] | None:
        """None for a model that `attach` has yet to load."""
        if await self._transport.is_ready():
            return await self._transport.config()
        if self._options.load:
            return None
        version = f" in version {self._options.version}" if self._options.version else ""
        raise EngineUnavailable(f"it has no model '{self._model}' that is ready{version}")

    async def attach(self) -> EngineInfo:
        if not await self._transport.is_ready():
            await self._transport.control("load")
        parameters = {
            name: str(value) if isinstance(value, float) else value
            for name, value in self._options.parameters.items()
        }
        config = await self._transport.config()
        model = TritonModel(self._transport, config, self._options.tensors, parameters)
        suited = [each for each in CONTRACTS if (each is Embedder) == (self.spec.task == "embed")]
        kind = next((contract for contract in suited if contract.fits(model)), None)
        if kind is None:
            raise LoadError(
                f"its inputs ({', '.join(model.inputs)}) and outputs ({', '.join(model.outputs)}) "
                "fit no known contract; the tensors option can rename them"
            )
        contract = kind(model, self.codec)
        await contract.probe()
        self._contract, self.capabilities = contract, contract.capabilities
        length, size = self.assumed_context_length(), contract.vocab_size
        return EngineInfo(length, size, "unknown", max_concurrency=_MAX_CONCURRENCY)

    def out_of_range(self, job: Job) -> dict[str, str]:
        return self._contract.out_of_range(job) if self._contract else {}

    def sample(self, job: Job) -> AsyncGenerator[Step, None]:
        assert self._contract
        return self._contract.sample(job)

    async def embed(self, job: Job) -> Step:
        assert self._contract
        return await self._contract.embed(job)

    def score(self, job: Job) -> AsyncGenerator[Step, None]:
        assert self._contract
        return self._contract.score(job)


def _connect(spec: ReplicaSpec, model: str, version: str) -> Transport:
    if not (spec.url or "").startswith("grpc"):
        return HttpTransport(spec, model, version)
    require_extra("triton", "tritonclient", "grpc")
    from tokenport_adapters.remote.triton.over_grpc import GrpcTransport

    return GrpcTransport(spec, model, version)
