"""Whatever is sampled under a schema of pydantic's or zod's passes that library's validation."""

import datetime
import enum
import ipaddress
import json
import random
import subprocess
import uuid
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Field, StringConstraints
from typing_extensions import TypedDict

from tests.support.replies import Constraint, Parsed, named
from tests.support.schemas import holding
from tokenport.errors import ApiError
from tokenport.text.grammar.output_schemas import schema_mistake, violation
from tokenport.text.grammar.schema_rewriter import SchemaRewriter
from tokenport.text.parsers.reply_parser import ReplyFormat

Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green"})
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


class Cat(BaseModel):
    size: Literal["small", "large"]
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: Annotated["Cat | Dog", Field(discriminator="kind")] | None = None


class Tree(BaseModel):
    children: list["Tree"] = Field([], max_length=2)


class Closed(BaseModel, extra="forbid"):
    name: str = Field(alias="full-name")


class Movie(TypedDict, total=False):
    year: int


class Pair(NamedTuple):
    left: int
    right: str = "a"


@dataclass
class Point:
    x: float


def text(**limits):
    return Annotated[str, StringConstraints(**limits)]


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


Pet = limited(Cat | Dog, discriminator="kind")
OWN = "StrictInt PositiveInt NegativeFloat NonNegativeInt AwareDatetime UUID1 UUID3 UUID4 UUID5"
OWN += " AnyUrl HttpUrl EmailStr SecretStr SecretBytes Base64Bytes Base64UrlBytes JsonValue"
OWN += " IPvAnyAddress IPvAnyInterface StrictBool UUID7"
PYDANTIC_TYPES = [
    *(str, int, float, bool, None, Any, bytes, Path, uuid.UUID, Colour, Level),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
    *(getattr(pydantic, name) for name in OWN.split()),
    *(Literal["a", 1, None], str | None, int | str, list[int] | dict[str, int], Cat | Dog),
    *(text(min_length=2, max_length=5), text(pattern=r"^\d{3}-[a-z]+$"), text(pattern="ab")),
    *(limited(int, ge=1, le=9), limited(int, multiple_of=7), limited(float, gt=0, lt=1)),
    *(list, list[str], list[list[float]], limited(list[Colour], min_length=1, max_length=3)),
    *(set[int], frozenset[Colour], deque[int], tuple[int, str], tuple[int, ...], tuple[()], Pair),
    *(dict, dict[str, float], dict[Colour, int], dict[Literal["a", "b"], Point], Counter[str]),
    *(dict[text(pattern="^k[0-9]$"), int], dict[text(min_length=2), int], dict[uuid.UUID, bool]),
    *(dict[datetime.date, int], OrderedDict[str, Colour], limited(dict[str, int], min_length=1)),
    *(Pet, list[Pet], dict[str, Pet], Pet | None, Tree, Closed, Movie, Point),
]
WORDS = [*'"""}}}]]],,:1-.', "@", "ab", "null", "-02-29", "🦀", "value", ".py", "z", "px", "Z"]
FORMATS = [None, "qwen3_coder"]


def outputs_under(schema, form, must_end=True):
    """Return some outputs that would end as valid, or None if the schema is refused."""
    reply = (
        ReplyFormat(tools=named(form), functions={"f": schema}, is_constrained=True)
        if form
        else ReplyFormat()
    )
    try:
        grammar = Constraint(reply, answer=None if form else schema)
    except (AssertionError, ApiError):
        return None
    chance, words = random.Random(0), WORDS + ["\n</parameter>", "</function>"] * bool(form)
    tries = range(100 if must_end else 4)
    outputs = islice(filter(None, (grammar.sample(chance, words, 300) for _ in tries)), 12)
    texts = [Parsed(reply, [each]).written[0][1] if form else each for each in outputs]
    assert texts or not must_end, schema
    if not (checked := SchemaRewriter(schema, is_json=not form).to_check()):
        assert [each for each in texts if violation(schema, each)] == [], schema
        return texts
    assert not schema_mistake(schema)
    return [each for each in texts if not violation(checked, each)]


@pytest.mark.parametrize("form", FORMATS)
def test_pydantics_types(form):
    refused, wrong = [], []
    for kind in PYDANTIC_TYPES:
        model = pydantic.create_model("Holder", __config__={"extra": "forbid"}, value=(kind, ...))
        if (outputs := outputs_under(model.model_json_schema(), form)) is None:
            refused.append(kind)
        for output in outputs or ():
            try:
                model.model_validate_json(output)
            except pydantic.ValidationError:
                wrong.append((kind, output))
    assert (refused, wrong, len(PYDANTIC_TYPES) >= 80) == ([], [], True)


@pytest.mark.parametrize(
    ("form", "io"), [(None, "output"), (None, "input"), (FORMATS[1], "output")]
)
def test_zods_types(node_folder, form, io):
    def zod(*arguments, given=None):
        command = ["node", "zod_types.js", *arguments]
        return json.loads(subprocess.check_output(command, cwd=node_folder, input=given, text=True))

    outputs = {name: outputs_under(schema, form) for name, schema in zod(io).items()}
    pairs = [(name, each) for name, own in outputs.items() for each in own or ()]
    refused = [name for name, own in outputs.items() if own is None]
    assert (refused, zod(given=json.dumps(pairs))) == ([], [])


PIECES = [
    *({"type": each} for each in ("string", "integer", "number", "null", "object", "array")),
    *({"enum": ["a", 1]}, {"const": "a"}, {"minLength": 2}, {"format": "date"}, {"maximum": 3}),
    *({"pattern": "^(?!a)[ab]$"}, {"uniqueItems": True}, {"required": ["a"]}, {"minProperties": 1}),
]
HOLDERS = {
    **dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], lambda new: new()),
    **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], lambda new: [new(), new()]),
    **dict.fromkeys(["properties", "patternProperties"], lambda new: {"a": new()}),
}


def random_schema(chance, depth=2):
    schema = chance.choice(PIECES[:6]) | chance.choice([{}, *PIECES[6:]])
    for name in chance.sample(sorted(HOLDERS), chance.randint(0, 2) if depth else 0):
        schema[name] = HOLDERS[name](lambda: random_schema(chance, depth - 1))
    return schema


@pytest.mark.parametrize("form", FORMATS)
def test_an_output_that_is_not_checked_afterwards_fits_any_schema(form):
    chance = random.Random(1)
    schemas = [holding(random_schema(chance)) for _ in range(300)]
    assert sum(bool(outputs_under(each, form, must_end=False)) for each in schemas) > 100
