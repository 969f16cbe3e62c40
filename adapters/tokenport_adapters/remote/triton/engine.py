"""The engine for one model on a Triton server."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.protocol import EngineInfo, Job, Status, Step
from tokenport_adapters.registry import ReplicaSpec, require_extra
from tokenport_adapters.remote.engine import RemoteEngine
from tokenport_adapters.remote.triton.contract import Contract
from tokenport_adapters.remote.triton.embedder import Embedder
from tokenport_adapters.remote.triton.export import PlainExport
from tokenport_adapters.remote.triton.model_client import TritonModel
from tokenport_adapters.remote.triton.over_http import HttpTransport
from tokenport_adapters.remote.triton.tensorrt.ensemble import TensorRtEnsemble
from tokenport_adapters.remote.triton.tensorrt.inflight_batcher import TensorRtEngine
from tokenport_adapters.remote.triton.tensorrt.llm_api import TensorRtLlmApi
from tokenport_adapters.remote.triton.transport import Transport
from tokenport_adapters.remote.triton.vllm_backend import VllmBackend
from tokenport_adapters.updates import Files, Unsuitable

CONTRACTS: tuple[type[Contract], ...] = (
    TensorRtEngine,
    TensorRtEnsemble,
    TensorRtLlmApi,
    VllmBackend,
    PlainExport,
    Embedder,
)
_IN_REPOSITORY = re.compile(r"(\w[\w.-]*)(/[1-9][0-9]*)?")
_UNLOAD_SECONDS = 10
_LOAD_SECONDS = 600
_MAX_CONCURRENCY = 64
_UNLOADED = "its model was unloaded by an admin call"


class TritonOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: PositiveInt | None = None
    tensors: dict[str, str] = {}
    parameters: dict[str, bool | int | float | str] = {}
    load: bool = False
    unload: bool = False


class TritonEngine(RemoteEngine):
    def __init__(self, spec: ReplicaSpec) -> None:
        super().__init__(
            spec, frozenset().union(*(contract.max_capabilities for contract in CONTRACTS))
        )
        self._options = TritonOptions.model_validate(spec.options)
        self._model = spec.model or spec.public_name
        self._transport = _connect(spec, self._model, str(self._options.version or ""))
        self._contract: Contract | None = None
        self._weight_version: str | None = "0"
        """The loaded weight version, or None if a failed update has left it unknown."""
        self.stays_unloaded = False

    async def close(self) -> None:
        await super().close()
        if self._options.unload:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self._transport.control("unload"), _UNLOAD_SECONDS)
        await self._transport.close()

    async def identify(self) -> dict[str, Any] | None:
        """Return the model's config, or None if `attach` has yet to load the model."""
        if await self._transport.is_ready():
            return await self._transport.config()
        if self.stays_unloaded:
            raise LoadError(_UNLOADED)
        if self._options.load:
            return None
        version = f" in version {self._options.version}" if self._options.version else ""
        raise EngineUnavailable(f"it has no model '{self._model}' that is ready{version}")

    async def attach(self) -> EngineInfo:
        if (version := self._weight_version) is None:
            raise LoadError("a weight update failed halfway; send it again")
        if not await self._transport.is_ready():
            await self._transport.control("load")
        parameters = {
            name: str(value) if isinstance(value, float) else value
            for name, value in self._options.parameters.items()
        }
        config = await self._transport.config()
        model = TritonModel(self._transport, config, self._options.tensors, parameters)
        suited = [each for each in CONTRACTS if (each is Embedder) == (self.spec.task == "embed")]
        kind = next((contract for contract in suited if contract.matches(model)), None)
        if kind is None:
            raise LoadError(
                f"its inputs ({', '.join(model.inputs)}) and outputs ({', '.join(model.outputs)}) "
                "fit no known contract; the tensors option can rename them"
            )
        contract = kind(model, self.codec)
        if unknown := model.inputs_beyond(contract.known_inputs(), only_required=True):
            raise LoadError(
                f"no known contract explains its required inputs {', '.join(unknown)}; make them "
                "optional, or rename them with the tensors option"
            )
        await contract.probe()
        self._contract, self.capabilities = contract, contract.capabilities
        length, size = self.assumed_context_length(), contract.vocab_size
        return EngineInfo(length, size, "unknown", version, max_concurrency=_MAX_CONCURRENCY)

    async def unload_model(self) -> None:
        await self._repository()
        async with self._checking:
            await _unload(self._transport)
            self.status = Status("down", _UNLOADED)

    async def load_model(self) -> None:
        await self._repository()
        async with self._checking, asyncio.timeout(_LOAD_SECONDS):
            if not await self._transport.is_ready():
                await self._transport.control("load")
            await self.check()

    async def inspect_weights(self, source: str) -> Files:
        if not (named := _IN_REPOSITORY.fullmatch(source)) or Path(source).exists():
            raise Unsuitable(
                "Triton loads only from its own repository; in sources, give it MODEL or "
                "MODEL/VERSION from there"
            )
        if named[1] not in await self._repository():
            raise LoadError(f"Triton's repository has no model '{named[1]}'")
        return Files(source)

    async def load_weights(self, files: Files, version: str) -> None:
        if self.stays_unloaded:
            raise JobNotStarted(_UNLOADED)
        await self._repository()
        model, _, number = files.path.partition("/")
        before = self._transport, self._model, self._options
        old, new = self._transport, _connect(self.spec, model, number)
        async with self.updating_weights():
            try:
                # The first step fails, and harms nothing, if the server's models are fixed.
                await _unload(old)
                self._transport, self._model, self._weight_version = new, model, version
                # With these options, the same weights are loaded again after Triton restarts.
                changes = {"load": True, "version": int(number) if number else None}
                self._options = self._options.model_copy(update=changes)
                await self.check()
            except BaseException:
                if self._transport is new:
                    self._transport, self._model, self._options = before
                    self._weight_version = None
                await new.close()
                raise
        await old.close()

    async def _repository(self) -> list[str]:
        try:
            return await self._transport.repository()
        except EngineUnavailable as error:
            raise JobNotStarted(str(error)) from error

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


async def _unload(transport: Transport) -> None:
    try:
        await transport.control("unload")
    except EngineError as error:
        message = "it would not unload the model; is --model-control-mode=explicit set?"
        raise LoadError(message) from error
    async with asyncio.timeout(_UNLOAD_SECONDS):
        while await transport.is_ready():
            await asyncio.sleep(0.1)


def _connect(spec: ReplicaSpec, model: str, version: str) -> Transport:
    if not (spec.url or "").startswith("grpc"):
        return HttpTransport(spec, model, version)
    require_extra("triton", "tritonclient", "grpc")
    from tokenport_adapters.remote.triton.over_grpc import GrpcTransport

    return GrpcTransport(spec, model, version)
