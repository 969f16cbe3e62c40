"""The config's string types, each with its validator."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, StringConstraints

Text = Annotated[str, StringConstraints(min_length=1)]


def _check_label(label: str) -> str:
    if "@" in label:
        raise ValueError("cannot hold '@', which separates it from the model's name")
    return label


def check_lora_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise ValueError("should be up to 128 letters, digits, '_', '.' and '-'")
    return name


def _check_import_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*[:.]\w+(\.\w+)*", path):
        raise ValueError("should be an import path, such as my_package.module:MyProcessor")
    return path


def check_key(key: str) -> str:
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise ValueError(
            "goes in a header, and so must be printable ASCII, with no line break, "
            "and no space at either end"
        )
    return key


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\sA-Z*]+", origin):
        raise ValueError("should be '*', or such as https://example.com: lower case, with no path")
    return origin


def _check_host(host: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", host, re.ASCII):
        raise ValueError("should be HOST or HOST:PORT, with no scheme, path or wildcard")
    return host.lower()


def _check_store(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("should begin with redis://, rediss:// or unix://, for Valkey too")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme == "unix" or (parts.hostname and parts.port != 0)
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path + parts.fragment:
        raise ValueError("has no valid host and port. In a password, write / as %2F and # as %23")
    return url


Label = Annotated[Text, AfterValidator(_check_label)]
LoraName = Annotated[str, AfterValidator(check_lora_name)]
ImportPath = Annotated[str, AfterValidator(_check_import_path)]
Secret = Annotated[Text, AfterValidator(check_key)]
Origin = Annotated[str, AfterValidator(_check_origin)]
Host = Annotated[str, AfterValidator(_check_host)]
StoreUrl = Annotated[str, AfterValidator(_check_store)]
