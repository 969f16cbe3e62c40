"""The choice of a model when `--model` is left out."""

from tokenport.batch.input.rows import listed
from tokenport.batch.sending.http_client import GatewayAddress, connect
from tokenport.batch.settings import BatchError


async def served_models(address: GatewayAddress) -> list[str]:
    """Return the names of the models that the key may use, without their adapters."""
    async with connect(address) as client:
        return client.models


def only_model(names: list[str]) -> str:
    if not names:
        raise BatchError("the gateway lists no model now. Name one with --model.")
    if len(names) > 1:
        raise BatchError(f"the gateway serves {listed(names)}. Choose one with --model.")
    return names[0]
