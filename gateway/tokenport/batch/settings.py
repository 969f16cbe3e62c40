"""A batch job's settings, and the error that stops a job."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

_NOT_FOR_SET = {
    "model": "use --model",
    "stream": "a batch writes whole results",
    **dict.fromkeys(("prompt", "messages", "input"), "each row gives it; see --column"),
}


class BatchError(Exception):
    """An error that stops the whole job. Its message is one line for the user."""


class BatchTask(StrEnum):
    GENERATE = "generate"
    CHAT = "chat"
    SCORE = "score"
    EMBED = "embed"


class BatchFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


@dataclass(frozen=True, slots=True)
class BatchSettings:
    """The command-line options that decide which request each row becomes."""

    model: str
    model_is_given: bool
    """Whether `--model` was given. If not, it is the config's first or the gateway's only one."""
    task: BatchTask | None
    column: str | None
    continuation_column: str | None
    fields: dict[str, Any]
    """The request fields from `--set`."""

    def __post_init__(self) -> None:
        if self.continuation_column is None:
            return
        if self.task is not BatchTask.SCORE:
            raise BatchError("--continuation-column needs --task score")
        if "continuations" in self.fields:
            raise BatchError("give either --continuation-column or --set continuations")


def parse_fields(pairs: list[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `--set` into request fields."""
    fields: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise BatchError(f"--set takes KEY=VALUE, not '{pair}'")
        if key in _NOT_FOR_SET:
            raise BatchError(f"--set cannot set {key}: {_NOT_FOR_SET[key]}")
        if key in fields:
            raise BatchError(f"--set gives {key} twice; for several values, give a JSON list")
        fields[key] = _parse_value(key, text)
    return fields


def _parse_value(key: str, text: str) -> Any:
    """Parse a value as JSON, or else keep it as text.

    YAML would turn the stop strings `no` and `###` into other things.
    """
    try:
        return msgspec.json.decode(text)
    except UnicodeError:
        raise BatchError(f"--set {key}: the value is not UTF-8 text") from None
    except msgspec.DecodeError:
        if text in ("True", "False", "None"):
            raise BatchError(f"--set {key}: write true, false or null, as in JSON") from None
        if text.lstrip().startswith(("[", "{")):
            raise BatchError(
                f"--set {key}: the value is not valid JSON. Strings in it need double quotes, "
                f"""as in --set 'stop=["[END]"]'."""
            ) from None
        return text
