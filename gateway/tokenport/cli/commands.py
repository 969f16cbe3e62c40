"""The Typer app that holds the subcommands."""

from importlib.metadata import version
from typing import Annotated

import typer

from tokenport.cli.batch import batch
from tokenport.cli.check import check
from tokenport.cli.perplexity import perplexity
from tokenport.cli.serve import serve
from tokenport.cli.verify import verify

app = typer.Typer(
    help="An OpenAI-compatible gateway with exact token ids and logprobs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tokenport {version('tokenport')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version, and exit."),
    ] = False,
) -> None:
    pass


app.command()(serve)
app.command()(check)
app.command()(verify)
app.command()(batch)
app.command()(perplexity)
