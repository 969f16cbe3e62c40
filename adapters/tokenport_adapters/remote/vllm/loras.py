"""LoRA adapters on a vLLM server, each of which it serves as a model named by its key."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from pathlib import Path

from tokenport_adapters._common.checkpoints import inspect_adapter
from tokenport_adapters._common.tensor_files import read_shapes
from tokenport_adapters.errors import EngineChanged, LoadError
from tokenport_adapters.protocol import Step
from tokenport_adapters.remote.http import HttpClient, StatusError
from tokenport_adapters.remote.vllm.wire import VllmModelCard, VllmModelList
from tokenport_adapters.updates import Files, Unsuitable

# So many calls at once, each on a connection of its own, all but surely meet two of several ranks.
_LISTINGS = 16


class VllmLoras:
    """Loads and unloads a vLLM server's LoRA adapters, and notices when it loses them."""

    def __init__(self, http: HttpClient, can_mix: bool, workers: int = 1) -> None:
        self._http, self._can_mix, self._workers = http, can_mix, workers
        self.are_enabled = False
        """Whether the server is known to have been started for adapters."""
        self._added: set[str] = set()
        self.loss_count = 0
        """How often adapters have gone missing, as after a restart that no health check saw."""

    async def list_models(self) -> list[VllmModelCard]:
        """Return the server's models and adapters, and note any adapter that has gone missing."""
        expected = set(self._added)
        cards = (await self._http.call("/v1/models", VllmModelList)).data
        if lost := (expected & self._added) - {card.id for card in cards}:
            self._added -= lost
            self.loss_count += 1
        self.are_enabled |= any(card.parent for card in cards)
        return cards

    async def inspect(self, source: str) -> Files:
        if self._workers > 1 and not self._can_mix:
            raise Unsuitable(
                "vLLM on a CPU would apply it to other workers' requests too; use one worker, or "
                "on a GPU, set the option mix_loras"
            )
        files = await asyncio.to_thread(inspect_adapter, source)
        names = read_shapes([Path(files.path, "adapter_model.safetensors")])
        if not self._can_mix and any("lm_head.lora_" in name for name in names):
            raise Unsuitable(
                "vLLM on a CPU would apply its lm_head weights to the base model too; on a GPU, "
                "set the option mix_loras"
            )
        # The server downloads from the hub by itself.
        return files if Path(source).is_dir() else Files(source)

    async def add(self, key: str, files: Files) -> None:
        try:
            if not await self._is_listed(key):
                body = {"lora_name": key, "lora_path": files.path}
                await self._http.post("/v1/load_lora_adapter", body)
        except LoadError as error:
            cause = error.__cause__
            if isinstance(cause, StatusError) and cause.status == 404 and key not in cause.detail:
                raise Unsuitable(
                    "it takes adapters only with --enable-lora and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 (for one that the gateway starts, "
                    "the option enable_lora: true)"
                ) from error
            # Another gateway may have given it the very same adapter, even just now.
            if not await self._is_listed(key):
                raise
        await self._check_on_every_rank(key)
        self._added.add(key)
        self.are_enabled = True

    async def _is_listed(self, key: str) -> bool:
        return key in [card.id for card in await self.list_models()]

    async def _check_on_every_rank(self, key: str) -> None:
        """Refuse an adapter that only some of the API servers behind the url have."""
        if all(await asyncio.gather(*(self._is_listed(key) for _ in range(_LISTINGS)))):
            return
        for _ in range(_LISTINGS):
            with suppress(LoadError):
                await self.remove(key)
                break
        raise Unsuitable(
            "the adapter reached only one of the API servers behind its url. With data "
            "parallelism, start vLLM with --api-server-count 1, or make each rank a replica"
        )

    async def check_steps(
        self, steps: AsyncGenerator[Step, None], on_change: Callable[[], None]
    ) -> AsyncGenerator[Step, None]:
        """Pass on the steps of an adapter's job, and notice if the server has lost the adapter.

        Another gateway unloads an adapter that it has replaced, unaware that this one uses it.
        """
        try:
            async with aclosing(steps):
                async for step in steps:
                    yield step
        except StatusError as error:
            if error.status != 404:
                raise
            on_change()
            raise EngineChanged("it has lost the adapter") from error

    async def remove(self, key: str) -> None:
        self._added.discard(key)
        await self._http.post("/v1/unload_lora_adapter", {"lora_name": key})
