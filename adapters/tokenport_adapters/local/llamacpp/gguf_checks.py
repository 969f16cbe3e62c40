"""Checks of a GGUF file, made before a running engine is asked to load it."""

from pathlib import Path

from tokenport_adapters._common.child_process import HelperProcess
from tokenport_adapters._common.hub import file_names
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp.gguf_files import find_gguf
from tokenport_adapters.local.llamacpp.kv_overrides import KvOverrides
from tokenport_adapters.protocol import EngineInfo
from tokenport_adapters.updates import Files, Unsuitable

_TRIAL_SECONDS = 3600
# Copying a folder gives its files new times, in any order.
_COPYING_SECONDS = 2


def inspect_model(source: str, current: EngineInfo, kv_overrides: KvOverrides) -> Files:
    """Check that the file loads, and has the current model's architecture and vocabulary."""
    files = _find(source, "it needs a GGUF file; name one for it in sources")
    # llama.cpp's own loader validates the file, in a child process since a bad file may crash it.
    trial = HelperProcess(f"{__package__}.trial_load", _TRIAL_SECONDS)
    try:
        found: EngineInfo | str = trial.ask((files.path, kv_overrides), EngineInfo | str)
    except OSError:
        raise LoadError(f"llama.cpp crashed as it read '{files.path}'") from None
    finally:
        trial.close()
    if isinstance(found, str):
        raise LoadError(found)
    if found.architecture != current.architecture:
        problem = f"it is a {found.architecture}, not a {current.architecture}"
        raise LoadError(f"'{files.path}' is another model: {problem}")
    if (found.vocab_size, found.sample_pieces) != (current.vocab_size, current.sample_pieces):
        raise LoadError(f"'{files.path}' has another vocabulary than the model")
    return files


def inspect_adapter(source: str) -> Files:
    return _find(source, "it needs the adapter as a GGUF file, from convert_lora_to_gguf.py")


def _find(source: str, remedy: str) -> Files:
    """Return the source's GGUF file. Raise `Unsuitable` if it has only safetensors."""
    if not Path(source).is_file():
        kinds = {Path(name).suffix.lower() for name in file_names(source, None)}
        if ".safetensors" in kinds and ".gguf" not in kinds:
            raise Unsuitable(remedy)
    try:
        file = find_gguf(source, None, None).absolute()
    except LoadError as error:
        raise LoadError(str(error).replace("Set the filename option to", "Name")) from error
    saved = [each.stat().st_mtime for each in Path(source).glob("*.safetensors")]
    if max(saved, default=0) > file.stat().st_mtime + _COPYING_SECONDS:
        raise LoadError(
            f"'{file}' is older than the safetensors beside it. Convert them again, or if it is "
            "current, name the file itself for this replica"
        )
    return Files.at(file)
