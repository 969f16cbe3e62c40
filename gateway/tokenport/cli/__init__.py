"""The `tokenport` command."""

import typer

from tokenport.cli.check import check
from tokenport.cli.serve import serve

_app = typer.Typer(
    help="An OpenAI-compatible gateway with exact token ids and logprobs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_app.command()(serve)
_app.command()(check)


def main() -> None:
    _app(prog_name="tokenport")
