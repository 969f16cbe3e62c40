"""A client for trainers. It imports neither torch nor any part of the server."""

from tokenport.client.alternatives import SequenceLogprobs
from tokenport.client.asynchronous import AsyncClient
from tokenport.client.conversation import AsyncConversation, Conversation
from tokenport.client.experience import (
    Experience,
    convert_api_output_to_experience,
    extract_logprobs,
)
from tokenport.client.gateway_calls import GatewayError
from tokenport.client.recorded_session import AsyncSession, Session
from tokenport.client.rolling_scores import Perplexity
from tokenport.client.synchronous import Client
from tokenport.client.tensor_arrays import tensor_to_array

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncSession",
    "Client",
    "Conversation",
    "Experience",
    "GatewayError",
    "Perplexity",
    "SequenceLogprobs",
    "Session",
    "convert_api_output_to_experience",
    "extract_logprobs",
    "tensor_to_array",
]
