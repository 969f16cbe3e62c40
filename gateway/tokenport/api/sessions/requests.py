"""The body and the query that the routes of sessions accept."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from tokenport.params.field_types import Count, empty
from tokenport.params.sampling_fields import SamplingFields
from tokenport.params.validation import Fields

MOST_SETTINGS_BYTES = 2**16


def _small(value: Any) -> Any:
    data = value.model_dump(exclude_unset=True) if isinstance(value, Fields) else value
    if len(msgspec.json.encode(data)) > MOST_SETTINGS_BYTES:
        raise ValueError(f"should have at most {MOST_SETTINGS_BYTES} bytes")
    return value


def _usable_in_a_url(name: str) -> str:
    if not (name.isascii() and name[:1].isalnum() and name.translate(_SIGNS).isalnum()):
        raise ValueError("should be a letter or digit, then letters, digits, '_', '-', '.' or ':'")
    return name


_SIGNS = str.maketrans("", "", "_-.:")


class NewSession(Fields):
    may_be_empty: ClassVar[bool] = True
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        SamplingFields.model_fields, "It goes in sampling."
    )

    id: Annotated[str, Field(max_length=128), AfterValidator(_usable_in_a_url)] | None = None
    """Default: a random one."""
    sampling: Annotated[SamplingFields, AfterValidator(_small)] = Field(
        default_factory=SamplingFields
    )
    """Fields that override those of each call."""
    metadata: Annotated[dict[str, Any], AfterValidator(_small)] = empty(dict)
    ttl: PositiveFloat | None = None
    """The seconds for which it is kept after its last use. Default: 3600."""


class Page(Fields):
    offset: Count = 0
    """How many to skip."""
    limit: PositiveInt | None = None
    """The most to return. Default: all."""

    @property
    def span(self) -> slice:
        return slice(self.offset, self.limit and self.offset + self.limit)
