"""How a command reports a mistake: one line, and no traceback."""

from typing import NoReturn

import typer


def fail(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
