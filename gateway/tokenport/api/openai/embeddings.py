"""POST /v1/embeddings"""

from base64 import b64encode

from fastapi import APIRouter

from tokenport.api.common.examples import PROMPT
from tokenport.api.common.prompt_inputs import each_prompt
from tokenport.api.common.replies import ScoringUsage
from tokenport.api.http.context import RequestContext
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.route import GatewayRoute, examples
from tokenport.api.openai import replies
from tokenport.api.openai.requests import EmbeddingRequest
from tokenport.errors import ApiError
from tokenport.generation.embed import (
    Embedding,
    check_dimensions,
    choose_prompt,
    embed,
    input_ids,
    pooling_after,
)
from tokenport.models.model import Model
from tokenport_adapters.protocol import Job

router = APIRouter(route_class=GatewayRoute, tags=["OpenAI"])


@router.post("/v1/embeddings", openapi_extra=examples(text={"input": PROMPT}))
async def embeddings(context: RequestContext, request: EmbeddingRequest) -> replies.EmbeddedInputs:
    """Embed a text, or each of a list of texts."""
    target = await context.resources.acquire_model(request.model, "embed")
    model, settings = target.model, target.model.text.embedding
    assert settings
    width = model.text.architecture.get("hidden_size")
    check_dimensions(
        request.dimensions, settings.dense[-1].out_features if settings.dense else width
    )
    jobs = await context.preprocess(target.model, lambda: _jobs(model, request))
    lease = await context.resources.admit(target, jobs, request.weight_version)
    results = await embed(jobs, lease, settings.dense)

    def render(index: int, result: Embedding) -> replies.EmbeddedInput:
        vector = result.vector(request.dimensions, settings.normalize)
        as_text = request.encoding_format == "base64"
        return replies.EmbeddedInput(
            index=index,
            embedding=b64encode(vector.tobytes()).decode() if as_text else vector.tolist(),
            replica=result.replica,
            weight_version=lease.weight_version,
        )

    data = lazy_list(render, range(len(results)), results)
    usage = ScoringUsage(lease.requirements.prompt_tokens, lease.requirements.prompt_tokens)
    return replies.EmbeddedInputs(model=target.name, data=data, usage=usage)


def _jobs(model: Model, request: EmbeddingRequest) -> list[Job]:
    settings, keep = model.text.embedding, request.truncate_prompt_tokens
    assert settings
    prompt = choose_prompt(settings, request.prompt, request.prompt_name)
    text_pooling, jobs = pooling_after(model, prompt), []
    for param, given in each_prompt(request.input, model.limits, "input").items():
        if isinstance(given, str):
            ids, pooling = input_ids(model, prompt + given, param, keep), text_pooling
        elif request.prompt or request.prompt_name:
            name = "prompt" if request.prompt else "prompt_name"
            raise ApiError(f"{name} cannot go with token ids, which are used as they are.", name)
        else:
            ids, pooling = input_ids(model, given, param, keep), settings.pooling
        if pooling.skip >= len(ids):
            raise ApiError(f"{param} has no token after the prompt, which is not pooled.", param)
        jobs.append(Job(ids, 0, pooling=pooling, priority=request.priority))
    return jobs
