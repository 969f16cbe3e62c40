"""Refuses a config that would be wrong if several workers ran it."""

from tokenport.config.checks import ConfigError
from tokenport.config.schema import Config
from tokenport_adapters.registry import find_adapter

_KEY_LIMITS = ("requests_per_minute", "tokens_per_minute", "max_concurrency")


def check_for_workers(config: Config, count: int, has_trainer_port: bool) -> None:
    """Raise `ConfigError` for the first setting that `count` workers cannot honour together."""
    several = f"with --workers {count}"
    for name, model in config.models.items():
        for index, replica in enumerate(model.replicas):
            path = ("models", name, "replicas", index)
            if not replica.url:
                message = f"{several}, each would start a {replica.engine} engine of its own."
                has_server = find_adapter(replica.engine, has_url=True).url_schemes
                advice = "Give the replica a server's url" if has_server else "Use one worker"
                raise ConfigError(path, f"{message} {advice}.")
            if replica.max_concurrency and replica.max_concurrency < count:
                message = f"is divided among the workers, so {several} it must be at least {count}."
                raise ConfigError((*path, "max_concurrency"), message)
    if config.shared_limits:
        return
    for index, key in enumerate(config.api_keys):
        if limit := next((each for each in _KEY_LIMITS if getattr(key, each)), None):
            message = f"{several}, each would count by itself. Set shared_limits."
            raise ConfigError(("api_keys", index, limit), message)
    if (config.admin_key or has_trainer_port) and not config.state_dir:
        message = f"{several}, a change would reach only one. Set shared_limits or state_dir."
        raise ConfigError(("admin_key" if config.admin_key else "--trainer-port",), message)
