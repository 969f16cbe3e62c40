"""Validation of a config: its schema, and that its parts fit each other and the engines."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import (
    ValidationError,
)

from tokenport.config.schema import Config, ReplicaConfig
from tokenport.config.value_types import check_key
from tokenport.params.validation import Path, Problem, first_problem, suggestion
from tokenport_adapters.capabilities import CAPABILITIES, NEVER_APPROXIMATE
from tokenport_adapters.registry import engine_names, find_adapter


class ConfigError(Exception):
    """A mistake in the config, with the path of keys that leads to it."""

    def __init__(self, path: Path, message: str) -> None:
        where = Problem(path, message, "").where
        super().__init__(f"{where}: {message}" if where else message)
        self.path, self.message = path, message


def parse_config(data: Any) -> Config:
    """Validate plain data as a `Config`. Raise `ConfigError` for the first mistake."""
    try:
        # Validation is not strict, because a value from an environment variable is always text.
        config = Config.model_validate(data, strict=False)
    except ValidationError as error:
        problem = first_problem(error, data)
        raise ConfigError(problem.path, problem.message) from None
    _refuse_bool_as_number(data, config.model_dump(), ())
    for name, model in config.models.items():
        for index, replica in enumerate(model.replicas):
            path = ("models", name, "replicas", index)
            if replica.name in [other.name for other in model.replicas[:index]]:
                message = f"two replicas are named '{replica.name}'; give each its own name."
                raise ConfigError((*path, "name"), message)
            if unknown := sorted(replica.loras.keys() - model.loras.keys()):
                message = (
                    "is not among the model's loras, for which a replica only has other files."
                )
                raise ConfigError((*path, "loras", unknown[0]), message)
            _check_replica(replica, path)
    _check_aliases(config)
    _check_keys(config)
    return config


def with_admin_key(config: Config, key: str | None) -> Config:
    """Return the config with this admin key, unless it has its own. May raise `ConfigError`."""
    if not key or config.admin_key:
        return config
    try:
        config = config.model_copy(update={"admin_key": check_key(key)})
    except ValueError as error:
        raise ConfigError(("--admin-key",), f"{error}.") from None
    _check_keys(config)
    return config


def _refuse_bool_as_number(given: Any, read: Any, path: Path) -> None:
    """Refuse a boolean where a number belongs.

    YAML reads `on` and `off` as true and false, which validation would take for 1 and 0.
    """
    if isinstance(given, bool) and type(read) in (int, float):
        raise ConfigError(path, f"should be a number, not {str(given).lower()}.")
    if isinstance(given, dict) and isinstance(read, dict):
        for key in given:
            _refuse_bool_as_number(given[key], read.get(key), (*path, key))
    elif isinstance(given, list) and isinstance(read, list | tuple):
        for index, (each, value) in enumerate(zip(given, read, strict=False)):
            _refuse_bool_as_number(each, value, (*path, index))


def _check_aliases(config: Config) -> None:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for index, alias in enumerate(model.aliases):
            if owners.setdefault(alias, name) != name:
                message = f"'{alias}' already names the model '{owners[alias]}'."
                raise ConfigError(("models", name, "aliases", index), message)


def _check_keys(config: Config) -> None:
    names, owners = set(), {config.admin_key: "admin_key"}
    for index, entry in enumerate(config.api_keys):
        path = ("api_keys", index)
        if entry.name in names:
            message = f"two keys are named '{entry.name}'; give each its own name."
            raise ConfigError((*path, "name"), message)
        if entry.key in owners:
            raise ConfigError((*path, "key"), f"is the same as {owners[entry.key]}.")
        names.add(entry.name)
        owners[entry.key] = f"the key of '{entry.name}'"
        for at, model in enumerate(entry.models or ()):
            if model not in config.models:
                message = f"no model is named '{model}'.{suggestion(model, config.models)}"
                raise ConfigError((*path, "models", at), message)


def _check_replica(replica: ReplicaConfig, path: Path) -> None:
    if replica.engine not in (engines := engine_names()):
        message = f"no engine is named '{replica.engine}'.{suggestion(replica.engine, engines)}"
        raise ConfigError((*path, "engine"), f"{message} Installed: {', '.join(engines)}.")
    adapter = find_adapter(replica.engine, bool(replica.url))
    _check_address(replica, adapter.url_schemes, path)
    for index, name in enumerate(replica.approximate):
        if name not in (fields := CAPABILITIES - NEVER_APPROXIMATE):
            message = f"'{name}' is no capability to approximate.{suggestion(name, sorted(fields))}"
            raise ConfigError((*path, "approximate", index), message)
    try:
        options = adapter.options.model_validate(replica.options)
    except ValidationError as error:
        problem = first_problem(error, replica.options)
        message = problem.message
        if problem.kind == "extra_forbidden":
            nearest = suggestion(str(problem.path[-1]), adapter.options.model_fields)
            when = " with a url" if replica.url else ""
            message = f"not an option of the {replica.engine} engine{when}.{nearest}"
        raise ConfigError((*path, "options", *problem.path), message) from None
    _refuse_bool_as_number(replica.options, options.model_dump(), (*path, "options"))


def _check_address(replica: ReplicaConfig, schemes: tuple[str, ...], path: Path) -> None:
    if not schemes:
        if replica.url:
            message = f"the {replica.engine} engine takes no URL. Set engine to the server's kind."
            raise ConfigError((*path, "url"), message)
        for key in ("model", "api_key", "tls", "discover"):
            if getattr(replica, key):
                raise ConfigError((*path, key), "is only for a replica with a url.")
        return
    try:
        url = urlsplit(replica.url or "")
        is_valid = url.scheme in schemes and url.hostname and url.port != 0 and not url.username
    except ValueError:
        is_valid = False
    if not is_valid:
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        message = f"the {replica.engine} engine needs {forms}, with a valid port and no password."
        raise ConfigError((*path, "url"), message)
    if replica.tls and not url.scheme.endswith("s"):
        raise ConfigError((*path, "tls"), f"needs a {url.scheme}s:// url.")
