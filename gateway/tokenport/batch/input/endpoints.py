"""The routes that a batch job can call, and the ways in which a batch line names them."""

import re
from dataclasses import dataclass

from tokenport.batch.settings import BatchTask

_BEFORE_THE_ROUTE = re.compile(r"^(https?://[^/]*)?/*(.*\bv1/+)?")


@dataclass(frozen=True, slots=True)
class BatchEndpoint:
    path: str
    task: BatchTask
    content_field: str
    """The request field that holds the prompt or the messages."""
    length_field: str | None = None
    """The route's own name for the most tokens to sample, if it prefers one."""


COMPLETIONS = BatchEndpoint("/v1/completions", BatchTask.GENERATE, "prompt")
CHAT = BatchEndpoint("/v1/chat/completions", BatchTask.CHAT, "messages")
LOGPROBS = BatchEndpoint("/v1/logprobs", BatchTask.SCORE, "prompt")
EMBEDDINGS = BatchEndpoint("/v1/embeddings", BatchTask.EMBED, "input")
RESPONSES = BatchEndpoint("/v1/responses", BatchTask.CHAT, "input", "max_output_tokens")
MESSAGES = BatchEndpoint("/v1/messages", BatchTask.CHAT, "messages", "max_tokens")

BY_TASK = {each.task: each for each in (COMPLETIONS, CHAT, LOGPROBS, EMBEDDINGS)}
BY_PATH = {each.path: each for each in (*BY_TASK.values(), RESPONSES, MESSAGES)}


def endpoint_of(url: str) -> BatchEndpoint | None:
    """Return the endpoint that a batch line's `url` names. A host or a query in it is not used."""
    route = _BEFORE_THE_ROUTE.sub("", url.strip().lower().partition("?")[0]).rstrip("/")
    return BY_PATH.get(f"/v1/{route}")
