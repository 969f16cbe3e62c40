"""Functions that find a model's files in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from tokenport_adapters.errors import LoadError

GGUF_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


class HubError(LoadError):
    """The hub did not give some files, and they are not in its cache."""


def is_gguf_file(source: str) -> bool:
    return source.lower().endswith(".gguf") and not Path(source).is_dir()


def gguf_parts(file: Path) -> list[Path]:
    """Return the file, or if it is a part of a split GGUF model, all the parts that are there."""
    if not GGUF_PART.search(file.name):
        return [file]
    whole = GGUF_PART.sub("", file.name)
    parts = (each for each in file.parent.iterdir() if GGUF_PART.search(each.name))
    return sorted(each for each in parts if GGUF_PART.sub("", each.name) == whole)


def folder_with(
    source: str, patterns: list[str], revision: str | None, local_dir: str | None = None
) -> Path:
    """Return a folder with the source's files that match the patterns, downloaded if need be."""
    if Path(source).is_dir():
        return Path(source)
    _refuse_missing_path(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=patterns, local_dir=local_dir
            )
        )
    except Exception as error:
        raise _hub_error(source, error) from error


def file_names(source: str, revision: str | None, local_dir: str | None = None) -> list[str]:
    """Return the names of the source's files; if the hub is unreachable, those already cached."""
    if Path(source).is_dir():
        return _files_under(Path(source))
    _refuse_missing_path(source)
    from huggingface_hub import list_repo_files

    try:
        return list(list_repo_files(source, revision=revision))
    except Exception as error:
        if cached := cached_names(source, revision, local_dir):
            return cached
        raise _hub_error(source, error) from error


def cached_names(source: str, revision: str | None, local_dir: str | None = None) -> list[str]:
    """Return the names of a hub repository's files that are already downloaded."""
    if local_dir:
        return _files_under(Path(local_dir).expanduser())
    from huggingface_hub import snapshot_download

    try:
        # Without a pattern, a snapshot that lacks any of the repository's files is refused.
        folder = snapshot_download(
            source, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        return []
    return _files_under(Path(folder))


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _refuse_missing_path(source: str) -> None:
    if Path(source).is_file():
        raise LoadError(f"'{source}' is a file, but a folder or a hub id is needed here")
    if source.startswith((".", "/", "~")) or is_gguf_file(source):
        raise LoadError(f"'{source}' does not exist")


def _hub_error(source: str, error: Exception) -> HubError:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    statuses = [f"status {each.status_code}" for each in responses if each is not None]
    cause = statuses[0] if statuses else str(error).strip().partition("\n")[0].rstrip(".")
    return HubError(
        f"'{source}' is not a folder, and the Hugging Face hub did not give it ({cause}). "
        "Check the name and revision, and set HF_TOKEN if the model is gated or private."
    )
