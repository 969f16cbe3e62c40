"""The kinds of value that several request fields share."""

from typing import Annotated, Any

from pydantic import Field, StringConstraints

Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Priority = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
TokenIds = Annotated[list[Count], Field(fail_fast=True)]
WeightVersion = (
    Annotated[str, StringConstraints(pattern=r"^[!-~]{1,128}$")]
    | Annotated[int, Field(ge=0, lt=2**63)]
)
Phrase = Annotated[str, StringConstraints(min_length=1, max_length=4096)]
Ignored = Annotated[Any, Field(description="Accepted, and without effect on the answer.")]
Unavailable = Annotated[Any, Field(description="Refused, unless its value asks for nothing.")]
