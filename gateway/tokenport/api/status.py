"""GET /v1/models, /health and /ready"""

import time

from tokenport.api import replies
from tokenport.api.exchange import Exchange
from tokenport.errors import ApiError
from tokenport.generation.catalog import Target
from tokenport.routing.replica import Replica

_STARTED = int(time.time())


async def list_models(exchange: Exchange) -> None:
    """List the models and their replicas."""
    cards = [_card(Target(model)) for model in exchange.catalog.models.values()]
    await exchange.reply(replies.ModelList(data=cards))


async def show_model(exchange: Exchange) -> None:
    """Describe one model and its replicas."""
    await exchange.reply(_card(exchange.catalog.find(exchange.request.path_params["name"])))


async def health(exchange: Exchange) -> None:
    """Answer as long as the gateway runs, even while models load."""
    await exchange.reply(replies.Health())


async def ready(exchange: Exchange) -> None:
    """Answer 200 once the local engines are loaded, and 503 before."""
    if not exchange.catalog.ready:
        message = "The gateway is not ready. /v1/models has the state of each replica."
        raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
    await exchange.reply(replies.Health())


def _card(target: Target) -> replies.ModelCard:
    model = target.model
    return replies.ModelCard(
        id=target.name,
        created=_STARTED,
        context_length=model.context_length if model.described else None,
        defaults=model.defaults.model_dump(exclude_unset=True),
        replicas=[_replica_card(each, model.loaded) for each in model.pool.labelled(target.label)],
    )


def _replica_card(replica: Replica, model_loaded: bool) -> replies.ReplicaCard:
    status, info = replica.engine.status, replica.engine.info
    return replies.ReplicaCard(
        name=replica.name,
        engine=replica.config.engine,
        tags=replica.config.tags,
        # It takes no request until the model's other replicas are loaded and checked too.
        state=status.state if model_loaded else "loading",
        reason=status.reason,
        precision=info.precision if info else None,
        weight_version=info.weight_version if info else None,
        capabilities=sorted(replica.engine.capabilities),
    )
