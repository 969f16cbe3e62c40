"""Reading of the config from a YAML file."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from tokenport.config.checks import ConfigError, parse_config
from tokenport.config.schema import Config, is_inline_template
from tokenport.params import validation

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
_TEXT_TAG = "tag:yaml.org,2002:str"
_TEXT_KEYS = (
    *("name", "source", "tokenizer", "revision", "filename", "model"),
    *("api_key", "key", "admin_key", "prefix", "tokenizer_revision", "local_dir"),
)


class ConfigFileError(Exception):
    """A config file is unreadable or invalid. The message names the file and any line."""


def load_config(
    file: Path, further_mistakes: Callable[[Config], Iterable[ConfigError]] = lambda _: ()
) -> Config:
    """Read and validate a config file, and resolve its relative paths."""
    try:
        root, data = _parse(content := file.read_bytes())
    except OSError as error:
        raise ConfigFileError(f"{file}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigFileError(
            f"{_describe_encoding_error(file, content, error)}. Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_syntax = type(error) is not yaml.MarkedYAMLError
        lead = "this line, or the one before, is not valid YAML: " if is_syntax else ""
        hint = '. Inside {...}, quote "${NAME}".' if "but got '{'" in str(error.problem) else ""
        raise ConfigFileError(f"{file}:{line}: {lead}{error.problem}{hint}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigFileError(f"{file}: not readable as YAML: {error}") from None
    try:
        config = parse_config(data)
        for mistake in further_mistakes(config):
            raise mistake
    except ConfigError as error:
        raise ConfigFileError(f"{file}:{_line_of(root, error.path)}: {error}") from None
    _resolve_paths(config, file.parent)
    return config


def parse_option(key: str, text: str) -> Any:
    """Parse a command-line value as YAML, such as `{0: 8GiB}`, or else keep it as text."""
    try:
        return text if key in _TEXT_KEYS else _parse(text.encode())[1]
    except (yaml.YAMLError, ValueError):
        return text


def _describe_encoding_error(file: Path, content: bytes, error: yaml.reader.ReaderError) -> str:
    if b"\0" in content[:2]:
        return f"{file}: it is binary, or UTF-16 without a byte-order mark"
    if error.encoding == "utf-8":
        line = content.count(b"\n", 0, error.position) + 1
        cause = "The file may be in an older encoding such as Windows-1252"
        return f"{file}:{line}: byte 0x{content[error.position]:02X} is not valid UTF-8. {cause}"
    return f"{file}: position {error.position} is not valid text ({error.reason})"


def _parse(content: bytes) -> tuple[yaml.Node | None, Any]:
    loader = yaml.SafeLoader(content)
    if (root := loader.get_single_node()) is None:
        return None, {}
    _prepare(root, set())
    return root, loader.construct_document(root)


def _prepare(node: yaml.Node, seen: set[yaml.Node]) -> None:
    """Fill in `${VARIABLES}`, refuse repeated keys, and keep names such as `007` as text."""
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, yaml.ScalarNode):
        node.value = _VARIABLE.sub(lambda match: _variable(match, node), node.value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, seen)
    else:
        names = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in names:
                    raise _yaml_error(key, f"'{key.value}' is set twice")
                names.add(key.value)
                key.tag = _TEXT_TAG
                if key.value in _TEXT_KEYS and value.tag.endswith(("int", "float", "timestamp")):
                    value.tag = _TEXT_TAG
            _prepare(value, seen)


def _variable(match: re.Match[str], node: yaml.Node) -> str:
    escaped, name = match.groups()
    if escaped:
        return match[0][1:]
    if name not in os.environ:
        raise _yaml_error(node, f"the environment variable {name} is not set")
    return os.environ[name]


def _yaml_error(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)


def _line_of(node: yaml.Node | None, path: validation.Path) -> int:
    """Return the line number of the deepest part of `path` that the file has."""
    line = 0
    for part in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            key = node = node.value[part]
        elif isinstance(node, yaml.MappingNode):
            key, node = next((pair for pair in node.value if pair[0].value == part), (None, None))
        else:
            break
        line = key.start_mark.line if key else line
    return line + 1


def _resolve_paths(config: Config, folder: Path) -> None:
    """Resolve relative paths against the config file's folder, not the working directory."""

    def resolve(value: str) -> str:
        path = folder.absolute() / Path(value).expanduser()
        is_path = value.startswith(("./", "../", "~")) or value.endswith((".gguf", ".jinja"))
        return str(path) if is_path or path.exists() else value

    if config.state_dir:
        config.state_dir = str(folder.absolute() / Path(config.state_dir).expanduser())
    for model in config.models.values():
        model.source = resolve(model.source)
        model.tokenizer = model.tokenizer and resolve(model.tokenizer)
        if model.chat_template and not is_inline_template(model.chat_template):
            model.chat_template = resolve(model.chat_template)
        model.loras = {name: resolve(source) for name, source in model.loras.items()}
        for replica in model.replicas:
            replica.loras = {name: resolve(source) for name, source in replica.loras.items()}
            replica.source = replica.source and resolve(replica.source)
            if draft := replica.options.get("draft_model"):
                replica.options["draft_model"] = resolve(draft)
            for key, file in replica.tls or ():
                setattr(replica.tls, key, file and resolve(file))
