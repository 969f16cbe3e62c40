"""GET /v1/models"""

from fastapi import APIRouter

from tokenport.api.common.model_cards import ModelCard, ModelList, model_card, model_list
from tokenport.api.http.context import RequestContext
from tokenport.api.http.route import KeyOrAdminRoute

router = APIRouter(route_class=KeyOrAdminRoute, tags=["OpenAI"])


@router.get("/v1/models")
async def list_models(context: RequestContext) -> ModelList:
    """List the models and their replicas."""
    resources = context.resources
    return model_list(context.state.models, resources.allowed_models, resources.is_admin)


@router.get("/v1/models/{name:path}")
async def show_model(context: RequestContext, name: str) -> ModelCard:
    """Describe one model and its replicas."""
    return model_card(context.resources.find_model(name), context.resources.is_admin)
