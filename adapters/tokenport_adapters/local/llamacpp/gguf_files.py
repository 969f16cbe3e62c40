"""The search for the GGUF file that a replica's `source` and `filename` name."""

import glob
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from tokenport_adapters._common.hub import GGUF_PART, file_names, folder_with, gguf_parts
from tokenport_adapters.errors import LoadError
from tokenport_adapters.registry import ReplicaSpec


def locate(spec: ReplicaSpec) -> tuple[ReplicaSpec, list[Path]]:
    """Return a spec that names the very file, and no pattern or branch, and the file's parts."""
    options = dict(spec.options)
    pattern, revision = options.pop("filename", None), options.pop("revision", None)
    file = find_gguf(
        spec.source, pattern, revision or spec.revision, options.pop("local_dir", None)
    )
    return replace(spec, source=str(file), revision=None, options=options), gguf_parts(file)


def find_gguf(
    source: str, pattern: str | None, revision: str | None, local_dir: str | None = None
) -> Path:
    """Return the GGUF file, or the first part of a split one, downloaded if it is on the hub."""
    if Path(source).is_file():
        if pattern:
            raise LoadError(f"filename chooses from a folder or repository; '{source}' is a file")
        return Path(source)
    models: dict[str, list[str]] = {}
    for name in sorted(file_names(source, revision, local_dir)):
        if name.lower().endswith(".gguf"):
            models.setdefault(GGUF_PART.sub("", name), []).append(name)
    if not models:
        raise LoadError(f"'{source}' holds no .gguf file, which the llamacpp engine needs")
    chosen = [name for name, parts in models.items() if _matches([name, *parts], pattern or "*")]
    if len(chosen) != 1:
        raise LoadError(
            f"filename '{pattern or '*'}' matches {len(chosen)} models in '{source}'. "
            f"Set the filename option to one of: {', '.join(chosen or models)}"
        )
    parts = models[chosen[0]]
    target = local_dir and str(Path(local_dir).expanduser())
    return folder_with(source, [glob.escape(part) for part in parts], revision, target) / parts[0]


def _matches(names: list[str], pattern: str) -> bool:
    spellings = [*names, *(Path(name).name for name in names)]
    return any(fnmatchcase(spelling.lower(), pattern.lower()) for spelling in spellings)
