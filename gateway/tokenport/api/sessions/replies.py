"""The replies of the routes of sessions."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.version_spans import VersionSpan
from tokenport.sessions.trajectories import Trajectory


class SessionName(Struct):
    id: str


class SessionCard(SessionName):
    base_url: str
    """What an OpenAI or Anthropic client takes as its base URL."""
    sampling: dict[str, Any]
    metadata: dict[str, Any]
    ttl: float
    created: int
    traces: int
    tokens: int
    """What counts against limits.max_session_tokens."""


class SessionList(Struct):
    data: list[SessionName]


class SessionDeleted(SessionName):
    deleted: bool = True


class TraceCard(Struct):
    prompt_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    weight_version: str
    model: str
    replica: str
    created: float
    weight_versions: list[VersionSpan] | UnsetType = UNSET


class TraceList(Struct):
    data: list[TraceCard]


class TrajectoryList(Struct):
    data: list[Trajectory]
