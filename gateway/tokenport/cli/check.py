"""The `tokenport check` command."""

from pathlib import Path
from typing import Annotated

import typer

from tokenport.cli.error_exit import fail
from tokenport.config.schema import ModelConfig
from tokenport.config.yaml_file import ConfigFileError, load_config


def check(file: Annotated[Path, typer.Argument(help="A config file, in YAML.")]) -> None:
    """Validate a config file. Nothing is downloaded or loaded."""
    # Imported here, so that the other commands start no slower.
    from tokenport.generation.default_conflicts import default_conflicts

    try:
        config = load_config(file, default_conflicts)
    except ConfigFileError as error:
        fail(error)
    typer.echo(f"{file} is valid.")
    for name, model in config.models.items():
        replicas = ", ".join(f"{replica.name} ({replica.engine})" for replica in model.replicas)
        typer.echo(f"  {name}: {replicas}")
        # This is only a warning, since a config is often checked on one machine and served on
        # another.
        for path in _missing_paths(model):
            typer.echo(f"warning: {path} does not exist on this machine", err=True)


def _missing_paths(model: ModelConfig) -> list[str]:
    values = [model.source, model.tokenizer, model.chat_template]
    for replica in model.replicas:
        values += [replica.source, *(file for _, file in replica.tls or ())]
    return [each for each in values if each and each.startswith("/") and not Path(each).exists()]
