"""The validation that requests and the config share, with one readable sentence per mistake."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from tokenport.errors import shorten

Path = tuple[str | int, ...]


class BodyRules(NamedTuple):
    """The validation context of a request's body: what the config says about it."""

    ignores_unknown: bool
    max_sequences: int
    max_json_objects: int


class Fields(BaseModel):
    """The strict base model of request bodies and of the config.

    A null field counts as left out. An unknown name is refused, with the nearest known one.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    hints: ClassVar[Mapping[str, str]] = {}
    """Advice for particular unknown names, where suggesting the nearest known one would mislead."""
    may_be_empty: ClassVar[bool] = False
    """Whether a request with no body at all stands for an empty object."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unknown(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if not (info.context and info.context.ignores_unknown):
            known = _names(cls)
            for name in given:
                if name not in known:
                    raise unknown_name(name, sorted(known), cls.hints.get(name))
        return given


@cache
def _names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@dataclass(frozen=True, slots=True)
class Problem:
    """One validation error: the path to its field, its message, and pydantic's error type."""

    path: Path
    message: str
    kind: str

    @property
    def where(self) -> str:
        """The path as a client would write it, such as `messages[0].role`."""
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return shorten("".join(parts).removeprefix("."), 200)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known name, or an empty string."""
    nearest = get_close_matches(name[:64].lower(), list(known), n=1, cutoff=0.5)
    return f" The nearest is '{nearest[0]}'." if nearest else ""


def refusal(name: str, message: str, kind: str = "invalid_value") -> PydanticCustomError:
    """Return the error for a model's validator to raise about one of its fields."""
    return PydanticCustomError(kind, "{message}", {"name": name, "message": message})


def unknown_name(name: str, known: Iterable[str], hint: str | None) -> PydanticCustomError:
    advice = f" {hint}" if hint else suggestion(name, known)
    return refusal(name, f"not a known name here.{advice}", "unknown_parameter")


def first_problem(error: ValidationError, data: Any) -> Problem:
    """Return the one problem to report, out of all that pydantic found in `data`."""
    problems = [_problem(details, data) for details in error.errors(include_url=False)[:50]]
    # A union fails once for each of its members. The one that got furthest is what was meant.
    best = problems[0]
    for problem in problems[1:]:
        if _may_be_same_value(problem.path, best.path) and _depth(problem.path) > _depth(best.path):
            best = problem
    same_path = [each for each in problems if each.path == best.path]
    specific = [each.message for each in same_path if not each.kind.endswith("_type")]
    messages = dict.fromkeys(specific or [each.message for each in same_path])
    message = ", or ".join(messages).replace(", or should be", ", or")
    return Problem(best.path, message if message.endswith(".") else f"{message}.", best.kind)


def _may_be_same_value(path: Path, other: Path) -> bool:
    """Return whether two paths can be union members' errors about one value.

    They can if they diverge at a list index, or not at all.
    """
    for mine, theirs in zip(path, other, strict=False):
        if mine != theirs:
            return isinstance(mine, int)
    return True


def _depth(path: Path) -> tuple[int, list[int]]:
    return len(path), [part for part in path if isinstance(part, int)]


def _problem(details: ErrorDetails, data: Any) -> Problem:
    # Following the location through the data leaves out the names of union members.
    path: list[str | int] = []
    kind, location = details["type"], details["loc"]
    for part in location[:-1] if kind == "missing" else location:
        in_list = isinstance(data, list) and isinstance(part, int)
        if in_list or (isinstance(data, dict) and part in data):
            path.append(part)
            data = data[part]
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if kind == "missing":
        path, message = [*path, location[-1]], "is required"
    elif kind in ("model_type", "dict_type"):
        message = "should be an object with named fields"
    elif kind in ("too_long", "too_short"):
        message = re.sub(r"^\w+ | after validation", "", message)
    elif name := details.get("ctx", {}).get("name"):
        path.append(name)
    return Problem(tuple(path), message, kind)
