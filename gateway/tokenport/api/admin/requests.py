"""The bodies of the weight and adapter routes."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, model_validator

from tokenport.api.common.model_changes import Source, expanded
from tokenport.control.desired_state import Sources
from tokenport.errors import ApiError, shorten
from tokenport.models.deployment import Deployment
from tokenport.params.field_types import WeightVersion
from tokenport.params.validation import Fields, refusal


class SourcesRequest(Fields):
    hints: ClassVar[Mapping[str, str]] = {"path": "Send it as source."}

    source: Source | None = None
    """A folder, a GGUF file or a hub id, for every replica that `sources` does not name."""
    sources: dict[str, Source] = Field(default={}, fail_fast=True)
    """The source of each replica, by its name or tag."""

    @model_validator(mode="after")
    def _names_some(self) -> Self:
        if not (self.source or self.sources):
            raise refusal("source", "is required, unless there are sources", "missing_parameter")
        return self

    def resolved(self, deployment: Deployment) -> Sources:
        for label in self.sources:
            if label not in (labels := deployment.pool.labels()):
                problem = f"No replica of model '{deployment.name}' has the name or tag"
                message = f"{problem} '{shorten(label)}'. Use some of: {', '.join(labels)}."
                raise ApiError(message, "sources")
        by_label = {label: expanded(source) for label, source in self.sources.items()}
        return Sources(self.source and expanded(self.source), by_label)


class WeightsRequest(SourcesRequest):
    version: WeightVersion
    """The weight_version that replies from these weights will have."""
