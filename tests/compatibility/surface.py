"""Lists the public names. Run as a module, it adds new ones to surface.txt, and removes none."""

import inspect
import json
import re
import tomllib
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import get_args

import typer

from tests.support.routes import ROUTES, method_of
from tokenport.api.http.cors import READABLE_HEADERS
from tokenport.api.openapi import document
from tokenport.app import CONFIG_VARIABLE
from tokenport.cli.commands import app
from tokenport.config.schema import Config
from tokenport.errors import ErrorCode
from tokenport.metrics import Metrics
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.registry import BUILT_IN, ENTRY_POINT_GROUP, find_adapter

FILE = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
MODULES = ["tokenport", "tokenport.client"]
MODULES += [
    f"tokenport_adapters.{name}"
    for name in ("protocol", "capabilities", "errors", "registry", "updates")
]
# Only the gateway makes these, so the order of their fields is not promised.
READ_ONLY = {"Job", "Sampling", "Scoring", "Grammar", "Media", "Pooling", "ReplicaSpec", "Tls"}
READ_ONLY |= {"Speech", "TimestampRules"}


def current():
    """Pairs of a group and a name in it."""
    groups = {
        "routes": _routes(),
        **_bodies(),
        "headers": READABLE_HEADERS,
        "error codes": get_args(ErrorCode),
        "capabilities": CAPABILITIES,
        "config": _keys(Config.model_json_schema()),
        **_engine_options(),
        "flags": _flags(),
        "metrics": _metrics(),
        "extras": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
            "optional-dependencies"
        ],
        "environment variables": [CONFIG_VARIABLE],
        "entry points": [ENTRY_POINT_GROUP],
        "helm values": _keys(
            json.loads((ROOT / "deploy/helm/tokenport/values.schema.json").read_text())
        ),
        **{module: _exports(import_module(module)) for module in MODULES},
    }
    return {(group, name) for group, names in groups.items() for name in names}


def recorded():
    sections = (section.splitlines() for section in FILE.read_text().split("\n\n") if section)
    return {(title.strip("[]"), name) for title, *names in sections for name in names}


def _routes():
    for route in ROUTES:
        if not route.path.endswith("/{file}"):
            yield f"{method_of(route)} {route.path_format}"


def _bodies():
    whole, groups = document(), {}
    for path, methods in whole["paths"].items():
        for method, described in methods.items():
            parts = {
                "request": described.get("requestBody"),
                "reply": described["responses"]["200"],
            }
            for side, part in parts.items():
                content = part["content"] if part else {}
                if schema := content.get("application/json") or content.get("multipart/form-data"):
                    groups[f"{side} of {method.upper()} {path}"] = _keys(schema["schema"], whole)
    return groups | {"error reply": _keys(whole["components"]["schemas"]["ErrorReply"], whole)}


def _keys(schema, root=None, path=""):
    """Every key that a JSON schema has at any depth, and every fixed value of one."""
    if not isinstance(schema, dict):
        return
    root = root or schema
    if "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        yield from _keys(target, root, path)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={value}"
    for name, inner in schema.get("properties", {}).items():
        yield (longer := f"{path}.{name}".lstrip("."))
        yield from _keys(inner, root, longer)
    forms = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    for inner in [*forms, schema.get("items"), schema.get("additionalProperties")]:
        yield from _keys(inner, root, path)


def _engine_options():
    return {
        f"options of {name}{' with a url' * has_url}": _keys(
            find_adapter(name, has_url).options.model_json_schema()
        )
        for name in BUILT_IN
        for has_url in (False, True)
        if has_url == bool(find_adapter(name, has_url).url_schemes)
    }


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{name} argument {number}" for number in range(1, len(arguments) + 1))
        for option in (each for each in command.params if each not in arguments):
            yield from (f"{name} {flag}" for flag in option.opts)
            if option.envvar:
                yield f"{name} ${option.envvar}"


def _metrics():
    for metric in vars(Metrics()).values():
        if hasattr(metric, "describe"):
            (family,) = metric.describe()
            yield f"{family.name} is a {family.type}"
            yield from (f"{family.name} by {label}" for label in metric._labelnames)


def _exports(module):
    for name in module.__all__:
        yield name
        value = getattr(module, name)
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif inspect.isclass(value):
            yield from _members(name, value)
        else:
            yield from (f"{name}={each}" for each in get_args(value) if isinstance(each, str))


def _members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("tokenport")]
    names = {each for base in own for each in [*vars(base), *inspect.get_annotations(base)]}
    if inspect.isfunction(kind.__init__) and not is_dataclass(kind):
        names |= set(re.findall(r"\bself\.(\w+)", inspect.getsource(kind.__init__)))
    for member in names:
        if not member.startswith("_") or member.endswith(("enter__", "exit__")):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from _parameters(f"{name}.{member}", method)
    is_made = hasattr(kind, "__struct_fields__")
    is_made |= "__init__" in names and not getattr(kind, "_is_protocol", False)
    if is_made and name not in READ_ONLY:
        yield from _parameters(name, kind)


def _parameters(name, function):
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for number, each in enumerate(given, start=1):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name}(**)"
        elif each.kind is not each.VAR_POSITIONAL:
            place = "" if each.kind is each.KEYWORD_ONLY else f"{number}: "
            yield f"{name}({place}{each.name})"
            if each.default is not each.empty:
                yield f"{name}({place}{each.name}) is optional"


if __name__ == "__main__":
    sections = {}
    for group, name in sorted(current() | recorded()):
        sections.setdefault(group, [f"[{group}]"]).append(name)
    FILE.write_text("\n\n".join("\n".join(lines) for lines in sections.values()) + "\n")
