"""tokenport check"""

from pathlib import Path
from typing import Annotated

import typer

from tokenport.cli.failure import fail
from tokenport.config_file import ConfigFileError, load_config


def check(file: Annotated[Path, typer.Argument(help="A config file, in YAML.")]) -> None:
    """Validate a config file. Nothing is downloaded or loaded."""
    try:
        config = load_config(file)
    except ConfigFileError as error:
        fail(error)
    typer.echo(f"{file} is valid.")
    for name, model in config.models.items():
        replicas = ", ".join(f"{replica.name} ({replica.engine})" for replica in model.replicas)
        typer.echo(f"  {name}: {replicas}")
