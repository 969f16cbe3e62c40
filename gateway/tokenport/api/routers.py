"""Every router of the app. A new API dialect adds its own here."""

from tokenport.api.admin import operations, weights
from tokenport.api.anthropic import routes as anthropic
from tokenport.api.logprobs import routes as logprobs
from tokenport.api.openai import chat, completions, embeddings, models
from tokenport.api.openai.responses import routes as responses
from tokenport.api.openai.transcriptions import routes as transcriptions
from tokenport.api.sessions import routes as sessions
from tokenport.api.sglang import engine_control
from tokenport.api.sglang import routes as sglang
from tokenport.api.status import pages, probes
from tokenport.api.vllm import server_info, token_generation, tokenize, trainer_control

# Routes are matched in order, so the busiest come first.
ROUTERS = (
    chat.router,
    completions.router,
    responses.router,
    anthropic.router,
    logprobs.router,
    embeddings.router,
    transcriptions.router,
    sglang.router,
    token_generation.router,
    sessions.router,
    tokenize.router,
    models.router,
    probes.router,
    operations.router,
    weights.router,
    trainer_control.router,
    server_info.router,
    engine_control.router,
    pages.router,
)
