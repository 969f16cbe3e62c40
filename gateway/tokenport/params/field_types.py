"""The value types that several request fields share."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    Field,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

_IDS_AT_ONCE = 2**13
_MOST_WORD_CHARS = 2**16


def _in_slices(ids: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate a long list a slice at a time, since pydantic keeps the interpreter's lock."""
    if not isinstance(ids, list) or len(ids) <= _IDS_AT_ONCE:
        return validate(ids)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        try:
            validate(ids[start : start + _IDS_AT_ONCE])
        except ValidationError as error:
            if not start:
                raise
            first = error.errors()[0]
            details = {"name": start + int(first["loc"][0]), "message": first["msg"]}
            raise PydanticCustomError(first["type"], "{message}", details) from None
    return ids


def _check_off(value: Any) -> Any:
    if value:
        raise PydanticCustomError(
            "unsupported_parameter", "is not available on this server; remove it"
        )
    return value


def _check_total_length(words: list[Any]) -> list[Any]:
    flat = (each for entry in words for each in ([entry] if isinstance(entry, str) else entry))
    if sum(map(len, flat)) > _MOST_WORD_CHARS:
        raise ValueError(f"should have at most {_MOST_WORD_CHARS} characters in all")
    return words


Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Priority = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
TokenIds = Annotated[list[Count], Field(fail_fast=True), WrapValidator(_in_slices)]
SomeTokenIds = Annotated[
    list[Count], Field(min_length=1, fail_fast=True), WrapValidator(_in_slices)
]
FewTokenIds = Annotated[list[Count], Field(max_length=1024, fail_fast=True)]
ShortInAll = AfterValidator(_check_total_length)
"""A bound on a list of words, since each is tokenised twice."""
Phrase = Annotated[str, StringConstraints(min_length=1, max_length=4096)]
Ignored = Annotated[Any, Field(description="Accepted, and without effect on the answer.")]
Unavailable = Annotated[Any, Field(description="Refused, unless its value asks for nothing.")]
Unhonoured = Annotated[
    Any, Field(description="Accepted, not honoured, and named in x-tokenport-approximated.")
]
Off = Annotated[Unavailable, AfterValidator(_check_off)]
"""Another server's switch, which is accepted while it is false or empty."""


def empty(kind: type) -> Any:
    """Return a field whose default is an empty `kind`.

    pydantic would deep-copy a plain `[]` or `{}` default for every request.
    """
    return Field(default_factory=kind, json_schema_extra={"default": kind()})


def _check_version(version: str | int) -> str | int:
    if not re.fullmatch("[!-~]{1,128}", str(version)):
        raise ValueError("should be a number, or 1 to 128 printable ASCII characters with no space")
    return version


WeightVersion = Annotated[str | int, AfterValidator(_check_version)]
