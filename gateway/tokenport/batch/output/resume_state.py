"""The file beside an output that says which job wrote it. docs/batch.md defines its format."""

import os
from pathlib import Path
from typing import Any, Self

import msgspec

from tokenport.batch.settings import BatchError, BatchSettings
from tokenport.errors import shorten

_FORMAT, _VERSION = "tokenport-batch", 1
_LARGEST_BYTES = 2**26


class _ResumeHeader(msgspec.Struct):
    """The fields that every version of the resume file has."""

    format: str
    version: int


class ResumeState(_ResumeHeader):
    """The input and settings of the job that wrote an output, which a resumed job must match."""

    input_sha256: str
    rows: int
    model: str
    model_config: dict[str, Any] | None
    task: str | None
    column: str | None
    continuation_column: str | None
    fields: dict[str, Any]
    as_typed: bool = False
    """`InputFiles.as_typed`. A job keeps its way of reading, or its rows would shift."""

    @classmethod
    def of(
        cls,
        settings: BatchSettings,
        model_config: dict[str, Any] | None,
        digest: str,
        rows: int,
        as_typed: bool,
    ) -> Self:
        # Priority changes when a row is answered, but not how.
        fields = {name: value for name, value in settings.fields.items() if name != "priority"}
        task = settings.task and settings.task.value
        columns = settings.column, settings.continuation_column
        return cls(
            _FORMAT,
            _VERSION,
            digest,
            rows,
            settings.model,
            model_config,
            task,
            *columns,
            fields,
            as_typed,
        )

    def difference(self, now: "ResumeState") -> str | None:
        """Describe how the job `now` differs from this one, or return None if it does not."""
        if (self.input_sha256, self.rows) != (now.input_sha256, now.rows):
            return "from another input, or the input has changed since"
        before, after = self._options(), now._options()
        for name in before | after:
            if before.get(name) != after.get(name):
                return (
                    f"with {name} {_show(before.get(name))}, and now it is {_show(after.get(name))}"
                )
        return None

    def _options(self) -> dict[str, Any]:
        return {
            "--model": self.model,
            "--task": self.task,
            "--column": self.column,
            "--continuation-column": self.continuation_column,
            **{f"--set {name}": value for name, value in self.fields.items()},
            **{f"the config's {name}": each for name, each in (self.model_config or {}).items()},
        }


def state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def read_state(path: Path) -> ResumeState | None:
    """Return the stored resume state, or None if the file does not exist."""
    if not path.exists():
        return None
    foreign = BatchError(f"{path} is in the way, and is not a batch job's resume state")
    if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
        raise foreign
    content = path.read_bytes()
    try:
        header = msgspec.json.decode(content, type=_ResumeHeader)
        if header.format != _FORMAT:
            raise foreign
        if header.version > _VERSION:
            raise BatchError(f"{path} has format version {header.version}. Upgrade Tokenport.")
        return msgspec.json.decode(content, type=ResumeState)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise foreign from None


def write_state(path: Path, state: ResumeState) -> None:
    """Write the resume state atomically, and sync it so that it is on disk before any row."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(state)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _show(value: Any) -> str:
    return "not given" if value is None else shorten(msgspec.json.encode(value).decode())
