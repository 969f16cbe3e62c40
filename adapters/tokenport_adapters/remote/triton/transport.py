"""What the Triton engine asks of a connection, over gRPC or HTTP."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
Parameters = dict[str, str | int | bool]


@dataclass(frozen=True, slots=True)
class Call:
    inputs: list[tuple[str, str, NDArray[Any]]]
    """Each with its name and Triton's name for its type."""
    outputs: list[str]
    parameters: Parameters
    decoupled: bool


class Transport(Protocol):
    """Bound to one model. A failure is an `EngineError`."""

    async def is_ready(self) -> bool: ...

    async def config(self) -> dict[str, Any]: ...

    async def repository(self) -> list[str]:
        """The names of all the models that the server has or could load."""

    async def control(self, action: str) -> None:
        """`load` or `unload`."""

    def infer(self, call: Call) -> AsyncGenerator[Tensors, None]:
        """Each response's tensors, flattened, with text as bytes. Closing it cancels the call."""

    async def close(self) -> None: ...
